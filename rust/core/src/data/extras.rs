//! The user's own columns: numbers of one shape for each row, or text.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::buffer::Space;
use super::column::{Column, ColumnBuilder};
use super::number::Number;
use crate::Result;
use crate::error::{ensure, invalid};

/// The lengths of the axes of one row's numbers.
pub type Shape = SmallVec<[usize; 2]>;

/// What an extra's rows hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Kind {
    /// Nothing but nulls so far, which go with any other kind.
    #[default]
    Null,
    /// UTF-8, or none.
    Text,
    /// Numbers of this type and shape.
    Numbers(Number, Shape),
}

impl Kind {
    /// The size of one row, for numbers.
    pub fn row_bytes(&self) -> Option<usize> {
        let Self::Numbers(number, shape) = self else { return None };
        Some(shape.iter().fold(number.bytes, |bytes, &len| bytes.saturating_mul(len)))
    }

    /// Refuses `later` rows that cannot share a column with these.
    pub(super) fn check_joins(&self, name: &str, later: &Self) -> Result<()> {
        let joins = match (self, later) {
            (Self::Null, _) | (_, Self::Null) | (Self::Text, Self::Text) => true,
            (Self::Numbers(a, ours), Self::Numbers(b, theirs)) => {
                ours == theirs && (a == b || a.is_real() && b.is_real())
            }
            _ => false,
        };
        ensure!(joins, "{name} holds {later}, but earlier rows hold {self}");
        Ok(())
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Null | Self::Text => f.write_str("text"),
            Self::Numbers(number, shape) if shape.is_empty() => write!(f, "{number}"),
            Self::Numbers(number, shape) => write!(f, "{number} of shape {shape:?}"),
        }
    }
}

/// One of the user's own columns.
#[derive(Clone)]
pub struct Extra {
    /// What the user calls it.
    pub name: String,
    /// What its rows hold.
    pub kind: Kind,
    /// Each row's bytes.
    pub values: Column<u8>,
}

impl Extra {
    pub(super) fn check_row(&self, row: usize) -> Result<()> {
        let (Some(bytes), name) = (self.values.get(row), &self.name) else { return Ok(()) };
        match (&self.kind, self.kind.row_bytes()) {
            (Kind::Numbers(number, _), Some(expected)) => {
                ensure!(
                    bytes.len() == expected,
                    "{name} has {} values, but earlier rows have {}",
                    bytes.len() / number.bytes,
                    expected / number.bytes
                );
            }
            _ => drop(str::from_utf8(bytes).map_err(|_| invalid!("{name} is not valid UTF-8"))?),
        }
        Ok(())
    }

    /// The rows that are null. Text may be.
    pub(super) fn gaps(&self) -> impl Iterator<Item = usize> {
        let rows = self.values.rows();
        let may_have = self.kind != Kind::Text && self.values.matrix(0..rows).is_none();
        (0..if may_have { rows } else { 0 }).filter(|&row| self.values.get(row).is_none())
    }

    /// Makes a null text's None or a float's NaN. Returns the rows where it can be neither.
    pub(super) fn fill_gaps(&mut self, space: &Arc<Space>) -> Result<Vec<usize>> {
        let Kind::Numbers(number, shape) = &self.kind else {
            self.kind = Kind::Text;
            return Ok(Vec::new());
        };
        let Some(nan) = number.nan().filter(|_| self.gaps().next().is_some()) else {
            return Ok(self.gaps().collect());
        };
        let (nans, mut filled) = (nan.repeat(shape.iter().product()), ColumnBuilder::new(space));
        (0..self.values.rows())
            .try_for_each(|row| filled.push(self.values.get(row).or(Some(&nans))))?;
        self.values = filled.finish()?;
        Ok(Vec::new())
    }
}

/// The kinds in which an extra's rows have arrived. Files of one set may differ in type, and JSON
/// shows a column to be of floats only at its first fraction.
#[derive(Clone, Default)]
pub(super) struct Arrivals {
    /// The first kind that was not null.
    pub first: Kind,
    /// The rows at which the type changes, and to what.
    runs: Vec<(usize, Number)>,
}

impl Arrivals {
    /// For rows that follow others of this kind.
    pub fn after(first: Kind) -> Self {
        Self { first, runs: Vec::new() }
    }

    /// Notes the kind of the rows from `row` on, which [`Kind::check_joins`] has passed.
    pub fn note(&mut self, row: usize, kind: &Kind) {
        if self.first == Kind::Null {
            self.first = kind.clone();
        }
        if let Kind::Numbers(number, _) = kind
            && self.runs.last().is_none_or(|(_, last)| last != number)
        {
            self.runs.push((row, *number));
        }
    }

    /// The extra that these `values` make, all in one type.
    pub fn unify(self, name: String, values: Column<u8>, space: &Arc<Space>) -> Result<Extra> {
        let shape = match (self.first, &self.runs[..]) {
            (Kind::Numbers(_, shape), [_, _, ..]) => shape,
            (Kind::Numbers(_, shape), &[(_, only)]) => {
                return Ok(Extra { name, kind: Kind::Numbers(only, shape), values });
            }
            (kind, _) => return Ok(Extra { name, kind, values }),
        };
        let wide = Number::widest(self.runs.iter().map(|&(_, number)| number));
        let (mut unified, mut converted) = (ColumnBuilder::new(space), Vec::new());
        let (mut runs, mut number) = (self.runs.iter().peekable(), wide);
        for row in 0..values.rows() {
            while let Some(run) = runs.next_if(|&&(start, _)| start <= row) {
                number = run.1;
            }
            converted.clear();
            for bytes in values.get(row).unwrap_or_default().chunks_exact(number.bytes) {
                converted
                    .extend(wide.exactly(number.read(bytes)).map_err(|error| error.within(&name))?);
            }
            unified.push(values.get(row).map(|_| &converted[..]))?;
        }
        Ok(Extra { name, kind: Kind::Numbers(wide, shape), values: unified.finish()? })
    }
}
