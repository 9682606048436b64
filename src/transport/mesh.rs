//! Makes a link to every other rank. The higher rank of each pair dials, or both dial the switch.

use std::cmp::Ordering;
use std::convert::Infallible;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc;
use futures::future::{OptionFuture, join_all, try_join3};
use futures::stream::FuturesUnordered;
use socket2::Socket;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::handshake::{Hello, check_user, receive_files, send_files};
use super::relay::{CONTROL, Plug, Relay};
use super::ring::Segment;
use super::{Card, Link, Listener};
use crate::memory::{Arena, PeerArena, SharedFile};

/// How often a rank that is expected to dial is checked for signs of life.
const PROBE_INTERVAL: Duration = Duration::from_millis(100);

/// A group that is about to be connected, as one rank sees it.
pub(crate) struct Mesh<'a> {
    pub(crate) version: u16,
    pub(crate) group: u128,
    pub(crate) rank: usize,
    pub(crate) cards: &'a [Card],
    /// The longest body of a frame.
    pub(crate) max_body: usize,
}

/// A connection whose hello has been read but not answered.
enum Caller {
    Tcp(TcpStream, u8),
    Unix(UnixStream),
}

impl Mesh<'_> {
    /// Returns a link, or why there is none, for every rank. The outer error is this rank's own.
    pub(crate) async fn connect(
        &self,
        mut listener: Listener,
        deadline: Instant,
    ) -> io::Result<Vec<io::Result<Link>>> {
        let (relay, _presence) = listener.relay.take().unzip();
        let relay = relay.as_deref();
        let (lobbies, callers): (Vec<_>, Vec<_>) =
            self.cards.iter().map(|_| mpsc::unbounded()).unzip();
        let links = callers.into_iter().enumerate().map(|(peer, callers)| async move {
            let link = async {
                match peer.cmp(&self.rank) {
                    _ if self.cards[self.rank].is_relayed_to(&self.cards[peer]) => {
                        self.meet_at(relay.ok_or(io::ErrorKind::NetworkUnreachable)?, peer).await
                    }
                    Ordering::Less => self.dial(peer).await,
                    Ordering::Equal => Link::to_self(self.max_body),
                    Ordering::Greater => tokio::select! {
                        biased;
                        link = self.answer(peer, callers) => link,
                        gone = self.outlive(peer) => Err(gone),
                    },
                }
            };
            timeout_at(deadline, link).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        });
        tokio::select! {
            links = join_all(links) => Ok(links),
            Err(error) = self.accept(listener, &lobbies) => Err(error),
        }
    }

    fn shares_memory_with(&self, peer: usize) -> bool {
        self.cards[self.rank].shares_memory_with(&self.cards[peer])
    }

    fn hello(&self, rank: usize, socket: u8) -> Hello {
        Hello { version: self.version, group: self.group, rank: rank as u32, socket }
    }

    /// Sends each caller to its rank's lobby. Strangers are dropped, and delay nobody.
    async fn accept(
        &self,
        listener: Listener,
        lobbies: &[mpsc::UnboundedSender<Caller>],
    ) -> io::Result<Infallible> {
        let tcp = listener.tcp.map(|tcp| TcpListener::from_std(tcp.into())).transpose()?;
        let unix = listener
            .unix
            .map(|unix| UnixListener::from_std(OwnedFd::from(unix).into()))
            .transpose()?;
        let mut greeting = FuturesUnordered::new();
        loop {
            let caller = tokio::select! {
                            Some(accepted) = OptionFuture::from(tcp.as_ref().map(TcpListener::accept)) => {
             accepted.map(|(stream, _)| Caller::Tcp(stream, 0))
            }
                            Some(accepted) = OptionFuture::from(unix.as_ref().map(UnixListener::accept)) => {
                                accepted.map(|(stream, _)| Caller::Unix(stream))
                            }
                            Some(identified) = greeting.next() => {
                                if let Some((lobby, caller)) = identified {
                                    // A closed lobby has all it needs.
                                    let _ = mpsc::UnboundedSender::unbounded_send(lobby, caller);
                                }
                                continue;
                            }
                            else => std::future::pending().await,
                        };
            match caller {
                Ok(caller) => greeting.push(async {
                    self.identify(caller).await.map(|(rank, caller)| (&lobbies[rank], caller))
                }),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn identify(&self, mut caller: Caller) -> Option<(usize, Caller)> {
        let hello = match &mut caller {
            Caller::Tcp(stream, socket) => {
                Hello::read(stream).await.inspect(|hello| *socket = hello.socket).ok()?
            }
            Caller::Unix(stream) => {
                check_user(stream).ok()?;
                Hello::read(stream).await.ok()?
            }
        };
        let rank = hello.rank as usize;
        let expected = (self.rank + 1..self.cards.len()).contains(&rank)
            && hello == self.hello(rank, hello.socket)
            && self.shares_memory_with(rank) == matches!(caller, Caller::Unix(_));
        expected.then_some((rank, caller))
    }

    async fn dial(&self, peer: usize) -> io::Result<Link> {
        let card = &self.cards[peer];
        if !self.shares_memory_with(peer) {
            let open = |socket| async move {
                let mut stream = TcpStream::connect(card.tcp).await?;
                self.introduce(&mut stream, peer, socket).await?;
                tcp_socket(stream)
            };
            return Ok(Link::tcp(
                try_join3(open(0), open(1), open(2)).await?.into(),
                self.max_body,
            ));
        }
        let mut stream = UnixStream::connect(card.unix()).await?;
        check_user(&stream)?;
        self.introduce(&mut stream, peer, 0).await?;
        let rings = SharedFile::create("async-ccl-link", Segment::size(self.max_body) as u64)?;
        send_files(&stream, &[rings.as_fd(), own_arena()?.as_fd()]).await?;
        let [arena] = receive_files(&stream).await?;
        self.shared_link(peer, stream, &rings, arena)
    }

    async fn meet_at(&self, relay: &Relay, peer: usize) -> io::Result<Link> {
        let (from, to) = (self.cards[self.rank].nonce, self.cards[peer].nonce);
        let open = |socket| async move {
            tcp_socket(relay.plug_in(Plug { group: self.group, from, to, socket }).await?)
        };
        Ok(Link::relayed(try_join3(open(CONTROL), open(1), open(2)).await?.into(), self.max_body))
    }

    async fn introduce(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        peer: usize,
        socket: u8,
    ) -> io::Result<()> {
        self.hello(self.rank, socket).write(stream).await?;
        match Hello::read(stream).await? == self.hello(peer, socket) {
            true => Ok(()),
            false => Err(io::Error::other("another program answered at its address")),
        }
    }

    async fn answer(
        &self,
        peer: usize,
        mut callers: mpsc::UnboundedReceiver<Caller>,
    ) -> io::Result<Link> {
        let mut sockets = [None, None, None];
        while let Some(caller) = callers.next().await {
            match caller {
                Caller::Unix(mut stream) => {
                    self.hello(self.rank, 0).write(&mut stream).await?;
                    let [rings, arena] = receive_files(&stream).await?;
                    send_files(&stream, &[own_arena()?.as_fd()]).await?;
                    return self.shared_link(peer, stream, &SharedFile::from_peer(rings)?, arena);
                }
                Caller::Tcp(mut stream, socket) => {
                    if let Some(slot @ None) = sockets.get_mut(usize::from(socket)) {
                        self.hello(self.rank, socket).write(&mut stream).await?;
                        *slot = Some(tcp_socket(stream)?);
                    }
                }
            }
            if let [Some(control), Some(collectives), Some(messages)] = sockets {
                return Ok(Link::tcp([control, collectives, messages], self.max_body));
            }
        }
        Err(io::ErrorKind::NotConnected.into())
    }

    /// Returns when `peer` has stopped listening. It listens until its last call is answered, so
    /// before that, it has died or given up.
    async fn outlive(&self, peer: usize) -> io::Error {
        let card = &self.cards[peer];
        loop {
            sleep(PROBE_INTERVAL).await;
            let probe = async {
                match self.shares_memory_with(peer) {
                    true => UnixStream::connect(card.unix()).await.map(drop),
                    false => TcpStream::connect(card.tcp).await.map(drop),
                }
            };
            if let Ok(Err(error)) = timeout(10 * PROBE_INTERVAL, probe).await
                && error.kind() == io::ErrorKind::ConnectionRefused
            {
                return error;
            }
        }
    }

    fn shared_link(
        &self,
        peer: usize,
        stream: UnixStream,
        rings: &SharedFile,
        arena: OwnedFd,
    ) -> io::Result<Link> {
        let map = rings.map(0..Segment::size(self.max_body) as u64)?;
        let arena = PeerArena::open(SharedFile::from_peer(arena)?)?;
        let control = OwnedFd::from(stream.into_std()?).into();
        let in_process = self.cards[self.rank].shares_process_with(&self.cards[peer]);
        Ok(Link::shared(map, peer < self.rank, self.max_body, arena, control, in_process))
    }
}

fn own_arena() -> io::Result<&'static SharedFile> {
    Arena::get().map(Arena::file).ok_or_else(|| io::ErrorKind::Unsupported.into())
}

fn tcp_socket(stream: TcpStream) -> io::Result<Socket> {
    stream.set_nodelay(true)?;
    Ok(stream.into_std()?.into())
}
