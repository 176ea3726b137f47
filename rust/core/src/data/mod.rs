//! Examples in columns: reading, writing, selecting and batching them.

mod batcher;
mod builder;
mod columns;
mod export;
mod fingerprint;
mod gather;
mod json;
mod labels;
pub(crate) mod random;
mod sampler;
mod select;
mod set;
mod summary;
mod vectors;

pub use batcher::{Batch, Batcher, BatcherState, Epoch};
pub use builder::Builder;
pub use columns::{Annotations, Columns, NO_ROUTE, OnError, Scalars, Skipped};
pub use export::{FlatLabels, FlatVectors, spell_out};
pub use json::{JsonLayout, read_json, read_json_from, write_json};
pub use labels::{Labels, Names};
pub use sampler::{Batching, Sampler, Sampling, Share};
pub use select::Filter;
pub use set::{ExampleSet, VectorField};
pub use summary::{Spread, Summary, Widths};
pub use vectors::{Floats, Vectors, VectorsBuilder};
