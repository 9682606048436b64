//! Connecting a set of ranks that know each other's addresses, and leaving it.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use futures::FutureExt;
use futures::future::{OptionFuture, join};
use futures_lite::future::or;

use crate::backend::hetero::{Clusters, Hierarchy};
use crate::backend::host::{Absence, Engine, Leaving};
use crate::backend::mpi::Convoy;
use crate::backend::vendor::Channel;
use crate::error::{Error, ErrorKind, RankList, Result};
use crate::plan::Layout;
use crate::rendezvous::{Deadline, PROTOCOL_VERSION};
use crate::runtime;
use crate::timeline::Track;
use crate::transport::relay::as_refusal;
use crate::transport::{Card, Link, Listener, Mesh, Remains};

/// How long closing waits for TCP peers' kernels to acknowledge the last bytes. That takes a
/// round trip, unless a host is lost or a stopped peer's buffers are full.
const CLOSE_LINGER: Duration = Duration::from_secs(2);
/// The same for dropping, which blocks its thread.
const DROP_LINGER: Duration = Duration::from_millis(250);

/// Identifies a group. From [`Group::id`](crate::Group::id).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(u128);

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl fmt::Debug for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A rank's place in a connected group. Dropping it leaves the group.
pub(super) struct Membership {
    pub(super) engine: Arc<Engine>,
    /// The vendor's communicator, in a group on accelerators.
    pub(super) channel: Option<Arc<Channel>>,
    /// What moves the data of collectives, in a group on MPI.
    pub(super) convoy: Option<Arc<Convoy>>,
    pub(super) clusters: Arc<Clusters>,
    /// The inner groups, if there are several clusters.
    pub(super) hierarchy: Option<Arc<Hierarchy>>,
    /// This rank's places in those. They end with `engine`.
    pub(super) inner: Vec<Membership>,
    pub(super) track: Arc<Track>,
    pub(super) id: GroupId,
    pub(super) rank: usize,
    pub(super) layout: Layout,
    pub(super) cards: Vec<Card>,
    /// Whether dropping this need not wait, because closing has or an outer membership will.
    pub(super) is_seen_to: bool,
}

/// The ranks of a group that is not connected yet.
pub(super) struct Roster {
    id: GroupId,
    rank: usize,
    layout: Layout,
    cards: Vec<Card>,
}

impl Roster {
    pub(super) fn new(rank: usize, cards: Vec<Card>) -> Result<Self> {
        Card::check_transports(&cards)?;
        let id = GroupId(cards.iter().fold(0, |id, card| id ^ card.nonce));
        let networked = cards.iter().skip(1).any(|card| !card.shares_memory_with(&cards[0]));
        Ok(Self { id, rank, layout: Layout { size: cards.len(), networked }, cards })
    }

    /// A link to each rank, or why there is none. Runs on the crate's runtime.
    pub(super) async fn dial(
        &self,
        listener: Listener,
        deadline: Deadline,
    ) -> Result<Vec<io::Result<Link>>> {
        let Self { id, rank, layout, ref cards } = *self;
        let mesh =
            Mesh { version: PROTOCOL_VERSION, group: id.0, rank, cards, max_body: layout.piece() };
        mesh.connect(listener, deadline.at()).await.map_err(cannot_connect)
    }

    pub(super) fn start(self, links: Vec<Result<Link, Absence>>) -> Result<Membership> {
        let Self { id, rank, layout, cards } = self;
        Ok(Membership {
            engine: Engine::start(id.0, rank, layout, &cards, links)?,
            channel: None,
            convoy: None,
            clusters: Arc::new(Clusters::of(&cards)),
            hierarchy: None,
            inner: Vec::new(),
            is_seen_to: false,
            track: Track::group(id.0, rank),
            id,
            rank,
            layout,
            cards,
        })
    }

    /// Connects to every rank, or fails. Runs on the crate's runtime.
    pub(super) async fn connect(
        self,
        listener: Listener,
        deadline: Deadline,
    ) -> Result<Membership> {
        let (mut links, mut failures) = (Vec::new(), Vec::new());
        for (peer, link) in self.dial(listener, deadline).await?.into_iter().enumerate() {
            match link {
                Ok(link) => links.push(Ok(link)),
                Err(cause)
                    if matches!(
                        cause.raw_os_error(),
                        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)
                    ) =>
                {
                    return Err(cannot_connect(cause));
                }
                Err(cause) => failures.push((peer, cause)),
            }
        }
        if let Some(refusal) = failures.iter().find_map(|(_, cause)| as_refusal(cause)) {
            return Err(refusal.clone());
        }
        let Some((first, cause)) = failures.first() else { return self.start(links) };

        let ranks = Vec::from_iter(failures.iter().map(|&(peer, _)| peer));
        let (kind, why) = match cause.kind() {
            io::ErrorKind::TimedOut => {
                (ErrorKind::DeadlineExceeded, format!("no answer within {:?}", deadline.length()))
            }
            _ => (ErrorKind::PeerLost, cause.to_string()),
        };
        let first = self.cards[*first].describe(*first);
        let message = format!(
            "all ranks had joined, but {} could not be connected; {first}: {why}",
            RankList(&ranks)
        );
        Err(Error::blaming(kind, ranks, message))
    }
}

fn cannot_connect(cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(libc::EMFILE) => Error::os("connect to the other ranks (raise `ulimit -n`)", cause),
        _ => Error::os("connect to the other ranks", cause),
    }
}

/// Waits for a rank's last bytes to arrive.
pub(super) async fn linger(mut remains: Remains) {
    let start = Instant::now();
    while !remains.dispose()
        && start.elapsed() < CLOSE_LINGER
        && runtime::sleep(Duration::from_millis(1)).await.is_ok()
    {}
}

impl Membership {
    /// Waits until every call has finished.
    pub(super) async fn flush(&self) -> Result<()> {
        let flushed = self.engine.flush().await;
        let Some(hierarchy) = &self.hierarchy else { return flushed };
        hierarchy.flush().await;
        flushed.and(self.engine.failure().map_or(Ok(()), Err))
    }

    /// Leaves the group, and waits a bounded time for that to take effect.
    pub(super) async fn close(&mut self) {
        let remains = self.engine.leave(Some(Leaving::Closed));
        let released = or(self.released(), runtime::sleep(CLOSE_LINGER).map(drop));
        join(linger(remains), released).await;
        self.is_seen_to = true;
    }

    fn released(&self) -> impl Future<Output = ()> + use<> {
        let channel = self.inner.iter().chain([self]).find_map(|it| it.channel.as_ref());
        OptionFuture::from(channel.map(|channel| channel.released())).map(drop)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let how = if std::thread::panicking() { Leaving::Panicked } else { Leaving::Dropped };
        let (mut remains, start) = (self.engine.leave(Some(how)), Instant::now());
        // The process may exit next, so this cannot be left to another thread.
        while !(self.is_seen_to || remains.dispose() && self.released().now_or_never().is_some())
            && start.elapsed() < DROP_LINGER
        {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}
