//! What runs the work on each kind of device.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod hetero;
pub(crate) mod host;
pub(crate) mod vendor;
