//! Queues of work on a device.

use std::fmt;
use std::sync::Arc;

use smallvec::smallvec;

use super::args::{Captured, Views};
use super::{Device, LaunchArgs, Slice, SliceMut};
use crate::backend::host::Worker;
use crate::call::OpKind;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::runtime::block_on;
use crate::sched::{Accesses, Milestone, Mode, Order, Reached, Task, Work};

/// A queue whose work runs in order, beside that of other streams and of groups.
///
/// ```
/// # use async_ccl::Device;
/// let device = Device::host();
/// let stream = device.stream()?;
/// let grads = device.upload(&[0.5f32, -1.0])?;
/// let mut weights = device.zeros::<f32>(2)?;
/// let step = stream.launch((&grads, &mut weights), |(grads, weights)| {
///     for (w, g) in weights.iter_mut().zip(grads) {
///         *w -= 2.0 * g;
///     }
/// });
/// step.synchronize()?;
/// assert_eq!(weights.blocking_read()?, [-1.0, 2.0]);
/// # async_ccl::Result::Ok(())
/// ```
///
/// Clones share one queue, and queued work still runs after the last is dropped.
///
/// Work that fails affects only what reads its results. The stream itself fails, for good, only
/// when it was told to [`block`](Work::block) on something that fails.
#[derive(Clone)]
pub struct Stream {
    device: Device,
    pub(crate) order: Arc<Order>,
    worker: Arc<Worker>,
}

impl Stream {
    pub(super) fn new(device: Device) -> Result<Self> {
        Ok(Self { device, order: Arc::default(), worker: Arc::new(Worker::spawn()?) })
    }

    /// The device that this stream runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Queues `closure`, which gets `args` as plain slices: see [`LaunchArgs`].
    ///
    /// It runs after this stream's earlier work and after whatever conflicts with its arguments.
    /// If an argument holds a failed result it is not run, and fails with the same cause. A panic
    /// is [`ErrorKind::LaunchFailed`](crate::ErrorKind::LaunchFailed).
    pub fn launch<A, F>(&self, args: A, closure: F) -> Work
    where
        A: LaunchArgs,
        F: for<'a> FnOnce(Views<'a, A>) + Send + 'static,
    {
        self.try_launch::<A, _, Error>(args, |views| {
            closure(views);
            Ok(())
        })
    }

    /// Like [`launch`](Self::launch), for a closure that can fail.
    ///
    /// Its error becomes the [`source`](std::error::Error::source) of a
    /// [`LaunchFailed`](crate::ErrorKind::LaunchFailed) error.
    pub fn try_launch<A, F, E>(&self, args: A, closure: F) -> Work
    where
        A: LaunchArgs,
        F: for<'a> FnOnce(Views<'a, A>) -> Result<(), E> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let mut accesses = Accesses::new();
        let captured = args.capture(&mut accesses);
        self.submit(OpKind::Launch, accesses, move || {
            // SAFETY: the worker calls this while the task runs. The closure takes any lifetime,
            // so the views cannot outlive the call.
            closure(unsafe { captured.view() }).map_err(|error| Error::launch(error.into()))
        })
    }

    /// Queues a copy from `src` to `dst`, which must have the same length.
    pub fn copy<'a, T: Element>(
        &self,
        src: impl Into<Slice<'a, T>>,
        dst: impl Into<SliceMut<'a, T>>,
    ) -> Work {
        let (src, dst) = (src.into().0, dst.into().0);
        let accesses: Accesses = smallvec![src.access(Mode::Read), dst.access(Mode::Write)];
        if src.len != dst.len {
            let task = self.task(OpKind::Copy, accesses);
            let work = task.work();
            task.withdraw(Error::invalid(format!(
                "cannot copy {} elements into {}",
                src.len, dst.len
            )));
            return work;
        }
        let (src, dst) = (accesses[0].region(), accesses[1].region());
        self.submit(OpKind::Copy, accesses, move || {
            // SAFETY: the running task has both ranges, which borrowing made disjoint.
            unsafe { dst.copy_from(src) };
            Ok(())
        })
    }

    /// Queues setting every element of `dst` to `value`.
    pub fn fill<'a, T: Element>(&self, dst: impl Into<SliceMut<'a, T>>, value: T) -> Work {
        let access = dst.into().0.access(Mode::Write);
        let dst = access.region();
        self.submit(OpKind::Fill, smallvec![access], move || {
            // SAFETY: the running task writes this range of a `Buffer<T>`.
            unsafe { dst.as_mut_slice() }.fill(value);
            Ok(())
        })
    }

    /// Waits for everything that is queued when this is first polled.
    ///
    /// # Errors
    ///
    /// Only if the stream itself has failed. Each piece of work reports its own result.
    pub async fn wait(&self) -> Result<()> {
        let marker = self.order.mark(|| ());
        Reached::new(marker.clone(), Milestone::Retired).await;
        marker.check()
    }

    /// The blocking form of [`wait`](Self::wait).
    pub fn blocking_wait(&self) -> Result<()> {
        block_on(self.wait())
    }

    fn task(&self, kind: OpKind, accesses: Accesses) -> Task {
        self.order.task(kind, self.worker.executor(), accesses)
    }

    fn submit(
        &self,
        kind: OpKind,
        accesses: Accesses,
        body: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Work {
        let task = self.task(kind, accesses);
        let work = task.work();
        self.worker.submit(task, body);
        work
    }
}

impl Work {
    /// Makes the work that is queued on `stream` from now on wait for this operation. The calling
    /// thread does not wait.
    ///
    /// Buffers already order the work that shares them; this is for any other dependency. If the
    /// operation fails, the stream fails for good.
    pub fn block(&self, stream: &Stream) -> Result<()> {
        stream.order.block_on(self.node().clone());
        Ok(())
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("device", &self.device).finish_non_exhaustive()
    }
}
