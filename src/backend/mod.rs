//! What runs the work on each kind of device.

pub(crate) mod host;
