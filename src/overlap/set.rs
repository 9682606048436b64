//! Many operations, waited for, limited and cancelled as one.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures::future::{Join, Ready, join, poll_fn, ready};
use futures::stream::{FuturesUnordered, Stream, StreamExt};
use parking_lot::Mutex;

use crate::runtime::{self, block_on};
use crate::sched;
use crate::{Error, ErrorKind, Result, Work};

/// The deadline that members get once the set's has passed. It leaves time for a roll call, so
/// that the error names the right ranks.
const GRACE: Duration = Duration::from_millis(200);

/// A longer wait sleeps until it is over. Waking for every member would take the core from the
/// thread that does the work.
const EAGERNESS: Duration = Duration::from_micros(100);

/// Operations that share one deadline and are cancelled together, as a [`Stream`] of
/// `(index, result)` in the order that they finish.
///
/// ```
/// # use std::time::Duration;
/// # use async_ccl::overlap::WorkSet;
/// # use async_ccl::{Device, Group};
/// use futures::StreamExt;
///
/// # futures::executor::block_on(async {
/// # let mut world = Group::from_env(&Device::host()).await?;
/// # world.send(&world.device().upload(&[7u32])?, 0, 0);
/// let mut inboxes = (0..world.size()).map(|_| world.device().zeros::<u32>(1));
/// let mut inboxes = inboxes.collect::<Result<Vec<_>, _>>()?;
/// let receives = inboxes.iter_mut().enumerate().map(|(peer, inbox)| world.recv(inbox, peer, 0));
/// let mut arrivals = WorkSet::from_iter(receives).deadline(Duration::from_secs(30));
///
/// while let Some((peer, result)) = arrivals.next().await {
///     result?;
///     println!("rank {peer} sent {:?}", inboxes[peer].to_vec().await?);
/// }
/// # Ok::<(), async_ccl::Error>(()) }).unwrap();
/// ```
///
/// Members may belong to any groups and streams. They count from 0, in the order that they were
/// added, and leave the set when their result is yielded.
///
/// # Errors, drops and timeouts
///
/// One member's error does nothing to the others. Dropping the set drops its deadline, and the
/// members carry on. Every wait is cancel safe: after a timeout, wait again.
#[derive(Default)]
pub struct WorkSet {
    results: FuturesUnordered<Join<Ready<usize>, Work>>,
    members: Members,
    added: usize,
    deadline: Option<Deadline>,
}

/// The operations whose results have not been yielded, by index.
#[derive(Clone, Default)]
struct Members(Arc<Mutex<BTreeMap<usize, Work>>>);

struct Deadline {
    start: Instant,
    limit: Duration,
    /// Dropping this stops the timer.
    _timer: Box<dyn Send + Sync>,
}

impl WorkSet {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an operation, and returns its index.
    pub fn push(&mut self, work: Work) -> usize {
        let index = self.added;
        self.added += 1;
        self.members.0.lock().insert(index, work.clone());
        self.results.push(join(ready(index), work));
        // A timer that has fired would miss the newcomer.
        if let Some(&Deadline { start, limit, .. }) = self.passed_deadline() {
            self.deadline = Some(Deadline::new(start, limit, self.members.clone()));
        }
        index
    }

    /// How many results have yet to be yielded.
    pub fn len(&self) -> usize {
        self.results.len()
    }

    /// Whether every result has been yielded.
    pub fn is_empty(&self) -> bool {
        self.results.is_empty()
    }

    /// Gives all members, present and future, until `limit` from now, whether or not the set is
    /// polled.
    ///
    /// Those that are unfinished by then get 200 ms of grace, in which absent ranks are found, and
    /// end with [`DeadlineExceeded`](ErrorKind::DeadlineExceeded). One that is running fails as under
    /// [`Work::deadline`], and so does its group. One that has not begun is cancelled.
    #[must_use = "the deadline ends when the set is dropped"]
    pub fn deadline(mut self, limit: Duration) -> Self {
        self.deadline = Some(Deadline::new(Instant::now(), limit, self.members.clone()));
        self
    }

    /// [Cancels](Work::cancel) every member. Their results tell which were withdrawn.
    pub fn cancel(&self) {
        self.members.each(|work| work.cancel());
    }

    /// Waits until every member has succeeded, or one has failed.
    pub async fn wait(&mut self) -> Result<()> {
        let start = Instant::now();
        loop {
            let next = poll_fn(|cx| match self.poll_next_unpin(cx) {
                Poll::Pending if self.len() > 1 && start.elapsed() > EAGERNESS => Poll::Ready(None),
                polled => polled.map(Some),
            });
            match next.await {
                Some(Some((_, result))) => result?,
                Some(None) => return Ok(()),
                None => drop(self.members.all().await),
            }
        }
    }

    /// Like [`wait`](Self::wait), for at most `timeout` in all.
    ///
    /// # Errors
    ///
    /// [`WaitElapsed`](ErrorKind::WaitElapsed) if time runs out first. The members carry on.
    pub async fn wait_timeout(&mut self, timeout: Duration) -> Result<()> {
        let waited = async { Some(self.wait().await) };
        let elapsed = async { runtime::sleep(timeout).await.err().map(Err) };
        futures_lite::future::or(waited, elapsed).await.unwrap_or_else(|| {
            let (left, all) = (self.len(), self.added);
            let message =
                format!("{left} of {all} operations are still running after a wait of {timeout:?}");
            Err(Error::new(ErrorKind::WaitElapsed, message))
        })
    }

    /// The blocking form of [`wait`](Self::wait).
    pub fn blocking_wait(&mut self) -> Result<()> {
        block_on(self.wait())
    }

    /// The blocking form of [`wait_timeout`](Self::wait_timeout).
    pub fn blocking_wait_timeout(&mut self, timeout: Duration) -> Result<()> {
        block_on(self.wait_timeout(timeout))
    }

    /// The blocking form of [`next`](StreamExt::next).
    pub fn blocking_next(&mut self) -> Option<(usize, Result<()>)> {
        block_on(self.next())
    }

    fn passed_deadline(&self) -> Option<&Deadline> {
        self.deadline.as_ref().filter(|deadline| deadline.start.elapsed() >= deadline.limit)
    }

    /// Names the set's deadline in an error that it may have caused.
    fn explain(&self, error: Error) -> Error {
        match (self.passed_deadline(), error.kind()) {
            (Some(Deadline { limit, .. }), ErrorKind::DeadlineExceeded | ErrorKind::Cancelled) => {
                let message =
                    format!("a set passed its {limit:?} deadline and was cut short: {error}");
                Error::blaming(ErrorKind::DeadlineExceeded, error.ranks().to_vec(), message)
            }
            _ => error,
        }
    }
}

impl Members {
    fn all(&self) -> Work {
        let members = Vec::from_iter(self.0.lock().values().cloned());
        sched::all(members)
    }

    /// Last first, so that withdrawing one member never lets the next begin.
    fn each(&self, action: impl FnMut(Work)) {
        let members = Vec::from_iter(self.0.lock().values().rev().cloned());
        members.into_iter().for_each(action);
    }
}

impl Deadline {
    fn new(start: Instant, limit: Duration, members: Members) -> Self {
        let timer = runtime::run(async move {
            tokio::time::sleep(limit.saturating_sub(start.elapsed())).await;
            members.each(|work| drop(work.deadline(GRACE)));
            tokio::time::sleep(GRACE + GRACE / 4).await;
            members.each(|work| work.cancel());
            Ok(())
        });
        Self { start, limit, _timer: Box::new(Mutex::new(timer)) }
    }
}

impl Stream for WorkSet {
    type Item = (usize, Result<()>);

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        Poll::Ready(ready!(self.results.poll_next_unpin(cx)).map(|(index, result)| {
            self.members.0.lock().remove(&index);
            (index, result.map_err(|error| self.explain(error)))
        }))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.results.size_hint()
    }
}

impl Extend<Work> for WorkSet {
    fn extend<I: IntoIterator<Item = Work>>(&mut self, works: I) {
        for work in works {
            self.push(work);
        }
    }
}

impl FromIterator<Work> for WorkSet {
    fn from_iter<I: IntoIterator<Item = Work>>(works: I) -> Self {
        let mut set = Self::new();
        set.extend(works);
        set
    }
}

impl fmt::Debug for WorkSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.members.0.lock().iter()).finish()
    }
}
