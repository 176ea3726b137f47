//! The mirrored records, with their originals' fields, defaults and serde JSON.

mod batch_config;
mod decimal;
mod draft;
mod example;
mod fast;
mod fields;
mod general;
mod json;
mod keys;
mod reading;
mod training_config;

pub use batch_config::{BatchConfig, DataSizeHint};
pub(crate) use draft::Draft;
pub use example::{DEFAULT_ATTENTION, MAX_WIDTH, TrainingExample};
pub(crate) use example::{check_finite, check_vector};
pub(crate) use fast::skip_space;
pub(crate) use fields::Numbers;
pub use fields::{Field, Label};
pub use json::{MAX_RECORD_BYTES, suggest};
pub use keys::Keys;
pub use training_config::TrainingConfig;

use std::io::Read;
use std::path::Path;

use crate::error::ensure;
use crate::{Error, Result};

/// What the three records share.
pub trait Record: serde::Serialize + Sized {
    /// In serde's order.
    const FIELDS: &'static [&'static str];

    /// Refuses values that make no sense.
    fn validate(&self) -> Result<()>;

    /// Refuses keys that are likely mistakes, and passes those that the original would ignore.
    fn check_keys(keys: &[&str]) -> Result<()> {
        let is_complete = Self::FIELDS.iter().all(|field| keys.contains(field));
        match keys.iter().find(|key| !Self::FIELDS.contains(key)) {
            Some(key) if !is_complete => Err(Error::Value(suggest(key, Self::FIELDS))),
            _ => Ok(()),
        }
    }

    /// Reads one record from UTF-8 JSON with no byte-order mark, without validating it.
    fn parse(json: &[u8]) -> Result<Self>;

    /// Reads and validates one record.
    fn from_json(bytes: impl Read) -> Result<Self> {
        let mut json = Vec::new();
        let mut text = crate::storage::text_reader(bytes).take(MAX_RECORD_BYTES as u64 + 1);
        text.read_to_end(&mut json).map_err(Error::io(Path::new("")))?;
        let limit = MAX_RECORD_BYTES >> 20;
        ensure!(
            json.len() <= MAX_RECORD_BYTES,
            "the record is longer than the limit of {limit} MiB"
        );
        let record = Self::parse(&json)?;
        record.validate()?;
        Ok(record)
    }

    /// Reads and validates a file that holds one record.
    fn read(path: &Path) -> Result<Self> {
        let file = std::fs::File::open(path).map_err(Error::io(path))?;
        Self::from_json(file).map_err(|error| match error {
            Error::Io { source, .. } => Error::io(path)(source),
            other => other.within(path.display()),
        })
    }

    /// The record as serde_json writes it.
    fn to_json(&self) -> String {
        serde_json::to_string(self).expect("plain data serializes")
    }
}
