//! The socket for a link's rare, small messages.
//!
//! A message is its length as a little-endian `u32`, then that many bytes of postcard. An empty
//! one only wakes the peer.

use std::io::{self, IoSlice};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;

use super::socket::{read_some, write_some};

const MAX_MESSAGE: usize = 1 << 20;

/// See the [module](self). Without a socket, it sends and receives nothing.
#[derive(Default)]
pub(crate) struct Control {
    pub(super) socket: Option<Arc<Socket>>,
    inbox: Vec<u8>,
    pub(super) outbox: Vec<u8>,
    /// Why writing failed. The kernel reports an error only once, so a read may then see none.
    write_error: Option<io::Error>,
}

/// How a control socket ended.
#[derive(Debug)]
pub(crate) enum Hangup {
    /// The peer's kernel closed it.
    Closed,
    /// It failed, and the peer may well be alive.
    Broken(io::Error),
}

impl Control {
    pub(super) fn new(socket: Socket) -> Self {
        Self { socket: Some(Arc::new(socket)), ..Self::default() }
    }

    pub(crate) fn send(&mut self, message: &impl Serialize) {
        self.post(&postcard::to_stdvec(message).expect("messages are plain data"));
    }

    /// Makes the peer's end readable.
    pub(super) fn ring(&mut self) {
        self.post(&[]);
    }

    fn post(&mut self, bytes: &[u8]) {
        if self.socket.is_some() {
            self.outbox.extend((bytes.len() as u32).to_le_bytes());
            self.outbox.extend(bytes);
            self.flush();
        }
    }

    pub(crate) fn flush(&mut self) {
        if let Some(socket) = self.socket.as_ref().filter(|_| !self.outbox.is_empty()) {
            let written =
                write_some(socket, &[IoSlice::new(&self.outbox)]).unwrap_or_else(|error| {
                    self.write_error.get_or_insert(error);
                    self.outbox.len()
                });
            self.outbox.drain(..written);
        }
    }

    /// Appends the messages that have arrived. After a hang-up, the socket is gone.
    pub(crate) fn receive<M: DeserializeOwned>(&mut self, messages: &mut Vec<M>) -> Option<Hangup> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};

        let read_error = self.read(messages).err()?;
        let errors = [std::mem::take(self).write_error, Some(read_error)];
        let broken = errors
            .into_iter()
            .flatten()
            .find(|error| !matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe));
        Some(broken.map_or(Hangup::Closed, Hangup::Broken))
    }

    fn read<M: DeserializeOwned>(&mut self, messages: &mut Vec<M>) -> io::Result<()> {
        let Some(socket) = &self.socket else { return Ok(()) };
        let mut chunk = [0; 4096];
        loop {
            let received = read_some(socket, &mut chunk)?;
            if received == 0 {
                return Ok(());
            }
            self.inbox.extend(&chunk[..received]);
            let consumed = parse(&self.inbox, messages)?;
            self.inbox.drain(..consumed);
        }
    }
}

/// Appends the whole messages at the start of `bytes`, and returns their length.
fn parse<M: DeserializeOwned>(bytes: &[u8], messages: &mut Vec<M>) -> io::Result<usize> {
    let mut unread = bytes;
    while let Some((len, rest)) = unread.split_first_chunk() {
        let len = u32::from_le_bytes(*len) as usize;
        if len > MAX_MESSAGE {
            return Err(io::Error::other("an oversized control message"));
        }
        let Some((message, rest)) = rest.split_at_checked(len) else { break };
        if len > 0 {
            messages.push(postcard::from_bytes(message).map_err(io::Error::other)?);
        }
        unread = rest;
    }
    Ok(bytes.len() - unread.len())
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Type};

    use super::*;

    fn pair() -> [Control; 2] {
        <[Socket; 2]>::from(Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap()).map(|socket| {
            socket.set_nonblocking(true).unwrap();
            Control::new(socket)
        })
    }

    #[test]
    fn last_words_arrive_before_the_hangup_even_with_unread_input() {
        let [mut leaver, mut stayer] = pair();
        stayer.send(&"never read");
        leaver.ring();
        leaver.send(&"x".repeat(10_000));
        drop(leaver);

        let mut messages = Vec::<String>::new();
        assert!(matches!(stayer.receive(&mut messages), Some(Hangup::Closed)));
        assert_eq!(messages, ["x".repeat(10_000)]);
    }

    #[test]
    fn an_oversized_message_breaks_the_socket_without_being_buffered() {
        let [mut liar, mut listener] = pair();
        liar.outbox.extend(u32::MAX.to_le_bytes());
        liar.flush();
        assert!(matches!(listener.receive(&mut Vec::<String>::new()), Some(Hangup::Broken(_))));
    }
}
