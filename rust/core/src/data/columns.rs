//! The nine fields of many examples, column by column.

use super::{Labels, Names, Vectors};
use crate::error::{choice, ensure, invalid};
use crate::records::{check_finite, check_scalars, check_width};
use crate::runtime::memory;
use crate::{Error, Result};

pub const NO_ROUTE: u32 = u32::MAX;

/// A row's small fields, together so that a shuffled batch pays one cache miss for them.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Scalars {
    pub quality: f32,
    /// NaN where the row has none.
    pub reward: f32,
    pub weight: f32,
    pub route: u32,
}

impl Scalars {
    pub fn own_reward(&self) -> Option<f32> {
        (!self.reward.is_nan()).then_some(self.reward)
    }

    /// The reward, or else the quality.
    pub fn get_reward(&self) -> f32 {
        self.own_reward().unwrap_or(self.quality)
    }
}

/// Every field but the vectors.
#[derive(Clone, Default)]
pub struct Annotations {
    pub scalars: Vec<Scalars>,
    pub routes: Names,
    pub context: Labels,
    pub tags: Labels,
}

impl Annotations {
    pub(super) fn append(&mut self, other: &Self) -> Result<()> {
        self.context.append(self.scalars.len(), &other.context);
        self.tags.append(self.scalars.len(), &other.tags);
        let ours = self.routes.intern_all(other.routes.iter());
        let recode = |row: &Scalars| Scalars {
            route: *ours.get(row.route as usize).unwrap_or(&NO_ROUTE),
            ..*row
        };
        memory::reserve(&mut self.scalars, other.scalars.len())?;
        self.scalars.extend(other.scalars.iter().map(recode));
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct Columns {
    pub embedding: Vectors,
    pub activations: Vectors,
    pub attention: Vectors,
    pub annotations: Annotations,
}

pub(super) fn check_same_width(width: usize, expected: usize) -> Result<()> {
    ensure!(width == expected, "embedding has {width} values, but earlier rows have {expected}");
    Ok(())
}

impl Columns {
    pub(super) fn rows(&self) -> usize {
        self.annotations.scalars.len()
    }

    pub(super) fn append(&mut self, other: &Self) -> Result<()> {
        self.embedding.append(&other.embedding);
        self.activations.append(&other.activations);
        self.attention.append(&other.attention);
        self.annotations.append(&other.annotations)
    }

    /// Checks one row, and returns its embedding's width.
    pub(super) fn check_row(&self, row: usize, expected_width: Option<usize>) -> Result<usize> {
        let width = self.embedding.get(row).ok_or_else(|| invalid!("embedding is null"))?.len();
        check_same_width(width, expected_width.unwrap_or(width))?;
        for (field, column) in [
            ("embedding", &self.embedding),
            ("activations", &self.activations),
            ("attention", &self.attention),
        ] {
            if let Some(vector) = column.get(row) {
                check_width(field, vector.len())?;
                check_finite(field, vector)?;
            }
        }
        let scalars = &self.annotations.scalars[row];
        check_scalars(scalars.quality, scalars.own_reward(), scalars.weight).map(|()| width)
    }
}

choice! {
    /// What to do about a bad example.
    OnError for "on_error" {
        Raise = "raise",
        Skip = "skip",
    }
}

/// The examples that were left out.
#[derive(Clone, Debug, Default)]
pub struct Skipped {
    pub count: usize,
    /// Where and why, for the first [`Skipped::MAX_REASONS`].
    pub reasons: Vec<String>,
}

impl Skipped {
    pub const MAX_REASONS: usize = 1000;

    /// Notes a bad example, or returns its error.
    pub(super) fn handle(&mut self, on_error: OnError, error: Error) -> Result<()> {
        if on_error == OnError::Raise {
            return Err(error);
        }
        self.count += 1;
        if self.reasons.len() < Self::MAX_REASONS {
            self.reasons.push(error.to_string());
        }
        Ok(())
    }
}
