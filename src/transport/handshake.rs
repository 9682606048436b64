//! The first bytes on a connection between two ranks.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

const MAGIC: [u8; 4] = *b"ACCL";
/// The most descriptors in one message.
const MAX_FILES: usize = 2;

/// Sent by the rank that dials, and then by the one that accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hello {
    pub(super) version: u16,
    pub(super) group: u128,
    pub(super) rank: u32,
    /// Which of a link's sockets this is.
    pub(super) socket: u8,
}

impl Hello {
    pub(super) async fn write(self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let Self { version, group, rank, socket } = self;
        let fields = [
            &MAGIC[..],
            &version.to_le_bytes(),
            &group.to_le_bytes(),
            &rank.to_le_bytes(),
            &[socket],
        ];
        stream.write_all(&fields.concat()).await
    }

    /// Reads no byte beyond the hello.
    pub(super) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut bytes = [0; 27];
        stream.read_exact(&mut bytes).await?;
        let mut fields =
            bytes.strip_prefix(&MAGIC).ok_or_else(|| io::Error::other("not an async-ccl rank"))?;
        Ok(Self {
            version: fields.read_u16_le().await?,
            group: fields.read_u128_le().await?,
            rank: fields.read_u32_le().await?,
            socket: fields.read_u8().await?,
        })
    }
}

/// Memory is shared only with processes of this user.
pub(super) fn check_user(stream: &UnixStream) -> io::Result<()> {
    if stream.peer_cred()?.uid() == rustix::process::geteuid().as_raw() {
        Ok(())
    } else {
        Err(io::Error::other("the peer belongs to another user"))
    }
}

pub(super) async fn send_files(stream: &UnixStream, files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let send = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(files));
        let flags = SendFlags::from_bits_retain(libc::MSG_NOSIGNAL as _);
        Ok(sendmsg(stream, &[IoSlice::new(&[0])], &mut ancillary, flags)?)
    };
    stream.async_io(Interest::WRITABLE, send).await.map(drop)
}

pub(super) async fn receive_files<const N: usize>(stream: &UnixStream) -> io::Result<[OwnedFd; N]> {
    #[cfg(target_os = "linux")]
    const FLAGS: RecvFlags = RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    const FLAGS: RecvFlags = RecvFlags::empty();

    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        if recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, FLAGS)?.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut files = Vec::new();
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                files.extend(received);
            }
        }
        // The kernel drops the descriptors that do not fit in this process's table.
        files.try_into().map_err(|_| io::Error::from_raw_os_error(libc::EMFILE))
    };
    stream.async_io(Interest::READABLE, receive).await
}
