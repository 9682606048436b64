//! Groups of several clusters, on the simulator.

mod failures;
mod hierarchy;

use async_ccl::{Device, Group, ReduceOp};
use suite::Target;
use suite::accelerator::sum_ones;
use suite::common::memory::Origin;
use suite::common::ranks::{Layout, Mode, Wire};
use suite::simulator::Machine;

const MACHINE: Machine = Machine::CUDA;

/// The device of `rank`, where `kinds` has a letter for each rank.
fn device(kinds: &str, rank: usize) -> Device {
    match kinds.as_bytes()[rank] {
        b'c' => Device::cuda(rank).unwrap(),
        b'x' => Device::xpu(rank).unwrap(),
        b'n' => Device::npu(rank).unwrap(),
        _ => Device::host(),
    }
}

macro_rules! layout {
    ($kinds:literal, $wire:ident, $mode:ident) => {
        Layout {
            device: |rank| crate::device($kinds, rank),
            ..Layout::host($kinds.len(), Wire::$wire, Mode::$mode)
        }
    };
}
use layout;

fn target() -> Target {
    let few_layouts = vec![layout!("cch", Shm, OneThread), layout!("hchc", Mixed, Processes)];
    let more = [layout!("hc", Tcp, Threads)];
    Target {
        all_layouts: [&few_layouts[..], &more].concat(),
        few_layouts,
        origins: &[Origin::Allocated],
        machine: Some(MACHINE),
    }
}

suite::tests!(target());

/// Recovers `group`, which must then have `size` ranks and be able to sum.
async fn recover_and_sum(group: &mut Group, size: usize) {
    assert_eq!(group.recover().await.unwrap().survivors().len(), size);
    let (work, sum) = sum_ones(group);
    assert_eq!(work.sequence(), 1);
    work.await.unwrap();
    assert_eq!(sum.to_vec().await.unwrap(), [size as f32; 1000]);

    let mut ranks = group.device().upload(&vec![group.rank() as u32; size]).unwrap();
    group.reduce_scatter_in_place(&mut ranks, ReduceOp::Max).await.unwrap();
    assert_eq!(ranks.to_vec().await.unwrap()[group.rank()], size as u32 - 1);
}

/// A group in this process.
fn local<const N: usize>(kinds: &str) -> [Group; N] {
    let devices: [_; N] = std::array::from_fn(|rank| device(kinds, rank));
    suite::common::ranks::builder().blocking_local(&devices).unwrap().try_into().unwrap()
}
