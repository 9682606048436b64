//! Collective communication as futures, ordered by device streams and events.

mod element;
mod error;
mod reduce;
mod rendezvous;
mod runtime;

pub use half;

pub use crate::element::{Element, ElementType, ReduceOp};
pub use crate::error::{Error, ErrorKind, Result};
pub use crate::rendezvous::{Store, TcpStore, UniqueId};
