use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::columns::check_same_width;
use super::{Annotations, Columns, OnError, Scalars, Skipped, Vectors};
use crate::error::{choice, ensure, invalid};
use crate::records::{DEFAULT_ATTENTION, TrainingExample};
use crate::runtime::parallel;
use crate::{Poll, Result};

/// About how many values one task of a scan or a copy takes.
const TASK_VALUES: usize = 8192;
/// A scan polls after each round of tasks. Rounds grow while they take less than `SHORT_ROUND`.
const ROUND_TASKS: RangeInclusive<usize> = 32..=512;
const SHORT_ROUND: Duration = Duration::from_millis(10);

choice! {
    /// One of an example's three vectors.
    VectorField for "the vector field" {
        Embedding = "embedding",
        Activations = "activations",
        Attention = "attention",
    }
}

/// Valid examples with embeddings of one width. Clones and selections share their storage.
#[derive(Clone)]
pub struct ExampleSet {
    columns: Arc<Columns>,
    /// Which stored rows the set holds, if not all in order.
    selection: Option<Arc<Vec<usize>>>,
    width: usize,
}

impl ExampleSet {
    pub(super) fn whole(columns: Columns, width: usize) -> Self {
        Self { columns: Arc::new(columns), selection: None, width }
    }

    /// A set with no rows.
    pub fn empty(width: usize) -> Self {
        Self::whole(Columns::default(), width)
    }

    /// Checks every row of `columns`, without copying any. Messages count rows from 0.
    pub fn from_columns(
        columns: Columns,
        on_error: OnError,
        poll: Poll,
    ) -> Result<(Self, Skipped)> {
        let rows = columns.rows();
        let vectors = [&columns.embedding, &columns.activations, &columns.attention];
        ensure!(vectors.iter().all(|column| column.rows() == rows), "the columns differ in length");
        ensure!(rows > 0, "there are no examples");
        let width = (0..rows).find_map(|row| columns.check_row(row, None).ok());
        let set = Self::whole(columns, width.unwrap_or(1));
        let check = |row| {
            set.columns.check_row(row, width).map_err(|error| error.within(format!("row {row}")))
        };
        let (mut skipped, mut bad) = (Skipped::default(), Vec::new());
        let find_bad = |rows: std::ops::Range<usize>| {
            rows.filter(|&row| check(row).is_err()).collect::<Vec<_>>()
        };
        set.scan(poll, find_bad, |found| {
            let mut errors = found.iter().filter_map(|&row| check(row).err());
            errors.try_for_each(|error| skipped.handle(on_error, error))?;
            bad.extend(found);
            Ok(())
        })?;
        ensure!(bad.len() < rows, "no example is valid; {}", skipped.reasons[0]);
        let kept = || set.view((0..rows).filter(|row| bad.binary_search(row).is_err()).collect());
        Ok((if bad.is_empty() { set } else { kept() }, skipped))
    }

    /// The sets one after another, with no vector copied.
    pub fn concat(sets: &[Self]) -> Result<Self> {
        let first = sets.first().ok_or_else(|| invalid!("there are no examples"))?;
        if sets.len() == 1 {
            return Ok(first.clone());
        }
        let mut columns = Columns::default();
        let mut selection = sets.iter().any(|set| set.selection.is_some()).then(Vec::new);
        // Many views of one set need its storage only once.
        let mut starts = HashMap::new();
        for set in sets {
            check_same_width(set.width, first.width)?;
            let mut start = columns.rows();
            if let Some(selection) = &mut selection {
                start = *starts.entry(Arc::as_ptr(&set.columns)).or_insert(start);
                selection.extend((0..set.len()).map(|row| start + set.stored(row)));
            }
            if start == columns.rows() {
                columns.append(&set.columns)?;
            }
        }
        Ok(Self { selection: selection.map(Arc::new), ..Self::whole(columns, first.width) })
    }

    /// These rows, which must exist, in this order.
    pub fn view(&self, mut rows: Vec<usize>) -> Self {
        rows.iter_mut().for_each(|row| *row = self.stored(*row));
        Self { selection: Some(Arc::new(rows)), ..self.clone() }
    }

    pub fn len(&self) -> usize {
        self.selection.as_ref().map_or(self.columns.rows(), |rows| rows.len())
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of values in each embedding.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Where `row` lies in the [`annotations`](Self::annotations).
    #[inline]
    pub fn stored(&self, row: usize) -> usize {
        self.selection.as_ref().map_or(row, |rows| rows[row])
    }

    pub fn annotations(&self) -> &Annotations {
        &self.columns.annotations
    }

    #[inline]
    pub fn scalars(&self, row: usize) -> &Scalars {
        &self.annotations().scalars[self.stored(row)]
    }

    pub fn route(&self, row: usize) -> Option<&str> {
        self.annotations().routes.get(self.scalars(row).route)
    }

    #[inline]
    pub(super) fn column(&self, field: VectorField) -> &Vectors {
        match field {
            VectorField::Embedding => &self.columns.embedding,
            VectorField::Activations => &self.columns.activations,
            VectorField::Attention => &self.columns.attention,
        }
    }

    /// The row's own vector, if it has one.
    #[inline]
    pub fn own_vector(&self, field: VectorField, row: usize) -> Option<&[f32]> {
        self.column(field).get(self.stored(row))
    }

    /// The row's vector, with the original's fallbacks.
    #[inline]
    pub fn vector(&self, field: VectorField, row: usize) -> &[f32] {
        self.own_vector(field, row).unwrap_or_else(|| match field {
            VectorField::Attention => &DEFAULT_ATTENTION,
            _ => self.own_vector(VectorField::Embedding, row).expect("every row has an embedding"),
        })
    }

    /// The embeddings and the stride between them, if they lie in memory as one matrix.
    pub fn embedding_matrix(&self) -> Option<(&[f32], usize)> {
        self.columns.embedding.as_matrix().filter(|_| self.selection.is_none())
    }

    pub fn get(&self, row: usize) -> TrainingExample {
        let (scalars, annotations) = (self.scalars(row), self.annotations());
        TrainingExample {
            embedding: self.vector(VectorField::Embedding, row).into(),
            activations: self.own_vector(VectorField::Activations, row).map(Vec::from),
            attention: self.own_vector(VectorField::Attention, row).map(Vec::from),
            quality: scalars.quality,
            reward: scalars.own_reward(),
            route: self.route(row).map(String::from),
            context: annotations.context.get(self.stored(row)).map(String::from).collect(),
            weight: scalars.weight,
            tags: annotations.tags.get(self.stored(row)).map(String::from).collect(),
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
        work: impl Fn(std::ops::Range<usize>) -> T + Sync,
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
