//! The ferrostep engine: AdamW, example batching and small linear models on a CPU.
//!
//! Data flows one way: file → [`data::ExampleSet`] → [`data::Sampler`] → a model's gradient →
//! [`adamw`] → checkpoint.

#![deny(missing_docs)]

pub mod adamw;
pub mod data;
mod error;
pub mod models;
pub mod records;
pub mod runtime;
pub mod storage;
pub mod train;

pub use error::{Error, Poll, Result};
