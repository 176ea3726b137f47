//! The names of a model's outputs.

use std::collections::HashMap;
use std::sync::Arc;

use crate::Result;
use crate::data::ExampleSet;
use crate::error::ensure;

/// Distinct names, in the order of a model's outputs. Clones share them.
#[derive(Clone, Default)]
pub struct Routes(Arc<Table>);

#[derive(Default)]
struct Table {
    names: Vec<String>,
    places: HashMap<String, usize>,
}

impl Routes {
    /// These names in this order.
    pub(super) fn new(names: Vec<String>) -> Result<Self> {
        let places: HashMap<_, _> = names.iter().cloned().zip(0..).collect();
        ensure!(places.len() == names.len(), "the routes are not distinct");
        Ok(Self(Arc::new(Table { names, places })))
    }

    /// These routes and `more`: whole numbers first, by value, and then the others, by code point.
    pub(super) fn with(&self, more: impl Iterator<Item = String>) -> Result<Self> {
        let mut names: Vec<_> = self.iter().cloned().chain(more).collect();
        names.sort_unstable();
        names.dedup();
        names.sort_by_cached_key(|name| name.parse::<i128>().map_err(drop));
        Self::new(names)
    }

    /// The output that has this name.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.0.places.get(name).copied()
    }

    /// The output for each of the set's route codes.
    pub fn outputs_for(&self, set: &ExampleSet) -> Vec<Option<usize>> {
        set.annotations().routes.iter().map(|name| self.position(name)).collect()
    }

    /// Whether both hold the same names, in any order.
    pub fn has_same_names(&self, other: &Self) -> bool {
        self.len() == other.len() && self.iter().all(|name| other.position(name).is_some())
    }
}

impl std::ops::Deref for Routes {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.0.names
    }
}
