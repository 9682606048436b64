//! Connecting a set of ranks that know each other's addresses, and leaving it.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use futures::FutureExt;
use futures::future::{OptionFuture, join};
use futures_lite::future::or;

use super::builder::Settings;
use crate::backend::hetero::{Clusters, Hierarchy};
use crate::backend::host::{Absence, Charter, Engine, Leaving};
use crate::backend::mpi::Convoy;
use crate::backend::vendor::Channel;
use crate::error::{Error, ErrorKind, RankList, Result};
use crate::plan::{Layout, Seat, Tree};
use crate::rendezvous::Deadline;
use crate::runtime;
use crate::timeline::Track;
use crate::transport::{Card, Link, Listener, Mesh, Outages, Porch, Remains, Token, as_refusal};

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
    /// Whether it began without links to some ranks.
    pub(super) is_sparse: bool,
    pub(super) cards: Arc<[Card]>,
    /// Whether dropping this need not wait, because closing has or an outer membership will.
    pub(super) is_seen_to: bool,
}

/// The ranks of a group that is not connected yet.
pub(super) struct Roster {
    id: GroupId,
    rank: usize,
    layout: Layout,
    cards: Arc<[Card]>,
    /// The rank's place in the tree, unless the group is one team.
    seat: Option<Seat>,
    token: Token,
    silence_limit: Duration,
    spins: bool,
    /// Where further links are made, once the first have been, if any are missing.
    porch: Option<Porch>,
}

impl Roster {
    pub(super) fn new(rank: usize, cards: Vec<Card>, settings: &Settings) -> Result<Self> {
        Card::check_transports(&cards)?;
        let (size, id) = (cards.len(), GroupId(cards.iter().fold(0, |id, card| id ^ card.nonce)));
        let networked = cards.iter().skip(1).any(|card| !card.shares_memory_with(&cards[0]));
        // A switch joins only ranks that both dial it, which rules out links on demand.
        let is_switched = cards.iter().any(Card::is_behind_switch);
        let hosts = Card::hosts(&cards);
        let tree = Tree::new(&hosts).filter(|_| !is_switched);
        let team = tree.as_ref().map_or(size, |tree| tree.widest());
        let crowded = hosts.len() == 1 && tree.is_none() && cards[0].is_crowded_among(&cards);
        Ok(Self {
            id,
            rank,
            layout: Layout { crowded, ..Layout::new(size, team, networked) },
            cards: cards.into(),
            seat: tree.map(|tree| tree.seat(rank)),
            token: settings.token.clone(),
            silence_limit: settings.silence_limit,
            spins: settings.spins,
            porch: None,
        })
    }

    /// Makes the links that every collective uses, or with `to_all` one to each rank. Returns them
    /// by rank, or why there is none. Runs on the crate's runtime.
    pub(super) async fn dial(
        &mut self,
        listener: Listener,
        to_all: bool,
        deadline: Deadline,
    ) -> Result<Vec<Option<io::Result<Link>>>> {
        let mesh = Mesh {
            group: self.id.0,
            rank: self.rank,
            cards: self.cards.clone(),
            max_body: self.layout.piece,
            token: self.token.clone(),
            silence_limit: self.silence_limit,
            outages: Outages::default(),
        };
        let peers = match self.seat.as_ref().filter(|_| !to_all) {
            Some(seat) => Vec::from_iter(seat.neighbours().chain([self.rank])),
            None => Vec::from_iter(0..self.layout.size),
        };
        let mut porch = Porch::open(mesh, listener).map_err(cannot_connect)?;
        let links = porch.gather(&peers, deadline.at()).await.map_err(cannot_connect)?;
        // Ranks that differed in this would differ in how they pass news on.
        self.porch = (self.seat.is_some() && !to_all).then_some(porch);
        Ok(links)
    }

    pub(super) fn start(self, links: Vec<Option<Result<Link, Absence>>>) -> Result<Membership> {
        let Self { id, rank, layout, cards, seat, silence_limit, spins, porch, .. } = self;
        let charter = Charter { id: id.0, rank, layout, cards: &cards, seat, silence_limit, spins };
        Ok(Membership {
            is_sparse: porch.is_some(),
            engine: Engine::start(charter, links, porch)?,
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

    /// Makes the first links, or fails. Runs on the crate's runtime.
    pub(super) async fn connect(
        mut self,
        listener: Listener,
        deadline: Deadline,
    ) -> Result<Membership> {
        let (mut links, mut failures) = (Vec::new(), Vec::new());
        for (peer, link) in self.dial(listener, false, deadline).await?.into_iter().enumerate() {
            match link {
                None => links.push(None),
                Some(Ok(link)) => links.push(Some(Ok(link))),
                Some(Err(cause))
                    if matches!(
                        cause.raw_os_error(),
                        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)
                    ) =>
                {
                    return Err(cannot_connect(cause));
                }
                Some(Err(cause)) => failures.push((peer, cause)),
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
