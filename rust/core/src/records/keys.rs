//! Which key of a JSON example holds which field or extra.

use serde_json::value::RawValue;
use smallvec::SmallVec;

use super::fields::Field;
use crate::Result;
use crate::error::invalid;

/// Where a key's value goes.
#[derive(Clone, Copy)]
pub(super) enum Target {
    Field(Field),
    /// By its position among the extras.
    Extra(usize),
}

pub(super) struct Key {
    pub text: String,
    /// None for a field's own name, where the field is read from another key or not at all.
    pub targets: SmallVec<[Target; 1]>,
    /// The value for examples that lack the key.
    pub fallback: Option<Box<RawValue>>,
}

/// The keys to read from each JSON example.
pub struct Keys {
    pub(super) all: Vec<Key>,
    pub(super) extras: usize,
    /// The fields that the user has placed, so that a key that resembles one is no mistake.
    placed: Vec<Field>,
}

impl Default for Keys {
    fn default() -> Self {
        Self::new(&[], &[])
    }
}

impl Keys {
    /// Each field is read from its own name, unless `columns` gives another key, or none to leave
    /// it at its default. `extras` are the keys of the extras, in order.
    pub fn new(columns: &[(Field, Option<String>)], extras: &[String]) -> Self {
        let own = |field: &Field| Key {
            text: field.name().into(),
            targets: SmallVec::new(),
            fallback: None,
        };
        let mut keys = Self {
            all: Field::ALL.iter().map(own).collect(),
            extras: extras.len(),
            placed: columns.iter().map(|&(field, _)| field).collect(),
        };
        for &field in Field::ALL {
            let placed = columns.iter().find(|(other, _)| *other == field);
            if let Some(text) = placed.map_or(Some(field.name()), |(_, key)| key.as_deref()) {
                keys.entry(text).targets.push(Target::Field(field));
            }
        }
        for (number, text) in extras.iter().enumerate() {
            keys.entry(text).targets.push(Target::Extra(number));
        }
        keys
    }

    /// Gives examples that lack `key` the value that `json` spells, as a partition's folder does.
    pub fn fall_back(&mut self, key: &str, json: String) -> Result<()> {
        let Some(at) = self.find(key.as_bytes(), 0) else { return self.check_unknown(key) };
        let value = RawValue::from_string(json).map_err(|error| invalid!("{key}: {error}"))?;
        self.all[at].fallback = Some(value);
        Ok(())
    }

    /// Every key that is looked for.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.all.iter().map(|key| key.text.as_str())
    }

    fn entry(&mut self, text: &str) -> &mut Key {
        let at = self.find(text.as_bytes(), 0).unwrap_or_else(|| {
            self.all.push(Key { text: text.into(), targets: SmallVec::new(), fallback: None });
            self.all.len() - 1
        });
        &mut self.all[at]
    }

    /// The key's position in `all`. Keys mostly come in order, so `guess` is tried first.
    #[inline]
    pub(super) fn find(&self, text: &[u8], guess: usize) -> Option<usize> {
        let is_it = |key: &Key| key.text.as_bytes() == text;
        if self.all.get(guess).is_some_and(is_it) {
            return Some(guess);
        }
        self.all.iter().position(is_it)
    }

    /// The position of the key that holds `field`, unless it is not read.
    pub(super) fn holding(&self, field: Field) -> Option<usize> {
        let is_it = |target: &Target| matches!(target, Target::Field(other) if *other == field);
        self.all.iter().position(|key| key.targets.iter().any(is_it))
    }

    /// Refuses a key that is not looked for, if it is likely a field's name mistyped.
    pub(super) fn check_unknown(&self, key: &str) -> Result<()> {
        match Field::resembling(key).filter(|field| !self.placed.contains(field)) {
            Some(field) => Err(invalid!("unknown key {key:?}; did you mean {:?}?", field.name())),
            None => Ok(()),
        }
    }
}
