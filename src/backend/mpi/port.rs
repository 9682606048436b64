//! MPI's messages as futures, for the one thread that calls it.
//!
//! MPI advances only inside its calls and wakes nobody, so these futures ignore their wakers. The
//! [session](super::session) polls them for as long as they are pending.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use futures_lite::future::yield_now;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::memory::Region;

/// A rank of `MPI_COMM_WORLD`, and a tag.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    pub(super) rank: i32,
    pub(super) tag: i32,
}

/// This process's place in the MPI job.
#[derive(Debug)]
pub(super) struct World {
    pub(super) rank: i32,
    pub(super) size: i32,
    pub(super) max_tag: i32,
    /// Such as `Open MPI v5.0.8`.
    pub(super) version: String,
    /// Whether this crate initialised MPI, and not the program.
    pub(super) is_ours: bool,
}

/// A send or a receive that MPI has not completed.
pub(super) struct Request(pub(super) usize);

/// An initialised library, whatever its ABI.
pub(super) trait Api {
    /// # Safety
    ///
    /// `data` stays alive until [`test`](Self::test) finds the request complete: after an error,
    /// for good.
    unsafe fn send(&self, data: Region, to: Address) -> Result<Request>;

    /// # Safety
    ///
    /// As for [`send`](Self::send), and nothing else touches `data` meanwhile.
    unsafe fn recv(&self, data: Region, from: Address) -> Result<Request>;

    /// Lets MPI advance, and gives `request` back unless it is complete.
    fn test(&self, request: Request) -> Result<Option<Request>>;

    /// The length of the next message from there, if one has come.
    fn probe(&self, from: Address) -> Result<Option<usize>>;

    /// Blocks until all ranks have called it. All later calls fail.
    fn finalize(&self);
}

/// See the [module](self).
pub(super) struct Port {
    pub(super) api: Box<dyn Api>,
    /// How many requests have been waited for, and how many of them have been completed.
    awaited: Cell<u64>,
    completed: Cell<u64>,
}

impl Port {
    pub(super) fn new(api: Box<dyn Api>) -> Self {
        Self { api, awaited: Cell::new(0), completed: Cell::new(0) }
    }

    /// A number that changes whenever something is achieved.
    pub(super) fn progress(&self) -> u64 {
        self.completed.get()
    }

    /// Whether MPI has a request that it has not completed, and perhaps never will.
    pub(super) fn is_busy(&self) -> bool {
        self.awaited != self.completed
    }

    pub(super) async fn complete(&self, mut request: Request) -> Result<()> {
        self.awaited.update(|count| count + 1);
        while let Some(pending) = self.api.test(request)? {
            request = pending;
            yield_now().await;
        }
        self.completed.update(|count| count + 1);
        Ok(())
    }

    pub(super) async fn send(&self, message: Vec<u8>, to: Address) -> Result<()> {
        // SAFETY: `lend` keeps the bytes alive.
        self.lend(message, |bytes| unsafe { self.api.send(bytes, to) }).await.map(drop)
    }

    /// The next message from there, if one has come.
    pub(super) async fn try_recv(&self, from: Address) -> Result<Option<Vec<u8>>> {
        let Some(len) = self.api.probe(from)? else { return Ok(None) };
        // SAFETY: `lend` keeps the bytes alive, and to itself.
        self.lend(vec![0; len], |bytes| unsafe { self.api.recv(bytes, from) }).await.map(Some)
    }

    pub(super) async fn recv(&self, from: Address) -> Result<Vec<u8>> {
        loop {
            match self.try_recv(from).await? {
                Some(message) => return Ok(message),
                None => yield_now().await,
            }
        }
    }

    /// Gives `bytes` back once the request that `post` makes is complete, or else leaks them.
    async fn lend(
        &self,
        bytes: Vec<u8>,
        post: impl FnOnce(Region) -> Result<Request>,
    ) -> Result<Vec<u8>> {
        let mut bytes = ManuallyDrop::new(bytes);
        self.complete(post(Region::of_mut(&mut bytes))?).await?;
        Ok(ManuallyDrop::into_inner(bytes))
    }
}
