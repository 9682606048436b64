//! Every rank contributes a number, and every rank gets the sum.
//!
//! Build it, then: `async-ccl run -n 4 -- target/debug/examples/hello`. Alone, it is a group of one.

use async_ccl::{Device, Group, ReduceOp, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let device = Device::host();
    let mut world = Group::from_env(&device).await?;
    let (rank, size) = (world.rank(), world.size());

    let mut number = device.upload(&[rank as u32 + 1])?;
    let work = world.all_reduce(&mut number, ReduceOp::Sum); // under way from here on
    work.await?;

    let sum = number.read().await?[0];
    println!("hello from rank {rank} of {size}: the sum is {sum}");
    world.close().await
}
