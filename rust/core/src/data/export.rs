//! A set's columns in Arrow's flat layout, for hosts.

use bytemuck::Pod;

use super::columns::{ListField, Recoder, VectorField};
use super::extras::Extra;
use super::labels::Names;
use super::set::ExampleSet;
use crate::Result;
use crate::runtime::memory;

/// Rows of any length, end to end.
pub struct Ragged<T> {
    /// The rows' values.
    pub values: Vec<T>,
    /// Where each row starts, and where the last ends.
    pub offsets: Vec<i64>,
    /// Which rows are not null.
    pub present: Vec<bool>,
}

impl<T: Pod> Ragged<T> {
    /// Copies the rows, which it goes through several times.
    pub fn new<'a>(rows: impl Iterator<Item = Option<&'a [T]>> + Clone) -> Result<Self> {
        let offsets = offsets(rows.clone().map(|row| row.map_or(0, <[T]>::len)));
        let mut values = Vec::new();
        memory::reserve(&mut values, offsets[offsets.len() - 1] as usize)?;
        rows.clone().flatten().for_each(|row| values.extend_from_slice(row));
        Ok(Self { values, offsets, present: rows.map(|row| row.is_some()).collect() })
    }
}

/// How the rows of a vector column compare.
#[derive(Clone, Copy, PartialEq)]
pub enum Lengths {
    /// No row has the vector.
    Absent,
    /// Every row has one of this width.
    Uniform(usize),
    /// The rows differ.
    Ragged,
}

/// Labels as positions among those that the set's own rows use.
pub struct FlatLabels {
    /// The distinct labels.
    pub names: Names,
    /// Positions in `names`, or −1 for none.
    pub codes: Vec<i32>,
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
    /// How the rows' own vectors compare, with no fallback.
    pub fn lengths(&self, field: VectorField) -> Lengths {
        if field == VectorField::Embedding {
            return Lengths::Uniform(self.width());
        }
        if !self.stores(field) {
            return Lengths::Absent;
        }
        let mut lengths = (0..self.len()).map(|row| self.own_vector(field, row).map(<[f32]>::len));
        let first = lengths.next().flatten();
        if lengths.all(|length| length == first) {
            return first.map_or(Lengths::Absent, Lengths::Uniform);
        }
        Lengths::Ragged
    }

    /// The rows' own vectors.
    pub fn flat_vectors(&self, field: VectorField) -> Result<Ragged<f32>> {
        Ragged::new((0..self.len()).map(|row| self.own_vector(field, row)))
    }

    /// The bytes of an extra's rows.
    pub fn flat_extra(&self, extra: &Extra) -> Result<Ragged<u8>> {
        Ragged::new((0..self.len()).map(|row| self.extra_bytes(extra, row)))
    }

    /// The rows' routes.
    pub fn flat_routes(&self) -> FlatLabels {
        let mut names = Names::default();
        let mut recoder = Recoder::new(&self.annotations().routes, self.len());
        let code = |row| recoder.recode(self.scalars(row).route, &mut names) as i32;
        let codes = (0..self.len()).map(code).collect();
        FlatLabels { names, codes }
    }

    /// The rows' tags or context, and their offsets. None if all are empty.
    pub fn flat_lists(&self, field: ListField) -> Option<(FlatLabels, Vec<i64>)> {
        if self.columns().lists[field as usize].is_absent() {
            return None;
        }
        let (mut names, mut codes) = (Names::default(), Vec::new());
        let offsets = offsets((0..self.len()).map(|row| {
            let before = codes.len();
            codes.extend(self.list(field, row).map(|label| names.intern(label) as i32));
            codes.len() - before
        }));
        (!codes.is_empty()).then_some((FlatLabels { names, codes }, offsets))
    }
}
