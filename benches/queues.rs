//! Time and memory per operation as queues grow: `cargo bench --bench queues`.
//!
//! Each of two ranks in this process queues its operations behind a gate, which then opens. A figure
//! is per call of one rank, and the median of several rounds with new groups. Times include counting
//! the allocations. `peak` is the heap's growth at its highest, and `kept` what is left of that after
//! the drain, in all.

#[path = "common/gate.rs"]
mod gate;
#[path = "common/heap.rs"]
mod heap;

use std::time::Instant;

use anyhow::{Result, ensure};
use async_ccl::{Buffer, Device, Group, ReduceOp, Stream};

use self::gate::Gate;
use self::heap::Heap;

#[global_allocator]
static HEAP: Heap = Heap::new();

const ROUNDS: usize = 3;
const DEPTHS: [usize; 3] = [1_000, 10_000, 100_000];
const RANGES: [usize; 3] = [100, 1_000, 10_000];
/// Elements in a range.
const LEN: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Load {
    /// All-reduces of one buffer.
    Collectives,
    /// Sends by rank 0, and their receives by rank 1.
    Transfers,
    Launches,
    /// An all-reduce of each range of one buffer, from its start to its end.
    Ranges,
    /// The same, in no order.
    ShuffledRanges,
}

struct Rank {
    world: Group,
    stream: Stream,
    /// Starts out full of the rank's number plus one.
    data: Buffer<u64>,
}

impl Rank {
    fn new(world: Group, len: usize) -> Result<Self> {
        let data = world.device().upload(&vec![world.rank() as u64 + 1; len])?;
        Ok(Self { stream: world.device().stream()?, data, world })
    }

    fn submit(&mut self, load: Load, index: usize) {
        let Self { world, stream, data } = self;
        match load {
            Load::Collectives => world.all_reduce(data, ReduceOp::Max),
            Load::Transfers if world.rank() == 0 => world.send(&*data, 1, 0),
            Load::Transfers => world.recv(data, 0, 0),
            Load::Launches => stream.launch(data, |data| data.iter_mut().for_each(|it| *it += 1)),
            Load::Ranges | Load::ShuffledRanges => {
                world.all_reduce(data.slice_mut(index * LEN..(index + 1) * LEN), ReduceOp::Sum)
            }
        };
    }

    fn verify(&self, load: Load, count: usize) -> Result<()> {
        let wanted = match load {
            Load::Collectives => 2,
            Load::Transfers => 1,
            Load::Launches => (self.world.rank() + 1 + count) as u64,
            Load::Ranges | Load::ShuffledRanges => 3,
        };
        ensure!(self.data.blocking_read()?.iter().all(|&got| got == wanted), "a result is wrong");
        Ok(())
    }
}

fn main() -> Result<()> {
    // `cargo test --all-targets` runs this too, without the flag.
    let is_measuring = std::env::args().any(|argument| argument == "--bench");
    println!(
        "{:<20}{:>10}{:>16}{:>16}{:>16}{:>12}",
        "", "per rank", "submit (ns/op)", "drain (ns/op)", "peak (B/op)", "kept (KiB)"
    );
    for (name, load, counts) in [
        ("collectives", Load::Collectives, DEPTHS),
        ("sends and receives", Load::Transfers, DEPTHS),
        ("launches", Load::Launches, DEPTHS),
        ("ranges, in order", Load::Ranges, RANGES),
        ("ranges, shuffled", Load::ShuffledRanges, RANGES),
    ] {
        let (counts, rounds) = if is_measuring { (&counts[..], ROUNDS) } else { (&[10][..], 1) };
        for &count in counts {
            let mut rounds = (0..rounds).map(|_| round(load, count)).collect::<Result<Vec<_>>>()?;
            let [submit, drain, peak, kept] = std::array::from_fn(|column| {
                rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
                rounds[rounds.len() / 2][column]
            });
            println!("{name:<20}{count:>10}{submit:>16.0}{drain:>16.0}{peak:>16.0}{kept:>12.0}");
        }
    }
    Ok(())
}

/// One row's figures.
fn round(load: Load, count: usize) -> Result<[f64; 4]> {
    let len = if matches!(load, Load::Ranges | Load::ShuffledRanges) { count * LEN } else { LEN };
    let mut order = Vec::from_iter(0..count);
    if load == Load::ShuffledRanges {
        fastrand::Rng::with_seed(0).shuffle(&mut order);
    }
    let mut groups = Group::builder().blocking_local(&[Device::host(), Device::host()])?;
    // The first collective sets up links.
    for barrier in Vec::from_iter(groups.iter_mut().map(Group::barrier)) {
        barrier.synchronize()?;
    }
    let ranks = groups.into_iter().map(|world| Rank::new(world, len));
    let mut ranks = ranks.collect::<Result<Vec<_>>>()?;
    let gates = ranks.iter_mut().map(|rank| Gate::close(&rank.stream, &mut rank.data));
    let gates = Vec::from_iter(gates);

    let before = HEAP.used();
    HEAP.take_peak();
    let start = Instant::now();
    for rank in &mut ranks {
        order.iter().for_each(|&index| rank.submit(load, index));
    }
    let submitted = Instant::now();
    drop(gates);
    for rank in &mut ranks {
        rank.data.blocking_write()?;
    }
    let drain = submitted.elapsed();
    let [peak, kept] = [HEAP.take_peak(), HEAP.used()].map(|bytes| bytes.saturating_sub(before));

    ranks.iter().try_for_each(|rank| rank.verify(load, count))?;
    let calls = (ranks.len() * count) as f64;
    let [submit, drain] = [submitted - start, drain].map(|time| time.as_nanos() as f64 / calls);
    Ok([submit, drain, peak as f64 / calls, kept as f64 / 1024.0])
}
