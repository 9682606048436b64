//! The store server: one task accepts, and one task serves each connection.
//!
//! A connection is a *stranger* until it has sent the greeting. Strangers make way for newer ones,
//! so however many stay silent, a client gets in.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet, yield_now};
use tokio::time::sleep;

use super::budget::{Capacity, full};
use super::session::{Shared, greet, serve};
use super::wire::{self, Limits};
use crate::runtime;

const BACKLOG: i32 = 4096;
/// The pause after a failed `accept`, which usually means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// A running server. Dropping it frees the port at once, and disconnects the clients soon after.
#[derive(Debug)]
pub(in crate::rendezvous) struct Server {
    address: SocketAddr,
    /// Shared with the task, which is stopped only some time after the server is dropped.
    listener: Arc<Mutex<Option<TcpListener>>>,
    shared: Arc<Shared>,
    task: AbortHandle,
}

impl Server {
    pub(super) fn bind(address: SocketAddr, capacity: Capacity) -> io::Result<Self> {
        let listener = listen(address)?;
        let address = listener.local_addr()?;
        let (listener, shared) =
            (Arc::new(Mutex::new(Some(listener))), Arc::new(Shared::new(capacity)));
        let runtime = runtime::handle().map_err(io::Error::other)?;
        let task = runtime.spawn(accept(listener.clone(), shared.clone(), capacity)).abort_handle();
        Ok(Self { address, listener, shared, task })
    }

    pub(in crate::rendezvous) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(in crate::rendezvous) fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let (key, value) = (wire::key(key)?, wire::value(value)?);
        self.shared.table.lock().set(key, value)
    }

    pub(super) fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let value = self.shared.table.lock().get(&wire::key(key)?);
        Ok(value.map(|value| value.bytes.clone()))
    }

    /// Ends when no client is connected.
    pub(in crate::rendezvous) async fn deserted(&self) {
        self.shared.clients.closed().await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(listener) = self.listener.lock().take() {
            // Closing is not enough while a child between `fork` and `exec` shares the socket.
            let _ = SockRef::from(&listener).shutdown(Shutdown::Both);
        }
        self.task.abort();
    }
}

/// Listens on the crate's runtime. The IPv6 wildcard address also takes IPv4 clients.
pub(crate) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;

    let runtime = runtime::handle().map_err(io::Error::other)?;
    let _context = runtime.enter();
    TcpListener::from_std(socket.into())
}

async fn accept(
    listener: Arc<Mutex<Option<TcpListener>>>,
    shared: Arc<Shared>,
    capacity: Capacity,
) {
    let (mut strangers, mut clients) = (Strangers::default(), JoinSet::new());
    loop {
        let next = poll_fn(|context| match &*listener.lock() {
            Some(listener) => listener.poll_accept(context),
            None => Poll::Pending,
        });
        tokio::select! {
            biased;
            Some(_) = clients.join_next() => {}
            Some(greeted) = strangers.greetings.join_next() => match greeted {
                Ok((peer, Ok(stream))) if clients.len() < capacity.clients => {
                    let shared = shared.clone();
                    clients.spawn(async move {
                        let outcome = serve(stream, &shared, Limits::PYTORCH, |_| Ok(())).await;
                        outcome.unwrap_or_else(|cause| report(peer, &cause));
                    });
                }
                Ok((peer, Ok(_))) => report(peer, &full(capacity.clients, "clients")),
                Ok((peer, Err(cause))) => report(peer, &cause),
                Err(_) => tracing::debug!("the store dropped a silent caller to make room"),
            },
            accepted = next => {
                match accepted {
                    Ok((stream, peer)) => strangers.admit(stream, peer, capacity.strangers),
                    Err(_) if strangers.evict() => {}
                    Err(cause) => {
                        tracing::warn!(%cause, "the store cannot accept a client");
                        sleep(ACCEPT_PAUSE).await;
                    }
                }
                // Greetings that have arrived are read before a crowd can push their senders out.
                yield_now().await;
            }
        }
    }
}

#[derive(Default)]
struct Strangers {
    greetings: JoinSet<(SocketAddr, io::Result<TcpStream>)>,
    /// The oldest first. Some may have finished.
    queue: VecDeque<AbortHandle>,
}

impl Strangers {
    fn admit(&mut self, stream: TcpStream, peer: SocketAddr, most: usize) {
        self.queue.retain(|task| !task.is_finished());
        if self.queue.len() >= most {
            self.evict();
        }
        self.queue.push_back(self.greetings.spawn(async move { (peer, greet(stream).await) }));
    }

    /// Drops the one that has been silent longest, if there is one.
    fn evict(&mut self) -> bool {
        self.queue.pop_front().inspect(AbortHandle::abort).is_some()
    }
}

fn report(peer: SocketAddr, cause: &io::Error) {
    if cause.kind() == io::ErrorKind::StorageFull {
        tracing::warn!(%peer, %cause, "the store dropped a client");
    } else {
        tracing::debug!(%peer, %cause, "the store dropped a client");
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net;

    use super::super::budget::SMALL_REQUEST;
    use super::super::wire::{MAGIC, Request};
    use super::*;

    fn server(capacity: Capacity) -> Server {
        Server::bind(([127, 0, 0, 1], 0).into(), capacity).unwrap()
    }

    struct Caller(net::TcpStream);

    impl Caller {
        fn new(server: &Server) -> Self {
            let stream = net::TcpStream::connect(server.address()).unwrap();
            stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            Self(stream)
        }

        /// Whether the server takes `request` and goes on listening.
        fn is_heard(&mut self, request: Request) -> bool {
            let mut bytes = Vec::new();
            [Request::Validate(MAGIC), request, Request::Ping(7)]
                .iter()
                .for_each(|it| it.write(&mut bytes));
            let outcome = self.0.write_all(&bytes).and_then(|()| self.0.read_exact(&mut [0; 4]));
            assert!(!outcome.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock));
            outcome.is_ok()
        }

        fn sets(&mut self, key: &str, len: usize) -> bool {
            self.is_heard(Request::Set(key.into(), vec![0; len]))
        }

        /// Returns once the server has let go of the connection.
        fn leave(mut self) {
            self.0.shutdown(Shutdown::Write).unwrap();
            assert_eq!(self.0.read(&mut [0]).unwrap(), 0);
        }
    }

    #[test]
    fn a_client_beyond_the_limit_is_dropped_until_another_leaves() {
        let server = server(Capacity { clients: 2, ..Capacity::default() });
        let [mut first, mut second] = [(); 2].map(|()| Caller::new(&server));
        assert!(first.sets("k", 0) && second.sets("k", 0));
        assert!(!Caller::new(&server).sets("k", 0));
        first.leave();
        assert!(Caller::new(&server).sets("k", 0) && second.sets("k", 0));
    }

    #[test]
    fn a_full_table_drops_the_writer_alone() {
        let server = server(Capacity { keys: 2, stored: 100, ..Capacity::default() });
        let mut keeper = Caller::new(&server);
        assert!(!Caller::new(&server).sets("a", 100));
        assert!(keeper.sets("a", 10) && keeper.sets("b", 10));
        assert!(!Caller::new(&server).sets("c", 0));
        assert_eq!(server.set("c", b"").unwrap_err().kind(), io::ErrorKind::StorageFull);
        assert!(keeper.sets("b", 20));
    }

    #[test]
    fn large_requests_share_a_budget_that_small_ones_do_not_need() {
        let server = server(Capacity { requests: SMALL_REQUEST, ..Capacity::default() });
        let large = 3 * SMALL_REQUEST / 2;
        assert!(!Caller::new(&server).sets("k", 2 * SMALL_REQUEST));
        // A wait keeps its keys, and these take the whole budget.
        let key = vec![0; 1024 - size_of::<wire::Key>()];
        let mut waiter = Caller::new(&server);
        assert!(waiter.is_heard(Request::Wait(vec![key; 2 * SMALL_REQUEST / 1024])));
        assert!(!Caller::new(&server).sets("k", large));
        assert!(Caller::new(&server).sets("k", SMALL_REQUEST - 1024));
        waiter.leave();
        let mut writer = Caller::new(&server);
        assert!(writer.sets("k", large) && writer.sets("k", large) && writer.sets("k", large));
    }
}
