//! What a device's back end offers.

use crate::call::OpKind;
use crate::element::{ElementType, ReduceOp};

/// What groups on a device can do. From [`Device::capabilities`](crate::Device::capabilities).
///
/// ```
/// # use async_ccl::{Device, ElementType, ReduceOp};
/// let host = Device::host().capabilities();
/// assert!(host.supports_reduction(ElementType::Bf16, ReduceOp::Avg));
/// assert!(!host.supports_reduction(ElementType::I32, ReduceOp::Avg));
/// ```
#[derive(Clone, Debug)]
pub struct Capabilities {
    pub(crate) backend: &'static str,
    version: &'static str,
    max_count: usize,
    has_tags: bool,
    operations: &'static [OpKind],
}

impl Capabilities {
    pub(super) const HOST: Self = Self {
        backend: "host",
        version: env!("CARGO_PKG_VERSION"),
        max_count: isize::MAX as usize,
        has_tags: true,
        operations: OpKind::ALL,
    };

    /// The name of the back end that runs collectives.
    pub fn backend(&self) -> &str {
        self.backend
    }

    /// The back end's version. For the host it is this crate's.
    pub fn version(&self) -> &str {
        self.version
    }

    /// The most elements that one call may move, memory permitting.
    pub fn max_count(&self) -> usize {
        self.max_count
    }

    /// Whether messages with different tags may be received in another order than they were sent.
    pub fn has_tags(&self) -> bool {
        self.has_tags
    }

    /// Whether operations of this kind are offered.
    pub fn supports(&self, kind: OpKind) -> bool {
        self.operations.contains(&kind)
    }

    /// Whether elements of this type can be reduced with `op`.
    pub fn supports_reduction(&self, element: ElementType, op: ReduceOp) -> bool {
        op.applies_to(element)
    }
}
