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
pub struct FlatLabels<'a> {
    pub names: Vec<&'a str>,
    /// Positions in `names`, or −1 for none.
    pub codes: Vec<i32>,
}

impl<'a> FlatLabels<'a> {
    fn new(names: &'a Names, codes: impl Iterator<Item = u32>) -> Self {
        let (mut used, mut recoded) = (Vec::new(), vec![None; names.iter().len()]);
        let recode = |code: u32| match recoded.get_mut(code as usize) {
            Some(new) => *new.get_or_insert_with(|| {
                used.push(names.get(code).expect("in range"));
                used.len() as i32 - 1
            }),
            None => -1,
        };
        let codes = codes.map(recode).collect();
        Self { names: used, codes }
    }
}

/// The name of each code, end to end, and their offsets. A code with no name gives an empty one.
pub fn spell_out(names: &[impl AsRef<str>], codes: &[i32]) -> Result<(Vec<u8>, Vec<i64>)> {
    let name = |&code: &i32| names.get(code as usize).map_or("", AsRef::as_ref);
    let (mut text, offsets) = (Vec::new(), offsets(codes.iter().map(|code| name(code).len())));
    memory::reserve(&mut text, offsets[codes.len()] as usize)?;
    codes.iter().for_each(|code| text.extend_from_slice(name(code).as_bytes()));
    Ok((text, offsets))
}

fn offsets(lengths: impl Iterator<Item = usize>) -> Vec<i64> {
    let (mut offsets, mut end) = (vec![0], 0);
    offsets.extend(lengths.map(|len| {
        end += len as i64;
        end
    }));
    offsets
}

impl ExampleSet {
    /// The rows' own vectors, with no fallback.
    pub fn flat_vectors(&self, field: VectorField) -> Result<FlatVectors> {
        if field == VectorField::Embedding {
            return Ok(FlatVectors::Uniform(self.width()));
        }
        if self.column(field).is_absent() {
            return Ok(FlatVectors::Absent);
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

    pub fn flat_routes(&self) -> FlatLabels<'_> {
        FlatLabels::new(
            &self.annotations().routes,
            (0..self.len()).map(|row| self.scalars(row).route),
        )
    }

    /// The set's rows of its own tags or context, and their offsets. None if all are empty.
    pub fn flat_lists<'a>(&self, labels: &'a Labels) -> Option<(FlatLabels<'a>, Vec<i64>)> {
        if labels.names.iter().len() == 0 {
            return None;
        }
        let lists = || (0..self.len()).map(|row| labels.codes(self.stored(row)));
        let flat = FlatLabels::new(&labels.names, lists().flatten().copied());
        (!flat.codes.is_empty()).then(|| (flat, offsets(lists().map(<[u32]>::len))))
    }
}
