//! The fields and extras of many examples, column by column.

use super::buffer::Values;
use super::column::Column;
use super::extras::Extra;
use super::labels::Names;
use crate::Result;
use crate::error::{choice, ensure};
use crate::records::{Field, Numbers, check_vector};

/// The route code of a row that has none.
pub const NO_ROUTE: u32 = u32::MAX;

choice! {
    /// One of an example's three vectors.
    VectorField for "the vector field" {
        /// The input vector.
        Embedding = "embedding",
        /// The activations, for which the embedding stands in.
        Activations = "activations",
        /// The attention, for which 64 values of 1/64 stand in.
        Attention = "attention",
    }
}

choice! {
    /// One of an example's two lists of labels.
    ListField for "the list field" {
        /// The context.
        Context = "context",
        /// The tags.
        Tags = "tags",
    }
}

/// A row's small fields, together so that a shuffled batch pays one cache miss for them.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Scalars {
    /// From 0 to 1.
    pub quality: f32,
    /// NaN where the row has none.
    pub reward: f32,
    /// 0 or more.
    pub weight: f32,
    /// A code of [`Annotations::routes`], or [`NO_ROUTE`].
    pub route: u32,
}

impl Scalars {
    #[inline]
    pub(super) fn new(numbers: Numbers, route: u32) -> Result<Self> {
        let (quality, reward, weight) = numbers.settle()?;
        Ok(Self { quality, reward: reward.unwrap_or(f32::NAN), weight, route })
    }

    /// The reward, if the row has one.
    pub fn own_reward(&self) -> Option<f32> {
        (!self.reward.is_nan()).then_some(self.reward)
    }

    /// The reward, or else the quality.
    pub fn get_reward(&self) -> f32 {
        self.own_reward().unwrap_or(self.quality)
    }
}

/// The rows' numbers and routes.
#[derive(Clone, Default)]
pub struct Annotations {
    pub(super) scalars: Values<Scalars>,
    /// The names behind the rows' route codes. A view may not use all of them.
    pub routes: Names,
}

/// Gives another set's route codes their codes among some names, which grow only by those used.
pub(super) struct Recoder<'a> {
    theirs: &'a Names,
    known: Vec<u32>,
}

impl<'a> Recoder<'a> {
    pub fn new(theirs: &'a Names, rows: usize) -> Self {
        // A few rows of a set with many routes are not worth a table of them all.
        Self { theirs, known: vec![NO_ROUTE; theirs.iter().len().min(16 * rows)] }
    }

    #[inline]
    pub fn recode(&mut self, code: u32, ours: &mut Names) -> u32 {
        let mut look_up = || self.theirs.get(code).map_or(NO_ROUTE, |name| ours.intern(name));
        let Some(known) = self.known.get_mut(code as usize) else { return look_up() };
        if *known == NO_ROUTE {
            *known = look_up();
        }
        *known
    }
}

#[derive(Clone, Default)]
pub(super) struct Columns {
    /// By [`VectorField`].
    pub vectors: [Column<f32>; 3],
    /// By [`ListField`]. An empty list is absent.
    pub lists: [Column<u8>; 2],
    pub annotations: Annotations,
    pub extras: Vec<Extra>,
}

pub(super) fn check_same_width(width: usize, expected: usize) -> Result<()> {
    ensure!(width == expected, "embedding has {width} values, but earlier rows have {expected}");
    Ok(())
}

impl Columns {
    pub fn rows(&self) -> usize {
        self.annotations.scalars.len()
    }

    /// Checks what a host may have lent of one row, and returns its embedding's width.
    #[inline]
    pub fn check_row(&self, row: usize, expected_width: Option<usize>) -> Result<usize> {
        let width = Field::Embedding.required(self.vectors[0].get(row))?.len();
        check_same_width(width, expected_width.unwrap_or(width))?;
        for (field, column) in VectorField::ALL.iter().zip(&self.vectors) {
            column.get(row).map_or(Ok(()), |vector| check_vector(field.name(), vector))?;
        }
        self.extras.iter().try_for_each(|extra| extra.check_row(row)).map(|()| width)
    }
}
