//! A rank's open ports, and the links that are being made through them.
//!
//! A connection is a *stranger* until it has proved that it holds the token and belongs to this
//! group. Strangers are heard side by side and cost little, so they delay nobody.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::{mpsc, oneshot};
use futures::future::{BoxFuture, OptionFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use futures_lite::future::{or, yield_now};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::time::{Instant, sleep, timeout_at};

use super::handover::check_user;
use super::mesh::{Caller, Mesh, Occasion, SUMMONS};
use super::relay::Relay;
use super::{Door, Host, Link, Listener, Outages, Plug, Purpose, Verdict};

/// With more strangers than this, the oldest is dropped. A rank that this hits dials again.
const MAX_STRANGERS: usize = 256;
/// How long a stranger has to prove itself.
const STRANGER_TIME: Duration = Duration::from_secs(10);

/// See the [module](self). It must be used on the crate's runtime.
pub(crate) struct Porch {
    hall: Arc<Hall>,
    tcp: Option<TcpListener>,
    unix: Option<UnixListener>,
    /// Shows this rank's presence at the switch.
    _presence: Option<oneshot::Sender<()>>,
    /// Each stranger's number, and what it turned out to be.
    hearings: FuturesUnordered<BoxFuture<'static, (u64, Option<Visit>)>>,
    /// Dropping one of these drops its stranger.
    strangers: BTreeMap<u64, oneshot::Sender<()>>,
    accepted: u64,
    /// For each rank that has called or is wanted.
    lobbies: HashMap<usize, Lobby>,
    making: FuturesUnordered<BoxFuture<'static, (usize, io::Result<Link>)>>,
}

/// What the porch's futures share.
struct Hall {
    mesh: Mesh,
    relay: Option<Arc<Relay>>,
    /// By the nonces on their cards.
    ranks: HashMap<u128, usize>,
}

/// Where one rank's calls wait to be answered.
struct Lobby {
    entrance: mpsc::UnboundedSender<Caller>,
    /// `None` once the link is being made.
    waiting: Option<mpsc::UnboundedReceiver<Caller>>,
}

/// A rank that has called, with its connection unless it only asked to be dialled.
type Visit = (usize, Option<Caller>);

enum Stranger {
    Tcp(TcpStream),
    Unix(UnixStream),
}

/// What happens at a [`Porch`].
pub(crate) enum Arrival {
    /// This rank wants a link, and waits to be [summoned](Porch::summon).
    Caller(usize),
    Link(usize, Box<io::Result<Link>>),
}

impl Porch {
    pub(crate) fn open(mesh: Mesh, listener: Listener) -> io::Result<Self> {
        let (relay, _presence) = listener.relay.unzip();
        let ranks = mesh.cards.iter().enumerate().map(|(rank, card)| (card.nonce, rank)).collect();
        let unix = listener.unix.map(|unix| UnixListener::from_std(OwnedFd::from(unix).into()));
        Ok(Self {
            hall: Arc::new(Hall { mesh, relay, ranks }),
            tcp: listener.tcp.map(|tcp| TcpListener::from_std(tcp.into())).transpose()?,
            unix: unix.transpose()?,
            _presence,
            hearings: FuturesUnordered::new(),
            strangers: BTreeMap::new(),
            accepted: 0,
            lobbies: HashMap::new(),
            making: FuturesUnordered::new(),
        })
    }

    /// Makes the links to `peers`, which all do the same for this rank. Returns them by rank, or
    /// why there is none. The outer error is this rank's own.
    pub(crate) async fn gather(
        &mut self,
        peers: &[usize],
        deadline: Instant,
    ) -> io::Result<Vec<Option<io::Result<Link>>>> {
        let mut links = Vec::from_iter(self.hall.mesh.cards.iter().map(|_| None));
        peers.iter().for_each(|&peer| self.make(peer, Occasion::Start, Some(deadline)));
        while !self.making.is_empty() {
            if let Arrival::Link(peer, link) = self.next().await? {
                links[peer] = Some(*link);
            }
        }
        Ok(links)
    }

    /// Begins to make the link to a rank that may not expect it. That takes as long as it must.
    pub(crate) fn summon(&mut self, peer: usize) {
        let has_called = self.lobbies.contains_key(&peer);
        self.make(peer, if has_called { Occasion::Request } else { Occasion::Need }, None);
    }

    pub(crate) fn outages(&self) -> Outages {
        self.hall.mesh.outages.clone()
    }

    /// The ranks that have called and wait to be summoned.
    pub(crate) fn callers(&self) -> impl Iterator<Item = usize> {
        self.lobbies.iter().filter(|(_, lobby)| lobby.waiting.is_some()).map(|(&rank, _)| rank)
    }

    fn lobby(&mut self, peer: usize) -> &mut Lobby {
        self.lobbies.entry(peer).or_insert_with(|| {
            let (entrance, waiting) = mpsc::unbounded();
            Lobby { entrance, waiting: Some(waiting) }
        })
    }

    fn make(&mut self, peer: usize, occasion: Occasion, deadline: Option<Instant>) {
        let Some(callers) = self.lobby(peer).waiting.take() else { return };
        let hall = self.hall.clone();
        self.making.push(Box::pin(async move {
            let link = hall.mesh.link(peer, callers, hall.relay.as_deref(), occasion);
            let Some(deadline) = deadline else { return (peer, link.await) };
            let link = timeout_at(deadline, link).await;
            (peer, link.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())))
        }));
    }

    /// This is cancel safe. After an error, it may be called again.
    pub(crate) async fn next(&mut self) -> io::Result<Arrival> {
        loop {
            let tcp = OptionFuture::from(self.tcp.as_ref().map(TcpListener::accept));
            let unix = OptionFuture::from(self.unix.as_ref().map(UnixListener::accept));
            let accepted = tokio::select! {
                biased;
                Some((peer, link)) = self.making.next() => return Ok(Arrival::Link(peer, link.into())),
                Some((number, visit)) = self.hearings.next() => match self.show_in(number, visit) {
                    Some(peer) => return Ok(Arrival::Caller(peer)),
                    None => continue,
                },
                Some(accepted) = unix => accepted.map(|(stream, _)| Stranger::Unix(stream)),
                Some(accepted) = tcp => accepted.map(|(stream, _)| Stranger::Tcp(stream)),
                else => std::future::pending().await,
            };
            match accepted {
                Ok(stranger) => self.hear(stranger),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // Strangers may be what has used the descriptors up.
                Err(_) if self.strangers.pop_first().is_some() => yield_now().await,
                Err(error) => return Err(error),
            }
        }
    }

    fn hear(&mut self, stranger: Stranger) {
        if self.strangers.len() == MAX_STRANGERS {
            self.strangers.pop_first();
        }
        self.accepted += 1;
        let (number, hall, (keep, dropped)) =
            (self.accepted, self.hall.clone(), oneshot::channel());
        self.strangers.insert(number, keep);
        self.hearings.push(Box::pin(async move {
            let dismissed = or(dropped.map(drop), sleep(STRANGER_TIME)).map(|()| None);
            (number, or(hall.identify(stranger), dismissed).await)
        }));
    }

    /// Ends a hearing. Returns the visitor's rank if it waits to be summoned.
    fn show_in(&mut self, number: u64, visit: Option<Visit>) -> Option<usize> {
        self.strangers.remove(&number);
        let (peer, caller) = visit?;
        let lobby = self.lobby(peer);
        // A closed lobby has all that it needs.
        caller.into_iter().for_each(|caller| _ = lobby.entrance.unbounded_send(caller));
        lobby.waiting.is_some().then_some(peer)
    }
}

impl Hall {
    async fn identify(&self, stranger: Stranger) -> Option<Visit> {
        let (token, is_near) = (&self.mesh.token, matches!(stranger, Stranger::Unix(_)));
        let (purpose, caller) = match stranger {
            Stranger::Tcp(stream) => {
                stream.set_nodelay(true).ok()?;
                let mut door = Door::new(stream, token);
                let plug = plug(door.challenge(Host::Rank).await)?;
                (plug, Caller::Tcp(door, plug.socket))
            }
            Stranger::Unix(stream) => {
                check_user(&stream).ok()?;
                let mut door = Door::new(stream, token);
                (plug(door.challenge(Host::Rank).await)?, Caller::Unix(door))
            }
        };
        let (Plug { group, from, to, socket }, mesh) = (purpose, &self.mesh);
        let peer = *self.ranks.get(&from)?;
        let is_expected = (group, to) == (mesh.group, mesh.cards[mesh.rank].nonce)
            && mesh.shares_memory_with(peer) == is_near
            && if socket == SUMMONS { peer < mesh.rank } else { peer > mesh.rank };
        match caller {
            _ if !is_expected => return None,
            caller if socket != SUMMONS => return Some((peer, Some(caller))),
            Caller::Tcp(door, _) => drop(door.verdict(Verdict::Admitted).await),
            Caller::Unix(door) => drop(door.verdict(Verdict::Admitted).await),
        }
        Some((peer, None))
    }
}

fn plug(purpose: io::Result<Purpose>) -> Option<Plug> {
    match purpose {
        Ok(Purpose::Link(plug)) => Some(plug),
        _ => None,
    }
}
