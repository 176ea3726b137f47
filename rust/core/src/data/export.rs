//! A set's columns in Arrow's flat layout, for hosts.

use super::{ExampleSet, Labels, Names, VectorField};
use crate::Result;
use crate::runtime::memory;

pub enum FlatVectors {
    /// No row has the vector.
    Absent,
    /// Every row has one of this width; [`ExampleSet::gather`] gives them.
    Uniform(usize),
    Ragged {
        values: Vec<f32>,
        offsets: Vec<i64>,
        present: Vec<bool>,
    },
}

/// Only the names that the set's own rows use.
#[derive(Default)]
pub struct FlatLabels {
    pub names: Names,
    /// Positions in `names`, or −1 for none.
    pub codes: Vec<i32>,
}

impl FlatLabels {
    fn new(names: &Names, codes: impl Iterator<Item = u32>) -> Self {
        let (mut used, mut recoded) = (Names::default(), vec![None; names.iter().len()]);
        let recode = |code: u32| match recoded.get_mut(code as usize) {
            Some(new) => {
                *new.get_or_insert_with(|| used.intern(names.get(code).expect("in range")) as i32)
            }
            None => -1,
        };
        let codes = codes.map(recode).collect();
        Self { names: used, codes }
    }
}

fn offsets(lengths: impl Iterator<Item = usize>) -> Vec<i64> {
    let ends = lengths.scan(0, |end, len| {
        *end += len as i64;
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}

impl ExampleSet {
    /// The rows' own vectors, with no fallback.
    pub fn flat_vectors(&self, field: VectorField) -> Result<FlatVectors> {
        if field == VectorField::Embedding {
            return Ok(FlatVectors::Uniform(self.width()));
        }
        let vectors = || (0..self.len()).map(|row| self.own_vector(field, row));
        let first = vectors().next().flatten().map(<[f32]>::len);
        if vectors().all(|vector| vector.map(<[f32]>::len) == first) {
            return Ok(first.map_or(FlatVectors::Absent, FlatVectors::Uniform));
        }
        let offsets = offsets(vectors().map(|vector| vector.map_or(0, <[f32]>::len)));
        let mut values = Vec::new();
        memory::reserve(&mut values, offsets[self.len()] as usize)?;
        vectors().flatten().for_each(|vector| values.extend_from_slice(vector));
        Ok(FlatVectors::Ragged {
            values,
            offsets,
            present: vectors().map(|vector| vector.is_some()).collect(),
        })
    }

    pub fn flat_routes(&self) -> FlatLabels {
        FlatLabels::new(
            &self.annotations().routes,
            (0..self.len()).map(|row| self.scalars(row).route),
        )
    }

    /// The set's rows of its own tags or context, and their offsets.
    pub fn flat_lists(&self, labels: &Labels) -> (FlatLabels, Vec<i64>) {
        let lists = || (0..self.len()).map(|row| labels.codes(self.stored(row)));
        (
            FlatLabels::new(&labels.names, lists().flatten().copied()),
            offsets(lists().map(<[u32]>::len)),
        )
    }
}
