//! The rows that a stretch of training runs over: all of them, or a fold's.

use super::Request;
use crate::Result;
use crate::data::random::{Purpose, Random};
use crate::data::{Batching, Sampler, Share, VectorField};
use crate::models::{Routes, Task};
use crate::runtime::peers;

/// A fold holds out at most this many rows, and folds are run until this many have been.
const ENOUGH_ROWS: usize = 2000;
const FOLDS: usize = 5;
/// With fewer rows than this to hold out, their loss says nothing.
const LEAST_ROWS: usize = 4;

pub(super) struct Course {
    pub training: Task,
    pub validation: Option<Task>,
    pub sampler: Sampler,
}

impl Course {
    pub fn new(
        request: &Request,
        (training, validation): (Task, Option<Task>),
        batching: Batching,
    ) -> Result<Self> {
        let share = match request.shards() {
            Some(shards) => {
                let rows = peers::exchange(Some(shards), training.set.len())?;
                Share::Shard { total_rows: rows.iter().sum() }
            }
            None => {
                let (rank, world_size) = request.place();
                Share::Dealt { rank, world_size }
            }
        };
        Ok(Self { sampler: Sampler::new(&training.set, batching, share)?, training, validation })
    }

    /// Points the rows at a model whose routes are in another order.
    pub fn reorder(&mut self, routes: &Routes) {
        for task in [&mut self.training].into_iter().chain(&mut self.validation) {
            task.outputs = routes.outputs_for(&task.set);
        }
    }
}

/// A division of the training rows into parts, each of which can be held out.
pub(super) struct Folds {
    /// Each row's part, unless it must always be trained on.
    parts: Vec<Option<usize>>,
    /// How many parts are to be held out in turn; 0 if the rows are too few.
    pub count: usize,
}

impl Folds {
    /// Each route's rows are dealt evenly, so none is missing from a fold's training. An input that
    /// was tried on several routes, in adjacent rows, stays in one part.
    pub fn new(request: &Request, whole: &Course, features: VectorField) -> Result<Self> {
        let (set, total_rows) = (&whole.training.set, whole.sampler.rows_before(usize::MAX));
        let (route, vector) = (|row| set.scalars(row).route, |row| set.vector(features, row));
        let mut firsts: Vec<usize> = Vec::new();
        let owners = Vec::from_iter((0..set.len()).map(|row| {
            let joins = |&first: &usize| route(first) != route(row) && vector(first) == vector(row);
            if !firsts.last().is_some_and(joins) {
                firsts.push(row);
            }
            firsts[firsts.len() - 1]
        }));
        let (count, parts_count) = (firsts.len(), FOLDS.max(total_rows / ENOUGH_ROWS));
        Random::new(whole.sampler.batching.seed, Purpose::Split, 1).choose(&mut firsts, count);
        firsts.sort_by_key(|&row| set.route(row));
        let mut parts = vec![None; set.len()];
        let by_route = firsts.chunk_by(|&a, &b| route(a) == route(b));
        for (turn, &row) in by_route.filter(|rows| rows.len() > 1).flatten().enumerate() {
            parts[row] = Some(turn % parts_count);
        }
        let parts = Vec::from_iter(owners.into_iter().map(|first| parts[first]));
        let ours = parts.iter().flatten().count();
        let dealt: usize = peers::exchange(request.shards(), ours)?.iter().sum();
        let count = match dealt >= LEAST_ROWS.max(total_rows / 2) {
            true => (ENOUGH_ROWS * parts_count).div_ceil(dealt).min(FOLDS),
            false => 0,
        };
        Ok(Self { parts, count })
    }

    /// The course that validates on part `fold`.
    pub fn course(
        &self,
        request: &Request,
        (whole, measured): (&Course, &Task),
        fold: usize,
    ) -> Result<Course> {
        let (held, kept) = (0..self.parts.len()).partition(|&row| self.parts[row] == Some(fold));
        let batching = Batching { drop_last: false, ..whole.sampler.batching };
        let tasks = (whole.training.part(kept), Some(measured.part(held)));
        Course::new(request, tasks, batching)
    }
}
