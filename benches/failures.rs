//! How soon failures are reported and repaired: `cargo bench --bench failures`.
//!
//! - **Kills.** Ranks in processes of their own all-reduce in a loop, and one gets `SIGKILL`. Timed
//!   from just before the signal until the last survivor has its error, and until the last has
//!   finished an all-reduce in the recovered group. The victim is each rank in turn.
//! - **Timers.** A rank waits for a peer that never calls. Timed is how late the error comes.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant, SystemTime};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use async_ccl::{Device, ErrorKind, Group, ReduceOp, Transport, UniqueId};

const KILLS: usize = 36;
/// The limits that timers are set to, and how often each.
const TIMERS: [(Duration, usize); 2] =
    [(Duration::from_millis(10), 101), (Duration::from_millis(300), 9)];
/// The first argument of a child.
const RANK: &str = "--rank";

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    if let [flag, id, rank, size, transport] = &arguments[..]
        && flag == RANK
    {
        let builder = Group::builder().unique_id(id.parse()?, rank.parse()?, size.parse()?);
        return survive(builder.transport(transport.parse()?).blocking_join(&Device::host())?);
    }
    // `cargo test --all-targets` runs this too, without the flag.
    let is_measuring = arguments.iter().any(|argument| argument == "--bench");
    let times = |count| if is_measuring { count } else { 1 };

    println!("{:<44}{:>9}{:>9}{:>9}", "milliseconds", "median", "90%", "worst");
    for transport in [Transport::Shm, Transport::Tcp] {
        for size in [3, 4] {
            let kills = (0..times(KILLS)).map(|turn| kill(transport, size, turn % size));
            let (errors, recoveries) = kills.collect::<Result<_>>()?;
            report(&format!("{transport}, {size} ranks: kill to error"), errors);
            report(&format!("{transport}, {size} ranks: kill to next all-reduce"), recoveries);
        }
        for (limit, count) in TIMERS {
            let timers = (0..times(count)).map(|_| lateness(transport, limit));
            let (waits, deadlines) = timers.collect::<Result<_>>()?;
            report(&format!("{transport}: timed wait of {limit:?}, late by"), waits);
            report(&format!("{transport}: deadline of {limit:?}, late by"), deadlines);
        }
    }
    Ok(())
}

fn report(name: &str, mut samples: Vec<Duration>) {
    samples.sort();
    let [median, most, worst] = [50, 90, 100]
        .map(|percent| samples[(samples.len() - 1) * percent / 100].as_secs_f64() * 1e3);
    println!("{name:<44}{median:>9.2}{most:>9.2}{worst:>9.2}");
}

/// A time that means the same in every process.
fn clock() -> Result<Duration> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?)
}

/// A child's part. It prints a line when it is running, and then its two times.
fn survive(mut world: Group) -> Result<()> {
    let mut data = world.device().zeros::<f32>(1024)?;
    world.barrier().synchronize()?;
    println!("running");
    let error = loop {
        if let Err(error) = world.all_reduce(&mut data, ReduceOp::Sum).synchronize() {
            break error;
        }
    };
    let failed = clock()?;
    let recovery = world.blocking_recover()?;
    let mut heads = [1];
    world.blocking_all_reduce(&mut heads, ReduceOp::Sum)?;
    let recovered = clock()?;
    ensure!(error.ranks() == recovery.lost() && heads == [world.size() as u32], "{error}");
    println!("{}\n{}", failed.as_nanos(), recovered.as_nanos());
    Ok(world.blocking_close()?)
}

/// Children that do not outlive the benchmark.
struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// The time from killing `victim` to the last error, and to the last all-reduce after it.
fn kill(transport: Transport, size: usize, victim: usize) -> Result<(Duration, Duration)> {
    let (id, mut ranks, mut outputs) = (UniqueId::new()?, Ranks(Vec::new()), Vec::new());
    for rank in 0..size {
        let mut command = Command::new(env::current_exe()?);
        command.args([RANK, &id.to_string(), &rank.to_string(), &size.to_string()]);
        let mut child = command.arg(transport.to_string()).stdout(Stdio::piped()).spawn()?;
        outputs.extend(child.stdout.take().map(|output| BufReader::new(output).lines()));
        ranks.0.push(child);
    }
    for output in &mut outputs {
        output.next().context("a rank did not start")??;
    }
    thread::sleep(Duration::from_millis(20));

    let killed = clock()?;
    ranks.0[victim].kill()?;
    outputs.remove(victim);
    let mut latest = [Duration::ZERO; 2];
    for output in &mut outputs {
        for latest in &mut latest {
            let time = output.next().context("a survivor failed")??.parse()?;
            *latest = Duration::from_nanos(time).max(*latest);
        }
    }
    Ok((latest[0] - killed, latest[1] - killed))
}

/// How late a timed wait ends, and how late a deadline.
fn lateness(transport: Transport, limit: Duration) -> Result<(Duration, Duration)> {
    let devices = [Device::host(), Device::host()];
    let mut ranks = Group::builder().transport(transport).blocking_local(&devices)?;
    let time = |kind, wait: &mut dyn FnMut() -> async_ccl::Result<()>| {
        let start = Instant::now();
        let result = wait();
        let elapsed = start.elapsed();
        ensure!(result.is_err_and(|error| error.kind() == kind), "it did not end with {kind:?}");
        elapsed.checked_sub(limit).context("it ended early")
    };
    let mut inbox = devices[0].zeros::<u8>(1)?;
    let unmatched = ranks[0].recv(&mut inbox, 1, 0);
    Ok((
        time(ErrorKind::WaitElapsed, &mut || unmatched.blocking_wait_timeout(limit))?,
        time(ErrorKind::DeadlineExceeded, &mut || {
            ranks[0].barrier().deadline(limit).synchronize()
        })?,
    ))
}
