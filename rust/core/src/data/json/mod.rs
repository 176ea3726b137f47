//! JSON Lines and JSON arrays of examples, plain or gzipped.

mod fast;
mod piece;
mod read;
mod split;
mod write;

pub use read::{read_json, read_json_from};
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

/// The position of the first byte from `at` on that is not JSON whitespace.
#[inline]
fn skip_space(text: &[u8], mut at: usize) -> usize {
    while matches!(text.get(at), Some(b' ' | b'\n' | b'\r' | b'\t')) {
        at += 1;
    }
    at
}
