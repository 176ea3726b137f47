//! JSON Lines and JSON arrays of examples, plain or gzipped.

mod cells;
mod floats;
mod gunzip;
mod piece;
mod read;
mod split;
mod write;

pub use floats::floats_to_json;
pub use read::read_json;
pub use write::write_json;

/// How the examples of a file are set out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum JsonLayout {
    /// One object after another, usually one a line.
    #[default]
    Lines,
    /// What serde writes for a `Vec<TrainingExample>`.
    Array,
}
