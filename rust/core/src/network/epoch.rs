//! An epoch over arrays, with the steps that scikit-learn's MLP takes.

use smallvec::SmallVec;

use super::activation::mix;
use super::{Batch, Label, Workspace};
use crate::adamw::{FusedRule, Rule, Settings, Trained};
use crate::{Poll, Result};

/// What to do in an epoch.
pub struct Epoch<'a> {
    /// All the rows, in their order. Its labels give no weights.
    pub all: Batch<'a>,
    /// Each row's weight, by its number. A batch's loss is the weighted mean of its rows'.
    pub row_weights: Option<&'a [f64]>,
    /// The rows in a step.
    pub batch_size: usize,
    /// The optimizer's. Neither the decay nor the penalty touches the biases.
    pub settings: Settings,
    /// Times half the squared weights, this is added to a batch's summed loss.
    pub penalty: f64,
}

/// What an epoch reports.
#[derive(Default)]
pub struct EpochLoss {
    /// The mean of the batches' losses, where each counts as many times as it has rows.
    pub loss: f64,
    /// The same for the penalty.
    pub penalty: f64,
    /// The first batch's mean loss, which is from before any of the steps.
    pub first: Option<f64>,
}

impl Epoch<'_> {
    /// Takes the steps, and counts each in `steps`. An error leaves the arrays at a whole step, and
    /// a loss that is not finite ends the epoch.
    pub fn run(
        &self,
        work: &mut Workspace,
        arrays: &mut [Trained],
        steps: &mut u64,
        poll: Poll,
    ) -> Result<EpochLoss> {
        let mut total = EpochLoss::default();
        let weight = |row: usize| self.row_weights.map_or(1.0, |weights| weights[row]);
        for rows in self.all.rows.chunks(self.batch_size) {
            poll()?;
            let mass = match self.row_weights {
                Some(weights) => rows.iter().map(|&row| weights[row]).sum(),
                None => rows.len() as f64,
            };
            if mass == 0.0 {
                continue;
            }
            let share = 1.0 / mass;
            let labels = &|rows: &[usize], labels: &mut [Label]| {
                (self.all.labels)(rows, labels);
                for (label, &row) in labels.iter_mut().zip(rows) {
                    label.weight = (weight(row) * share) as f32;
                }
            };
            let seed = self.all.seed.map(|seed| mix(seed, *steps as usize));
            let weights: SmallVec<[&[f32]; 16]> = arrays.iter().map(|it| &*it.values).collect();
            let loss = work.backward(&weights, &Batch { rows, labels, seed, ..self.all }, poll)?;
            drop(weights);
            total.first.get_or_insert(loss.sum);
            let part = rows.len() as f64 / self.all.rows.len() as f64;
            total.loss += loss.sum * part;
            if !total.loss.is_finite() {
                break;
            }
            *steps += 1;
            let rule = |settings| FusedRule::new(settings, Rule::SparseAdam, *steps);
            let rules = [
                rule(&self.settings).with_penalty(self.penalty * share),
                rule(&Settings { weight_decay: 0.0, ..self.settings }),
            ];
            let squares = work.update(arrays, &rules);
            total.penalty += 0.5 * self.penalty * squares * share * part;
        }
        Ok(total)
    }
}
