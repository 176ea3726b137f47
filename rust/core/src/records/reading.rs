//! Reads an example from JSON: the fast way where that works, and otherwise the general way.

use std::sync::LazyLock;

use super::draft::Draft;
use super::example::{TrainingExample, check_vector};
use super::fields::{Field, Numbers};
use super::general::{self, ExampleFault};
use super::keys::Keys;
use super::{Record, fast};
use crate::Result;
use crate::error::{ensure, invalid};

static OWN_NAMES: LazyLock<Keys> = LazyLock::new(Keys::default);

impl<'a> Draft<'a> {
    /// Reads the record at the start of `json`, and says where it ends.
    pub fn parse(&mut self, json: &'a [u8]) -> std::result::Result<usize, ExampleFault> {
        fast::parse_example(json, self).map_or_else(|| general::parse_example(json, self), Ok)
    }

    /// Makes `example` of the record. `advice` follows the message about a missing field.
    pub fn complete(&mut self, advice: fn(Field) -> &'static str) -> Result<()> {
        match self.fill_in()? {
            Some((field, key)) => Err(invalid!("missing field `{key}`{}", advice(field))),
            None => self.finish(),
        }
    }
}

impl Record for TrainingExample {
    const FIELDS: &'static [&'static str] = &[
        "embedding",
        "activations",
        "attention",
        "quality",
        "reward",
        "route",
        "context",
        "weight",
        "tags",
    ];

    fn validate(&self) -> Result<()> {
        let vectors = [Some(&self.embedding), self.activations.as_ref(), self.attention.as_ref()];
        for (field, vector) in Self::FIELDS.iter().zip(vectors) {
            vector.map_or(Ok(()), |vector| check_vector(field, vector))?;
        }
        let (quality, weight) = (Some(self.quality), Some(self.weight));
        Numbers { quality, reward: self.reward, weight }.settle().map(drop)
    }

    fn check_keys(keys: &[&str]) -> Result<()> {
        let mut unknown = keys.iter().filter(|key| !Self::FIELDS.contains(key));
        unknown.try_for_each(|key| OWN_NAMES.check_unknown(key))
    }

    fn parse(json: &[u8]) -> Result<Self> {
        let mut draft = Draft::new(&OWN_NAMES);
        let end = draft.parse(json).map_err(|fault| {
            invalid!("line {}, column {}: {}", fault.line, fault.column, fault.cause)
        })?;
        ensure!(json[end..].trim_ascii().is_empty(), "there is more text after the example");
        draft.complete(|_| "").map(|()| draft.example)
    }
}
