//! Anonymous files that several processes map.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use memmap2::{MmapOptions, MmapRaw};

/// A `memfd` that can grow but never shrink, so that a mapping of it never faults.
///
/// It has no name in any file system, and goes away with its last descriptor and mapping.
#[derive(Debug)]
pub(crate) struct SharedFile(File);

#[cfg(target_os = "linux")]
impl SharedFile {
    pub(crate) fn create(name: &str, len: u64) -> io::Result<Self> {
        use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

        let file =
            Self(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into());
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        file.grow(len)?;
        Ok(file)
    }

    /// Takes a file that a peer made with [`create`](Self::create).
    pub(crate) fn from_peer(fd: OwnedFd) -> io::Result<Self> {
        if !rustix::fs::fcntl_get_seals(&fd)?.contains(rustix::fs::SealFlags::SHRINK) {
            return Err(io::Error::other("the peer's shared memory could shrink"));
        }
        Ok(Self(fd.into()))
    }

    /// Zeroes `range` and gives its whole pages back to the system.
    pub(super) fn discard(&self, range: Range<u64>) -> io::Result<()> {
        use rustix::fs::{FallocateFlags, fallocate};

        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(fallocate(self, flags, range.start, range.end - range.start)?)
    }
}

#[cfg(not(target_os = "linux"))]
impl SharedFile {
    pub(crate) fn create(_name: &str, _len: u64) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn from_peer(_fd: OwnedFd) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn discard(&self, _range: Range<u64>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl SharedFile {
    pub(super) fn grow(&self, len: u64) -> io::Result<()> {
        if self.0.metadata()?.len() >= len {
            return Ok(());
        }
        // Passing this limit would raise SIGXFSZ, which ends the process.
        let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        if limit.is_some_and(|limit| len > limit) {
            return Err(io::Error::other(
                "shared memory would pass the file size limit (ulimit -f)",
            ));
        }
        self.0.set_len(len)
    }

    pub(crate) fn map(&self, range: Range<u64>) -> io::Result<MmapRaw> {
        self.options(range)?.map_raw(&self.0)
    }

    fn options(&self, range: Range<u64>) -> io::Result<MmapOptions> {
        if self.0.metadata()?.len() < range.end {
            return Err(io::Error::other("the shared memory is shorter than announced"));
        }
        let mut options = MmapOptions::new();
        options
            .offset(range.start)
            .len((range.end - range.start).try_into().map_err(io::Error::other)?);
        Ok(options)
    }
}

impl AsFd for SharedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
