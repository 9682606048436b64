//! Devices, and the streams, buffers and events that live on them.

mod args;
mod buffer;
mod capabilities;
mod event;
mod slice;
mod stream;

use std::fmt;
use std::str::FromStr;

pub use self::args::LaunchArgs;
pub use self::buffer::Buffer;
pub use self::capabilities::Capabilities;
pub use self::event::EventManager;
pub(crate) use self::slice::RawSlice;
pub use self::slice::{AnySliceMut, Slice, SliceMut};
pub use self::stream::Stream;
use crate::element::Element;
use crate::error::{Error, ErrorKind, Result};

/// Where buffers live and work runs.
///
/// ```
/// # use async_ccl::Device;
/// let device: Device = "cpu".parse()?;
/// assert_eq!(device, Device::host());
/// let weights = device.upload(&[0.5f32, 1.5])?;
/// assert_eq!(weights.blocking_to_vec()?, [0.5, 1.5]);
/// # async_ccl::Result::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Device(Kind);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Host,
}

impl Device {
    /// The CPU and its memory.
    pub const fn host() -> Self {
        Self(Kind::Host)
    }

    /// The NVIDIA GPU with this index.
    ///
    /// # Errors
    ///
    /// Always [`ErrorKind::Unavailable`]: this version has no CUDA back end.
    pub fn cuda(index: usize) -> Result<Self> {
        Err(no_backend("cuda", index))
    }

    /// The Kunlunxin XPU with this index.
    ///
    /// # Errors
    ///
    /// Always [`ErrorKind::Unavailable`]: this version has no XPU back end.
    pub fn xpu(index: usize) -> Result<Self> {
        Err(no_backend("xpu", index))
    }

    /// The Ascend NPU with this index.
    ///
    /// # Errors
    ///
    /// Always [`ErrorKind::Unavailable`]: this version has no NPU back end.
    pub fn npu(index: usize) -> Result<Self> {
        Err(no_backend("npu", index))
    }

    /// Makes a new stream. On the host each stream has a thread of its own.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(self.clone())
    }

    /// Allocates a buffer of `len` zeros.
    ///
    /// Ranks on the same host read such a buffer in place, so large collectives on it are faster
    /// than on an adopted `Vec`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unavailable`] if the device does not have that much memory.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::allocate(len, |_| ())
    }

    /// Allocates a buffer as [`zeros`](Self::zeros) does, holding a copy of `data`.
    pub fn upload<T: Element>(&self, data: &[T]) -> Result<Buffer<T>> {
        Buffer::allocate(data.len(), |contents| contents.copy_from_slice(data))
    }

    /// What groups on this device can do.
    pub fn capabilities(&self) -> Capabilities {
        Capabilities::HOST
    }
}

fn no_backend(name: &str, index: usize) -> Error {
    let message = format!("{name}:{index} is unavailable: this version has only the host back end");
    Error::new(ErrorKind::Unavailable, message)
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Host => f.pad("cpu"),
        }
    }
}

/// Reads `cpu` (or `host`), `cuda:1`, `xpu:0` or `npu:0`, in any case. The index defaults to 0.
impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, index) = text.split_once(':').unwrap_or((text, "0"));
        match (name.trim().to_ascii_lowercase().as_str(), index.trim().parse()) {
            ("cpu" | "host", Ok(0)) => Ok(Self::host()),
            ("cuda", Ok(index)) => Self::cuda(index),
            ("xpu", Ok(index)) => Self::xpu(index),
            ("npu", Ok(index)) => Self::npu(index),
            _ => Err(Error::invalid(format!(
                "{text:?} is not a device: write cpu, cuda:N, xpu:N or npu:N"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_as_people_type_them() {
        for text in ["cpu", "CPU", " host\n", "cpu:0"] {
            assert_eq!(text.parse::<Device>().unwrap().to_string(), "cpu");
        }
        let kind = |text: &str| text.parse::<Device>().unwrap_err().kind();
        assert_eq!(["cuda", "XPU: 1", "npu:7"].map(kind), [ErrorKind::Unavailable; 3]);
        assert_eq!(
            ["", "gpu", "cuda:", "cuda:-1", "cpu:1"].map(kind),
            [ErrorKind::InvalidArgument; 5]
        );
    }
}
