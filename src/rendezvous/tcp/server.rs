//! The store server: one task accepts, and one task serves each client.
//!
//! The table's lock is never held across an `await`, so a slow or silent client delays only
//! itself. The protocol has no error reply: a client that breaks it is disconnected.

use std::future::{pending, poll_fn};
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::HANDSHAKE_TIME;
use super::table::{Goal, Table, Value, Wait};
use super::wire::{self, CANCELLED, Limits, MAGIC, NOT_READY, READY, Request, malformed};
use crate::runtime;

const BACKLOG: i32 = 4096;
/// The pause after a failed `accept`, which usually means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// A running server. Dropping it frees the port at once, and disconnects the clients soon after.
#[derive(Debug)]
pub(in crate::rendezvous) struct Server {
    address: SocketAddr,
    shared: Arc<Shared>,
    task: AbortHandle,
}

#[derive(Debug, Default)]
pub(super) struct Shared {
    /// Here and not in the task, which is stopped only some time after the server is dropped.
    listener: Mutex<Option<TcpListener>>,
    pub(super) table: Mutex<Table>,
    /// Each client that has shaken hands holds a receiver.
    clients: watch::Sender<()>,
}

impl Server {
    pub(in crate::rendezvous) fn bind(address: SocketAddr) -> io::Result<Self> {
        let listener = listen(address)?;
        let address = listener.local_addr()?;
        let shared = Arc::new(Shared { listener: Mutex::new(Some(listener)), ..Shared::default() });
        let runtime = runtime::handle().map_err(io::Error::other)?;
        let task = runtime.spawn(accept(shared.clone())).abort_handle();
        Ok(Self { address, shared, task })
    }

    pub(in crate::rendezvous) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(in crate::rendezvous) fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let (key, value) = (wire::key(key)?, wire::value(value)?);
        self.shared.table.lock().set(key, value);
        Ok(())
    }

    pub(super) fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let value = self.shared.table.lock().get(&wire::key(key)?);
        Ok(value.map(Arc::unwrap_or_clone))
    }

    /// Ends when no client is connected.
    pub(in crate::rendezvous) async fn deserted(&self) {
        self.shared.clients.closed().await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(listener) = self.shared.listener.lock().take() {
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

async fn accept(shared: Arc<Shared>) {
    let mut clients = JoinSet::new();
    loop {
        let next = poll_fn(|context| match &*shared.listener.lock() {
            Some(listener) => listener.poll_accept(context),
            None => Poll::Pending,
        });
        let accepted = tokio::select! {
            accepted = next => accepted,
            Some(_) = clients.join_next() => continue,
        };
        match accepted {
            Ok((stream, peer)) => {
                let shared = shared.clone();
                clients.spawn(async move {
                    if let Err(cause) = serve(stream, &shared, Limits::PYTORCH, |_| Ok(())).await {
                        tracing::debug!(%peer, %cause, "the store dropped a client");
                    }
                });
            }
            Err(cause) => {
                tracing::warn!(%cause, "the store cannot accept a client");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Serves one client, for as long as its requests keep within `limits` and `permit` lets them pass.
pub(super) async fn serve(
    mut stream: TcpStream,
    shared: &Shared,
    limits: Limits,
    permit: impl Fn(&Request) -> io::Result<()>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut greeting, mut expected) = ([0; 5], Vec::new());
    Request::Validate(MAGIC).write(&mut expected);
    timeout(HANDSHAKE_TIME, stream.read_exact(&mut greeting)).await??;
    if greeting != *expected {
        return Err(malformed("it does not speak the TCPStore protocol"));
    }

    let _present = shared.clients.subscribe();
    let (reader, writer) = stream.split();
    let (mut reader, mut writer) = (BufReader::new(reader), BufWriter::new(writer));
    let mut wait = None;
    loop {
        let reply = tokio::select! {
            biased;
            () = over(&mut wait) => vec![Field::Byte(READY)],
            input = reader.fill_buf() => {
                if input?.is_empty() {
                    return Ok(());
                }
                let request = Request::read(&mut reader, limits).await?;
                permit(&request)?;
                answer(request, &shared.table, &mut wait)?
            }
        };
        for field in reply {
            match field {
                Field::Byte(byte) => writer.write_u8(byte).await?,
                Field::Echo(nonce) => writer.write_all(&nonce.to_ne_bytes()).await?,
                Field::Number(number) => writer.write_all(&number.to_ne_bytes()).await?,
                Field::Blob(bytes) => {
                    writer.write_all(&(bytes.len() as u64).to_ne_bytes()).await?;
                    writer.write_all(&bytes).await?;
                }
            }
        }
        writer.flush().await?;
    }
}

/// Ends when there is a wait and it is over, and then clears it. Cancel safe.
async fn over(slot: &mut Option<Wait<'_>>) {
    match slot {
        Some(wait) => wait.over().await,
        None => pending().await,
    }
    *slot = None;
}

/// A part of a reply.
enum Field {
    Byte(u8),
    Echo(u32),
    Number(i64),
    Blob(Value),
}

/// Carries out `request`. A client has at most one wait, whose reply comes later.
fn answer<'a>(
    request: Request,
    table: &'a Mutex<Table>,
    wait: &mut Option<Wait<'a>>,
) -> io::Result<Vec<Field>> {
    let length = |length: usize| Field::Number(length as i64);
    let mut reply = Vec::new();
    match request {
        Request::Validate(MAGIC) => {}
        Request::Validate(_) => return Err(malformed("its magic number is wrong")),
        Request::Ping(nonce) => reply.push(Field::Echo(nonce)),

        Request::Set(key, value) => table.lock().set(key, value),
        Request::MultiSet(pairs) => {
            let mut table = table.lock();
            pairs.into_iter().for_each(|(key, value)| table.set(key, value));
        }
        Request::CompareSet { key, expected, desired } => {
            reply.push(Field::Blob(table.lock().compare_set(key, expected, desired)));
        }
        Request::Add(key, amount) => reply.push(Field::Number(table.lock().add(key, amount)?)),
        Request::Append(key, tail) => table.lock().append(key, &tail)?,
        Request::Delete(key) => reply.push(Field::Number(table.lock().delete(&key).into())),

        Request::Get(key) => reply.push(Field::Blob(table.lock().get(&key).unwrap_or_default())),
        Request::MultiGet(keys) => {
            let table = table.lock();
            reply.extend(keys.iter().map(|key| Field::Blob(table.get(key).unwrap_or_default())));
        }
        Request::Check(keys) => {
            let table = table.lock();
            let ready = keys.iter().all(|key| table.contains(key));
            reply.push(Field::Byte(if ready { READY } else { NOT_READY }));
        }
        Request::NumKeys => reply.push(length(table.lock().keys().len())),
        Request::ListKeys => {
            let table = table.lock();
            reply.push(length(table.keys().len()));
            reply.extend(table.keys().map(|key| Field::Blob(Arc::new(key.clone()))));
        }

        Request::Wait(keys) => *wait = Some(Wait::new(table, keys, Goal::Exists)),
        Request::Barrier(key, count) => {
            table.lock().add(key.clone(), 1)?;
            *wait = Some(Wait::new(table, vec![key], Goal::CountsTo(count)));
        }
        Request::CancelWait => {
            *wait = None;
            reply.push(Field::Byte(CANCELLED));
        }

        Request::QueuePush(key, value) => table.lock().push(key, value),
        Request::QueuePop(key) => {
            let mut table = table.lock();
            reply.push(length(table.queue_len(&key)));
            reply.extend(table.pop(&key).map(Field::Blob));
        }
        Request::QueueLen(key) => reply.push(length(table.lock().queue_len(&key))),
    }
    Ok(reply)
}
