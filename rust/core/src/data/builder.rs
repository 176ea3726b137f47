//! Copies examples into storage of a set's own.

use std::ops::Range;
use std::sync::Arc;

use super::buffer::{Buffer, Space, Storage};
use super::column::ColumnBuilder;
use super::columns::{Annotations, Columns, NO_ROUTE, Recoder, Scalars, check_same_width};
use super::extras::{Arrivals, Kind};
use super::labels::{self, Names};
use super::set::ExampleSet;
use crate::Result;
use crate::error::invalid;
use crate::records::{Record, TrainingExample};

/// An extra's value on one row.
#[derive(Default)]
pub(super) struct Cell {
    pub kind: Kind,
    pub bytes: Vec<u8>,
}

struct ExtraBuilder {
    name: String,
    arrivals: Arrivals,
    values: ColumnBuilder<u8>,
}

/// Builds an [`ExampleSet`] from examples or other sets.
pub struct Builder {
    space: Arc<Space>,
    vectors: [ColumnBuilder<f32>; 3],
    lists: [ColumnBuilder<u8>; 2],
    scalars: Buffer<Scalars>,
    routes: Names,
    extras: Vec<ExtraBuilder>,
    /// The embedding width that every row must have, once known.
    pub(super) width: Option<usize>,
    list: Vec<u8>,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new(&Space::new(Storage::Auto), &[])
    }
}

impl Builder {
    /// `extras` gives the name of each, and the kind that its rows must go with.
    pub(super) fn new(space: &Arc<Space>, extras: &[(String, Kind)]) -> Self {
        let extra = |(name, kind): &(String, Kind)| ExtraBuilder {
            name: name.clone(),
            arrivals: Arrivals::after(kind.clone()),
            values: ColumnBuilder::new(space),
        };
        Self {
            space: Arc::clone(space),
            vectors: std::array::from_fn(|_| ColumnBuilder::new(space)),
            lists: std::array::from_fn(|_| ColumnBuilder::new(space)),
            scalars: Buffer::new(space),
            routes: Names::default(),
            extras: extras.iter().map(extra).collect(),
            width: None,
            list: Vec::new(),
        }
    }

    /// How many rows have been added.
    pub fn rows(&self) -> usize {
        self.scalars.len()
    }

    /// Adds the example if it is valid and as wide as the others.
    pub fn push(&mut self, example: &TrainingExample) -> Result<()> {
        self.push_with(example, &[])
    }

    /// Adds the example and its extras, unless a bad value is found.
    pub(super) fn push_with(&mut self, example: &TrainingExample, cells: &[Cell]) -> Result<()> {
        example.validate()?;
        let (row, width) = (self.rows(), example.embedding.len());
        check_same_width(width, self.width.unwrap_or(width))?;
        for (extra, cell) in self.extras.iter().zip(cells) {
            extra.arrivals.first.check_joins(&extra.name, &cell.kind)?;
        }
        self.width = Some(width);
        for (extra, cell) in self.extras.iter_mut().zip(cells) {
            extra.arrivals.note(row, &cell.kind);
            extra.values.push((cell.kind != Kind::Null).then_some(&cell.bytes))?;
        }
        let vectors =
            [Some(&example.embedding), example.activations.as_ref(), example.attention.as_ref()];
        for (column, vector) in self.vectors.iter_mut().zip(vectors) {
            column.push(vector.map(Vec::as_slice))?;
        }
        for (column, list) in self.lists.iter_mut().zip([&example.context, &example.tags]) {
            self.list.clear();
            list.iter().for_each(|label| labels::pack(label, &mut self.list));
            column.push((!list.is_empty()).then_some(&self.list))?;
        }
        self.scalars.extend(&[Scalars {
            quality: example.quality,
            reward: example.reward.unwrap_or(f32::NAN),
            weight: example.weight,
            route: example.route.as_ref().map_or(NO_ROUTE, |route| self.routes.intern(route)),
        }])
    }

    /// Adds copies of these rows, which are valid and go with the earlier ones.
    pub(super) fn copy(&mut self, columns: &Columns, rows: Range<usize>) -> Result<()> {
        for (ours, theirs) in self.extras.iter_mut().zip(&columns.extras) {
            ours.arrivals.note(self.scalars.len(), &theirs.kind);
            ours.values.copy(&theirs.values, rows.clone())?;
        }
        for (ours, theirs) in self.vectors.iter_mut().zip(&columns.vectors) {
            ours.copy(theirs, rows.clone())?;
        }
        for (ours, theirs) in self.lists.iter_mut().zip(&columns.lists) {
            ours.copy(theirs, rows.clone())?;
        }
        let mut recoder = Recoder::new(&columns.annotations.routes, rows.len());
        columns.annotations.scalars[rows].iter().try_for_each(|row| {
            let route = recoder.recode(row.route, &mut self.routes);
            self.scalars.extend(&[Scalars { route, ..*row }])
        })
    }

    /// A hint that the set will grow to this many times its size.
    pub fn expect_growth(&mut self, factor: f64) {
        // The smallest first: memory serves them better than the vectors, if it cannot serve all.
        self.scalars.expect_growth(factor);
        self.vectors.iter_mut().for_each(|column| column.expect_growth(factor));
    }

    pub(super) fn into_columns(self) -> Result<Columns> {
        let [embedding, activations, attention] = self.vectors.map(ColumnBuilder::finish);
        let [context, tags] = self.lists.map(ColumnBuilder::finish);
        let extra = |ExtraBuilder { name, arrivals, values }| {
            arrivals.unify(name, values.finish()?, &self.space)
        };
        Ok(Columns {
            vectors: [embedding?, activations?, attention?],
            lists: [context?, tags?],
            annotations: Annotations { scalars: self.scalars.finish()?, routes: self.routes },
            extras: self.extras.into_iter().map(extra).collect::<Result<_>>()?,
        })
    }

    /// The set, if it has a row.
    pub fn finish(self) -> Result<ExampleSet> {
        let width = self.width.ok_or_else(|| invalid!("there are no examples"))?;
        Ok(ExampleSet::whole(self.into_columns()?, width))
    }
}
