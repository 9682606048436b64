//! Adapters for other crates' types. Each is behind the feature of its name.

#[cfg(feature = "candle")]
pub mod candle;
