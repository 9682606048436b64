//! Lanes over TCP.
//!
//! A frame is its head, its body's length as a `u64`, and the body, all little-endian. Bodies go
//! from the sender's buffer to the kernel, and from there to the receiver's, with no copy between
//! unless the socket is full or the receiver reads them where they lie.

use std::io::{self, IoSlice, Read};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use socket2::Socket;

use super::{Frame, Head, Taken};

const HEADER: usize = size_of::<Head>() + size_of::<u64>();
/// How much is read when the next frame's length is not known yet: small frames take one call.
const READ_AHEAD: usize = 20 << 10;

/// Writes what fits, without blocking or raising `SIGPIPE`.
pub(super) fn write_some(socket: &Socket, parts: &[IoSlice<'_>]) -> io::Result<usize> {
    match socket.send_vectored_with_flags(parts, libc::MSG_NOSIGNAL) {
        Err(error) if is_transient(&error) => Ok(0),
        result => result,
    }
}

/// Reads what is there, without blocking. The end of the stream is `UnexpectedEof`.
pub(super) fn read_some(mut socket: &Socket, target: &mut [u8]) -> io::Result<usize> {
    match socket.read(target) {
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(error) if is_transient(&error) => Ok(0),
        result => result,
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

/// How long ago the peer's kernel was last heard from, if this is TCP and the system tells.
#[cfg(target_os = "linux")]
pub(super) fn silence(socket: &Socket) -> Option<Duration> {
    use std::os::fd::AsRawFd;

    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the struct is all integers, and the call writes at most `len` bytes of it.
    let (status, info) = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (fd, value) = (socket.as_raw_fd(), (&raw mut info).cast());
        (libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, value, &raw mut len), info)
    };
    let millis = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    (status == 0).then(|| Duration::from_millis(millis.into()))
}

#[cfg(not(target_os = "linux"))]
pub(super) fn silence(_socket: &Socket) -> Option<Duration> {
    None
}

/// One side of a lane over TCP.
pub(crate) struct Wire {
    pub(super) end: End,
    max_body: usize,
    /// What the kernel has not taken of the last frame.
    outbox: Vec<u8>,
    inbox: Vec<u8>,
    /// The part of `inbox` that is received and not consumed. It starts at a frame.
    unread: Range<usize>,
    /// How much of the peeked frame's body has gone past `inbox`, straight to its target.
    diverted: usize,
}

/// A socket, and what its user is waiting for.
pub(super) struct End {
    pub(super) socket: Arc<Socket>,
    pub(super) wants_input: bool,
    pub(super) wants_room: bool,
    /// Input has ended. Output can fail earlier, while there is still something to read.
    ended: bool,
    fault: Option<String>,
}

impl End {
    fn read(&mut self, target: &mut [u8]) -> usize {
        if self.ended {
            return 0;
        }
        let result = read_some(&self.socket, target);
        self.ended = result.is_err();
        self.wants_input = !self.ended;
        result.unwrap_or_else(|error| self.broke(error))
    }

    fn write(&mut self, parts: &[IoSlice<'_>]) -> usize {
        let result = write_some(&self.socket, parts);
        let total = parts.iter().map(|part| part.len()).sum();
        self.wants_room = matches!(result, Ok(written) if written < total);
        result.unwrap_or_else(|error| self.broke(error))
    }

    #[cold]
    fn broke(&mut self, error: io::Error) -> usize {
        self.fault.get_or_insert_with(|| error.to_string());
        0
    }
}

impl Wire {
    pub(super) fn new(socket: Socket, max_body: usize) -> Self {
        let end = End {
            socket: Arc::new(socket),
            wants_input: false,
            wants_room: false,
            ended: false,
            fault: None,
        };
        Self { end, max_body, outbox: Vec::new(), inbox: Vec::new(), unread: 0..0, diverted: 0 }
    }

    pub(super) fn send(&mut self, [a, b, c]: Head, body: &[u8]) -> bool {
        if !self.flush() {
            return false;
        }
        let header = [a, b, c, body.len() as u64].map(u64::to_le_bytes);
        let header = header.as_flattened();
        let written = self.end.write(&[IoSlice::new(header), IoSlice::new(body)]);
        if written > 0 {
            self.outbox.extend_from_slice(&header[written.min(HEADER)..]);
            self.outbox.extend_from_slice(&body[written.saturating_sub(HEADER)..]);
        }
        written > 0
    }

    pub(super) fn flush(&mut self) -> bool {
        if !self.outbox.is_empty() {
            let written = self.end.write(&[IoSlice::new(&self.outbox)]);
            self.outbox.drain(..written);
        }
        self.outbox.is_empty()
    }

    /// Tries to have `wanted` bytes unread.
    fn fill(&mut self, wanted: usize) -> bool {
        if self.unread.len() < wanted {
            if self.unread.start > 0 {
                self.inbox.copy_within(self.unread.clone(), 0);
                self.unread = 0..self.unread.len();
            }
            let limit = READ_AHEAD.max(wanted + HEADER);
            if self.inbox.len() < limit {
                self.inbox.resize(limit, 0);
            }
            self.unread.end += self.end.read(&mut self.inbox[self.unread.end..limit]);
            self.end.wants_input &= self.unread.len() < wanted;
        }
        self.unread.len() >= wanted
    }

    pub(super) fn peek(&mut self) -> Option<Frame> {
        if !self.fill(HEADER) {
            return None;
        }
        let header: [[u8; 8]; 4] =
            bytemuck::pod_read_unaligned(&self.inbox[self.unread.start..][..HEADER]);
        let [a, b, c, len] = header.map(u64::from_le_bytes);
        if len > self.max_body as u64 {
            self.end.broke(io::Error::other("an oversized frame"));
            return None;
        }
        Some(Frame { head: [a, b, c], len: len as usize })
    }

    pub(super) fn body(&mut self) -> Option<&[u8]> {
        let len = self.peek()?.len;
        self.fill(HEADER + len).then(|| &self.inbox[self.unread.start + HEADER..][..len])
    }

    pub(super) fn consume(&mut self) -> Taken {
        let len = self.body().expect("a frame is whole before it is consumed").len();
        self.unread.start += HEADER + len;
        Taken::Whole
    }

    pub(super) fn take_into(&mut self, target: &mut [u8]) -> Taken {
        let body = self.unread.start + HEADER;
        let missing = &mut target[self.diverted..];
        let buffered = missing.len().min(self.unread.end - body);
        let (front, rest) = missing.split_at_mut(buffered);
        front.copy_from_slice(&self.inbox[body..][..buffered]);

        let received = if rest.is_empty() { 0 } else { self.end.read(rest) };
        if received < rest.len() {
            // Keep only the header, for the next `peek`.
            self.unread.end = body;
            self.diverted += buffered + received;
            return Taken::Partly;
        }
        self.end.wants_input = false;
        self.unread.start = body + buffered;
        self.diverted = 0;
        Taken::Whole
    }

    pub(super) fn has_ended(&self) -> bool {
        self.end.ended
    }

    pub(super) fn fault(&self) -> Option<&str> {
        self.end.fault.as_deref()
    }
}
