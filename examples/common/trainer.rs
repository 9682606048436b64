//! Data-parallel training: the part that uses the library.
//!
//! A step's batch depends on the step's number alone, and the ranks divide it between them. So any
//! number of ranks follows the same path, up to rounding, even if that number changes on the way.

use std::sync::Arc;

use async_ccl::{Buffer, Device, Group, ReduceOp, Result, Stream};

use super::model::{self, Example};
use super::text::Text;

/// Examples per step, over all ranks.
pub const BATCH: usize = 128;

/// Falls evenly towards zero.
pub fn learning_rate(step: u64, steps: u64) -> f32 {
    0.5 * (1.0 - step as f32 / steps as f32)
}

pub struct Trainer {
    pub weights: Buffer<f32>,
    /// How many steps `weights` has been through.
    pub step: u64,
    /// How many it is to go through.
    pub steps: u64,
    compute: Stream,
    gradients: Buffer<f32>,
    tape: Buffer<f32>,
    loss: Buffer<f32>,
}

impl Trainer {
    pub fn new(device: &Device, steps: u64) -> Result<Self> {
        let weights = device.upload(&model::initial_weights())?;
        Ok(Self {
            step: 0,
            steps,
            compute: device.stream()?,
            gradients: device.zeros(weights.len())?,
            tape: device.zeros(model::tape_len(BATCH))?,
            loss: device.zeros(1)?,
            weights,
        })
    }

    /// Trains on the next batch, and returns its mean loss.
    ///
    /// All the work is queued before any is awaited: the buffers put it in order. They carry
    /// failures too. If an all-reduce fails, the update is not run, and the weights stay as they are.
    pub async fn step(&mut self, world: &mut Group, text: &Text) -> Result<f32> {
        let Self { compute, weights, gradients, tape, loss, .. } = self;
        let share = BATCH * world.rank() / world.size()..BATCH * (world.rank() + 1) / world.size();
        let examples: Arc<[Example]> = text.sample(self.step, BATCH)[share].into();

        // Each rank divides by the whole batch, so that sums are means even for uneven shares.
        let own = examples.clone();
        compute.launch((&*weights, &mut *tape, &mut *loss), move |(weights, tape, loss)| {
            loss[0] = model::forward(weights, &own, 1.0 / BATCH as f32, tape);
        });
        world.all_reduce(&mut *loss, ReduceOp::Sum);

        for layer in (0..model::LAYERS).rev() {
            let (own, range) = (examples.clone(), model::weights_of(layer));
            let args =
                (weights.slice(range.clone()), &mut *tape, gradients.slice_mut(range.clone()));
            compute.launch(args, move |(weights, tape, gradient)| {
                model::backward(layer, weights, &own, tape, gradient);
            });
            // This runs beside the next layer's backward pass, which writes another range.
            world.all_reduce(gradients.slice_mut(range), ReduceOp::Sum);
        }

        // This reads all the gradients, and so waits for every all-reduce.
        let rate = learning_rate(self.step, self.steps);
        let update = compute.launch((weights, &*gradients), move |(weights, gradients)| {
            model::descend(weights, gradients, rate);
        });
        update.await?;
        self.step += 1;
        Ok(loss.read().await?[0])
    }

    /// Gives every rank the weights and the step number of the one that got furthest.
    ///
    /// Call it after [`Group::recover`]: the last step before a failure may have succeeded on only
    /// some ranks. If it fails, the trainer is unchanged, and it can be called again.
    #[allow(dead_code, reason = "`train` does not recover")]
    pub async fn resynchronise(&mut self, world: &mut Group) -> Result<()> {
        // An update that was not run marked the weights, but did not touch them.
        let _intact = self.weights.clear_failure().await?;

        // Step numbers, unlike `Recovery::furthest`, still tell after a second recovery.
        let device = world.device().clone();
        let mut steps = device.zeros(world.size())?;
        world.all_gather(&device.upload(&[self.step])?, &mut steps).await?;
        let steps = steps.to_vec().await?;
        let root = (0..steps.len()).max_by_key(|&rank| steps[rank]).unwrap_or(0);

        // A broadcast that fails half-way then spoils nothing, and no scratch buffer stays marked.
        let mut fresh = Self { step: steps[root], ..Self::new(&device, self.steps)? };
        world.broadcast_into(&self.weights, &mut fresh.weights, root).await?;
        *self = fresh;
        Ok(())
    }
}
