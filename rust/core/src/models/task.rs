//! Rows of a set, as a model's network sees them.

use super::{Model, Trainable};
use crate::Result;
use crate::data::{ExampleSet, Scalars, VectorField};
use crate::network::{Batch, Dense, Inputs, Loss, Vectors};

/// Rows to learn from or validate on, with what the loss needs to know about them.
#[derive(Clone)]
pub struct Task {
    /// The rows.
    pub set: ExampleSet,
    /// The model's output for each of the set's route codes.
    pub outputs: Vec<Option<usize>>,
    /// False when sampling has already applied the rows' weights.
    pub uses_weights: bool,
    /// Brings the mean of the rows' weights in the loss to 1.
    pub weight_scale: f64,
    /// A further factor for each of the set's route codes, if not empty.
    pub route_scales: Vec<f64>,
}

impl Task {
    /// The rows of `set` that `model` can use, whose mean weight in the loss is `mean_weight`.
    pub fn new(model: &Model, set: &ExampleSet, uses_weights: bool, mean_weight: f64) -> Self {
        let is_usable = |&row: &usize| model.routes().is_empty() || set.route(row).is_some();
        let set = if (0..set.len()).all(|row| is_usable(&row)) {
            set.clone()
        } else {
            set.view((0..set.len()).filter(is_usable).collect())
        };
        Self {
            outputs: model.routes().outputs_for(&set),
            set,
            uses_weights,
            weight_scale: 1.0 / mean_weight,
            route_scales: Vec::new(),
        }
    }

    /// The same task on these of its rows.
    pub fn part(&self, rows: Vec<usize>) -> Self {
        Self { set: self.set.view(rows), ..self.clone() }
    }

    #[inline]
    pub(super) fn weight(&self, scalars: &Scalars) -> f64 {
        let own = if self.uses_weights { scalars.weight.into() } else { 1.0 };
        own * self.weight_scale * self.route_scales.get(scalars.route as usize).unwrap_or(&1.0)
    }

    /// The number of its rows, and the sums of their weights in the loss and of their squares.
    pub(crate) fn weight_sums(&self, model: &Model) -> [f64; 3] {
        (0..self.set.len()).map(|row| self.set.scalars(row)).fold([0.0; 3], |sums, scalars| {
            let weight = self.weight(scalars) * model.own_weight(scalars);
            [sums[0] + 1.0, sums[1] + weight, sums[2] + weight * weight]
        })
    }

    /// Has `pass` take these rows through the model's weights, and returns the model's own loss.
    /// A gradient is that of the summed loss over `divisor`.
    pub(crate) fn pass(
        &self,
        model: &dyn Trainable,
        (rows, divisor): (&[usize], usize),
        pass: impl FnOnce(&[&[f32]], &Batch) -> Result<Loss>,
    ) -> Result<Loss> {
        let (features, [minimized, reported]) = (model.features(), model.loss_factors());
        let vectors = (&self.set, features);
        let inputs = match self.set.matrix(features) {
            Some((values, _, stride)) => Dense::rows(values, stride),
            None => Dense::Vectors(&vectors),
        };
        let batch = Batch {
            targets: model.targets(),
            labels: &|rows, labels| {
                labels
                    .iter_mut()
                    .zip(rows)
                    .for_each(|(label, &row)| *label = model.label(self, row))
            },
            scale: (minimized / divisor as f64) as f32,
            ..Batch::new(rows, Inputs::Dense(inputs))
        };
        let loss = pass(&[model.weights()], &batch)?;
        Ok(Loss { sum: loss.sum * reported, ..loss })
    }
}

impl Vectors for (&ExampleSet, VectorField) {
    fn get(&self, row: usize) -> &[f32] {
        self.0.vector(self.1, row)
    }
}
