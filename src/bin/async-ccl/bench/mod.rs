//! `async-ccl bench`: times the library's operations and checks their results.
//!
//! Started by hand, it launches itself once per rank. Started with `RANK` set, it is that rank.

mod affinity;
mod case;
mod measure;
mod op;
mod report;
mod sizes;

use std::env;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use async_ccl::half::{bf16, f16};
use async_ccl::{Device, Group, Transport};
use clap::builder::RangedU64ValueParser;

use self::case::{Buffers, Case, Sample};
use self::measure::{Compute, Stopwatch};
use self::op::Op;
use self::report::Report;
use self::sizes::Size;
use crate::launch::{self, Job};

/// Time the operations, and verify their results
///
/// Each call is awaited at once. A figure is the median, over several batches of calls, of the
/// slowest rank's time per call. Each rank is bound to a core if there are enough.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many ranks to start, from 2 to 256 [default: 2]
    #[arg(short = 'n', long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(2..=256))]
    ranks: Option<usize>,

    /// auto, shm or tcp [default: the library's choice]
    #[arg(long)]
    transport: Option<Transport>,

    /// Operations, separated by commas [default: all]
    #[arg(long, alias = "ops", value_delimiter = ',', num_args = 1.., value_parser = op::Parser)]
    op: Vec<Op>,

    /// Sizes of the full buffer in bytes, separated by commas. Units are binary: 1M, 1MB and 1MiB
    /// all mean 1048576
    #[arg(long, alias = "size", num_args = 1.., allow_negative_numbers = true)]
    #[arg(default_value = "8,1K,64K,1M,16M,128M")]
    sizes: Vec<String>,

    /// The element type
    #[arg(long = "type", value_name = "TYPE", ignore_case = true, default_value = "f32")]
    element: Type,

    /// Where the buffers come from
    #[arg(long, ignore_case = true, default_value = "allocated")]
    buffers: Buffers,

    /// Print one JSON object per figure, and no table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Type {
    F32,
    F16,
    Bf16,
}

pub fn main(args: Args) -> Result<ExitCode> {
    // The shell splits an unquoted `1 MiB` into two arguments.
    let sizes = sizes::parse_list(&args.sizes.join(" ")).context("invalid --sizes")?;
    if env::var_os("RANK").is_none() {
        return start_ranks(args.ranks.unwrap_or(2), &sizes);
    }
    // Threads inherit the binding, so it comes before the library starts any.
    affinity::bind_to_own_core().context("cannot bind this rank to a core")?;
    futures_lite::future::block_on(be_a_rank(&args, &sizes))?;
    Ok(ExitCode::SUCCESS)
}

fn start_ranks(ranks: usize, sizes: &[Size]) -> Result<ExitCode> {
    if let (Some(memory), Some(&largest)) = (physical_memory(), sizes.iter().max()) {
        ensure!(
            largest.0 <= memory.0 / (2 * ranks),
            "{ranks} ranks with two buffers of {largest} each do not fit in this host's {} MiB \
             of memory; choose smaller --sizes",
            memory.0 >> 20,
        );
    }
    launch::launch(&Job {
        program: env::current_exe().context("cannot find this program's file")?,
        arguments: env::args_os().skip(1).collect(),
        ranks,
        keep_going: false,
        grace: Job::DEFAULT_GRACE,
        label_stdout: false,
    })
}

fn physical_memory() -> Option<Size> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let total = info.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    total.trim().parse().ok()
}

async fn be_a_rank(args: &Args, sizes: &[Size]) -> Result<()> {
    let mut builder = Group::builder();
    if let Some(transport) = args.transport {
        builder = builder.transport(transport);
    }
    let mut world = builder.join(&Device::host()).await?;
    let size = world.size();
    ensure!(size >= 2, "the benchmark needs at least 2 ranks, but WORLD_SIZE is {size}");
    ensure!(
        args.ranks.is_none_or(|ranks| ranks == size),
        "--ranks differs from WORLD_SIZE ({size})"
    );

    match args.element {
        Type::F32 => sweep::<f32>(&mut world, args, sizes).await?,
        Type::F16 => sweep::<f16>(&mut world, args, sizes).await?,
        Type::Bf16 => sweep::<bf16>(&mut world, args, sizes).await?,
    }
    Ok(world.close().await?)
}

async fn sweep<T: Sample>(world: &mut Group, args: &Args, sizes: &[Size]) -> Result<()> {
    let mut report = Report::new(world, T::TYPE, args.buffers, args.json);
    let mut stopwatch = Stopwatch::new(world)?;
    for &op in if args.op.is_empty() { &Op::ALL[..] } else { &args.op } {
        for &size in op.fixed_size().as_ref().map_or(sizes, std::slice::from_ref) {
            let Some(mut case) = Case::<T>::new(world, op, size, args.buffers).await? else {
                report.too_small(op, size)?;
                continue;
            };
            if op == Op::Overlap {
                for compute in [Compute::Sleep, Compute::Cpu] {
                    let times = stopwatch.overlap(world, &mut case, compute).await?;
                    case.verify(world).await?;
                    report.overlap(case.size(), compute, &times)?;
                }
            } else {
                let seconds = stopwatch.latency(world, &mut case).await?;
                case.verify(world).await?;
                report.latency(op, case.size(), seconds)?;
            }
        }
    }
    Ok(())
}
