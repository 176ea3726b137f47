//! The ferrostep engine: AdamW, example batching and small networks on a CPU.
//!
//! Data flows one way: file → [`data::ExampleSet`] → [`data::Sampler`] → [`network`] →
//! [`adamw`] → checkpoint.

#![deny(missing_docs)]

pub mod adamw;
pub mod data;
mod error;
pub mod models;
pub mod network;
pub mod records;
pub mod runtime;
pub mod storage;
pub mod train;

pub use error::{Error, Poll, Result};
