//! The crate's own tokio thread, which serves timers, the store and connection set-up.
//!
//! Nothing here needs the caller to be on any particular executor.

use std::future::{Future, pending};
use std::pin::pin;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::{BoxFuture, Either, select};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};

use crate::error::{Error, ErrorKind, Result};

/// The runtime, started at first use.
pub(crate) fn handle() -> Result<Handle> {
    static HANDLE: Mutex<Option<Handle>> = Mutex::new(None);

    let mut slot = HANDLE.lock();
    if let Some(handle) = &*slot {
        return Ok(handle.clone());
    }
    let failed = |cause| Error::os("start the control thread", cause);
    let runtime = Builder::new_current_thread().enable_all().build().map_err(failed)?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("ccl-control".into())
        .spawn(move || runtime.block_on(pending::<()>()))
        .map_err(failed)?;
    Ok(slot.insert(handle).clone())
}

/// Starts `task` on the runtime. Dropping the returned future stops it.
pub(crate) fn run<T: Send + 'static>(
    task: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> + Send + 'static {
    let (_abandon, abandoned) = oneshot::channel::<()>();
    let outcome = detach(async move {
        match select(pin!(task), abandoned).await {
            Either::Left((result, _)) => result,
            Either::Right(_) => Err(Error::new(ErrorKind::Cancelled, "the caller went away")),
        }
    });
    async move {
        let _abandon = _abandon;
        outcome.await
    }
}

/// Starts `task` on the runtime. If the returned future is dropped, the task runs to its end and
/// its value is dropped.
pub(crate) fn detach<T: Send + 'static>(
    task: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> + Send + 'static {
    let (sender, receiver) = oneshot::channel();
    outcome(spawn(Box::pin(async move { drop(sender.send(task.await)) })), receiver)
}

/// Runs `call` on a thread that may block. It goes on if the returned future is dropped.
pub(crate) fn unblock<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> + Send + 'static {
    let (sender, receiver) = oneshot::channel();
    outcome(spawn_blocking(Box::new(move || drop(sender.send(call())))), receiver)
}

// These take boxes so that tokio's machinery is compiled once, and not for each caller.

fn spawn(task: BoxFuture<'static, ()>) -> Result<()> {
    handle().map(|handle| drop(handle.spawn(task)))
}

fn spawn_blocking(call: Box<dyn FnOnce() + Send>) -> Result<()> {
    handle().map(|handle| drop(handle.spawn_blocking(call)))
}

async fn outcome<T>(started: Result<()>, receiver: oneshot::Receiver<Result<T>>) -> Result<T> {
    started?;
    receiver.await.map_err(|_| Error::new(ErrorKind::Unavailable, "a background task panicked"))?
}

/// Waits for `duration`, on any executor.
pub(crate) async fn sleep(duration: Duration) -> Result<()> {
    let timer = {
        let handle = handle()?;
        let _context = handle.enter();
        tokio::time::sleep(duration)
    };
    // The caller may be blocking inside a tokio task whose budget is spent and never refilled.
    tokio::task::unconstrained(timer).await;
    Ok(())
}

/// Runs `future` to its end on this thread, which may already be inside an executor.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    futures_lite::future::block_on(future)
}
