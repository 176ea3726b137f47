//! A set of examples: some rows of shared columns.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::columns::{Annotations, Columns, ListField, Scalars, VectorField};
use super::extras::Extra;
use super::labels;
use crate::error::invalid;
use crate::records::{DEFAULT_ATTENTION, TrainingExample};
use crate::runtime::parallel;
use crate::{Poll, Result};

/// About how many values one task of a scan or a copy takes.
const TASK_VALUES: usize = 8192;
/// A scan polls after each round of tasks. Rounds grow while they take less than `SHORT_ROUND`.
const ROUND_TASKS: RangeInclusive<usize> = 32..=512;
const SHORT_ROUND: Duration = Duration::from_millis(10);

/// Valid examples with embeddings of one width. Clones and selections share their storage.
#[derive(Clone)]
pub struct ExampleSet {
    columns: Arc<Columns>,
    /// Stored rows in some order, if not in their own.
    selection: Option<Arc<Vec<usize>>>,
    /// The part of that order that the set holds.
    range: Range<usize>,
    width: usize,
}

impl ExampleSet {
    pub(super) fn whole(columns: Columns, width: usize) -> Self {
        Self { range: 0..columns.rows(), columns: Arc::new(columns), selection: None, width }
    }

    /// A set with no rows and no extras.
    pub fn empty(width: usize) -> Self {
        Self::whole(Columns::default(), width)
    }

    /// A set with no rows, and extras of these names and kinds.
    pub fn empty_with(width: usize, extras: Vec<Extra>) -> Self {
        Self::whole(Columns { extras, ..Columns::default() }, width)
    }

    pub(super) fn columns(&self) -> &Columns {
        &self.columns
    }

    pub(super) fn into_columns(self) -> Columns {
        Arc::unwrap_or_clone(self.columns)
    }

    /// Whether the set holds every stored row, in order.
    pub(super) fn is_whole(&self) -> bool {
        self.selection.is_none() && self.len() == self.columns.rows()
    }

    /// These rows, which must exist, in this order.
    pub fn view(&self, mut rows: Vec<usize>) -> Self {
        rows.iter_mut().for_each(|row| *row = self.stored(*row));
        self.selecting(rows)
    }

    pub(super) fn selecting(&self, stored: Vec<usize>) -> Self {
        Self { range: 0..stored.len(), selection: Some(Arc::new(stored)), ..self.clone() }
    }

    /// Those of these consecutive rows that exist.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        let end = rows.end.min(self.len());
        let range = self.range.start + rows.start.min(end)..self.range.start + end;
        Self { range, ..self.clone() }
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of values in each embedding.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Where `row` lies in the columns.
    #[inline]
    pub(super) fn stored(&self, row: usize) -> usize {
        let at = self.range.start + row;
        self.selection.as_ref().map_or(at, |rows| rows[at])
    }

    /// What the rows' route codes refer to.
    pub fn annotations(&self) -> &Annotations {
        &self.columns.annotations
    }

    /// The row's numbers and route code.
    #[inline]
    pub fn scalars(&self, row: usize) -> &Scalars {
        &self.annotations().scalars[self.stored(row)]
    }

    /// The row's route.
    pub fn route(&self, row: usize) -> Option<&str> {
        self.annotations().routes.get(self.scalars(row).route)
    }

    /// The row's tags or context.
    pub fn list(&self, field: ListField, row: usize) -> impl Iterator<Item = &str> {
        labels::unpack(self.columns.lists[field as usize].get(self.stored(row)))
    }

    /// Whether rows of the set, or of one that it is a view of, have vectors of their own here.
    pub fn stores(&self, field: VectorField) -> bool {
        !self.columns.vectors[field as usize].is_absent()
    }

    /// The row's own vector, if it has one.
    #[inline]
    pub fn own_vector(&self, field: VectorField, row: usize) -> Option<&[f32]> {
        self.columns.vectors[field as usize].get(self.stored(row))
    }

    /// The row's vector, with the original's fallbacks.
    #[inline]
    pub fn vector(&self, field: VectorField, row: usize) -> &[f32] {
        self.own_vector(field, row).unwrap_or_else(|| match field {
            VectorField::Attention => &DEFAULT_ATTENTION,
            _ => self.own_vector(VectorField::Embedding, row).expect("every row has an embedding"),
        })
    }

    /// The rows' own vectors, their width and the stride between them, if they lie as one matrix.
    #[inline]
    pub fn matrix(&self, field: VectorField) -> Option<(&[f32], usize, usize)> {
        self.columns.vectors[field as usize].matrix(self.consecutive()?)
    }

    /// The embeddings and the stride between them, if they lie in memory as one matrix.
    pub fn embedding_matrix(&self) -> Option<(&[f32], usize)> {
        self.matrix(VectorField::Embedding).map(|(values, _, stride)| (values, stride))
    }

    fn consecutive(&self) -> Option<Range<usize>> {
        self.selection.is_none().then(|| self.range.clone())
    }

    /// The user's own columns.
    pub fn extras(&self) -> &[Extra] {
        &self.columns.extras
    }

    /// The extra of this name.
    pub fn extra(&self, name: &str) -> Option<&Extra> {
        self.extras().iter().find(|extra| extra.name == name)
    }

    /// The row's value of one of the set's [`extras`](Self::extras). Only text can be null.
    #[inline]
    pub fn extra_bytes<'a>(&self, extra: &'a Extra, row: usize) -> Option<&'a [u8]> {
        extra.values.get(self.stored(row))
    }

    /// All the rows' values of an extra, if they lie in memory end to end.
    pub fn extra_block<'a>(&self, extra: &'a Extra) -> Option<&'a [u8]> {
        let (bytes, width, stride) = extra.values.matrix(self.consecutive()?)?;
        (width == stride).then_some(bytes)
    }

    /// About how many bytes the vectors, lists and extras of a row take, going by a few rows.
    pub fn row_bytes(&self) -> usize {
        let columns = self.columns();
        let bytes = |row| {
            let texts =
                columns.lists.iter().chain(columns.extras.iter().map(|extra| &extra.values));
            let vectors = columns.vectors.iter().filter_map(|column| column.get(row));
            texts.filter_map(|column| column.get(row)).map(size_of_val).sum::<usize>()
                + vectors.map(size_of_val).sum::<usize>()
        };
        let sample = (0..self.len()).step_by(self.len() / 64 + 1);
        let count = sample.len().max(1);
        sample.map(|row| bytes(self.stored(row))).sum::<usize>() / count
    }

    /// Checks these rows again, since a host may have changed the values that it lent.
    pub fn check(&self, mut rows: Range<usize>) -> Result<()> {
        rows.try_for_each(|row| {
            let checked = self.columns.check_row(self.stored(row), Some(self.width));
            checked.map(drop).map_err(|error| error.within(format!("row {row}")))
        })
    }

    /// The row's nine fields.
    pub fn get(&self, row: usize) -> TrainingExample {
        let scalars = self.scalars(row);
        TrainingExample {
            embedding: self.vector(VectorField::Embedding, row).into(),
            activations: self.own_vector(VectorField::Activations, row).map(Vec::from),
            attention: self.own_vector(VectorField::Attention, row).map(Vec::from),
            quality: scalars.quality,
            reward: scalars.own_reward(),
            route: self.route(row).map(String::from),
            context: self.list(ListField::Context, row).map(String::from).collect(),
            weight: scalars.weight,
            tags: self.list(ListField::Tags, row).map(String::from).collect(),
        }
    }

    /// The one length of `field` on these rows, or an error if they differ.
    pub fn common_width(
        &self,
        field: VectorField,
        mut rows: impl Iterator<Item = usize>,
    ) -> Result<usize> {
        if field == VectorField::Embedding {
            return Ok(self.width);
        }
        let Some(first) = rows.next() else {
            return Ok(if self.is_empty() { 0 } else { self.vector(field, 0).len() });
        };
        let len = |row| self.vector(field, row).len();
        match rows.find(|&row| len(row) != len(first)) {
            Some(row) => Err(invalid!(
                "{} differs in length: row {first} has {} values and row {row} has {}",
                field.name(),
                len(first),
                len(row)
            )),
            None => Ok(len(first)),
        }
    }

    /// How many rows of this width make one task.
    pub(super) fn rows_per_task(width: usize) -> usize {
        (TASK_VALUES / (width + 8)).max(1)
    }

    /// Runs `work` on fixed runs of rows in parallel, and hands its results to `collect` in order.
    pub(crate) fn scan<T: Send>(
        &self,
        poll: Poll,
        work: impl Fn(Range<usize>) -> T + Sync,
        mut collect: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let task = Self::rows_per_task(self.width).max(64);
        let (mut first, mut round) = (0, *ROUND_TASKS.start());
        while first < self.len() {
            poll()?;
            let (tasks, started) = ((self.len() - first).div_ceil(task).min(round), Instant::now());
            let mut results: Vec<_> = (0..tasks).map(|_| None).collect();
            parallel::for_each_mut(&mut results, |index, result| {
                let start = first + index * task;
                *result = Some(work(start..self.len().min(start + task)));
            });
            results.into_iter().flatten().try_for_each(&mut collect)?;
            first += tasks * task;
            if started.elapsed() < SHORT_ROUND {
                round = (4 * round).min(*ROUND_TASKS.end());
            }
        }
        Ok(())
    }
}
