//! Adapters for other crates' types, each behind a feature.

#[cfg(feature = "candle")]
pub mod candle;
#[cfg(feature = "cuda")]
mod cudarc;
