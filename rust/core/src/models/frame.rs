//! Coordinates in which a linear layer is easy to fit: centred, and with the directions in which the
//! features vary most made shorter. The layer keeps its own coordinates, and only steps are converted.

use faer::Accum;

use super::{Layers, Moments};
use crate::data::ExampleSet;
use crate::data::random::{Purpose, Random};
use crate::error::invalid;
use crate::network::matrix::{self, multiply, view, view_mut};
use crate::network::one_row;
use crate::runtime::peers::{self, Peers};
use crate::runtime::{memory, simd};
use crate::{Poll, Result};

/// Rows from which the directions are estimated, and rounds of subspace iteration on them.
const SAMPLE: usize = 2048;
const ROUNDS: usize = 4;
/// A direction is shortened by its variance, relative to the last direction's, to this power. Full
/// whitening, 0.5, would forget that the main directions are the likeliest to matter.
const POWER: f32 = 0.3;
/// Beyond this ratio of variances, the last direction may be one in which the rows do not vary at all.
const LARGEST_RATIO: f32 = 1e4;

pub(crate) struct Frame {
    centre: Vec<f32>,
    /// Rows S such that I − SᵀS shortens the directions.
    shortening: Vec<f32>,
    /// The root of a row's mean squared length in these coordinates; 1 if the rows are all alike.
    pub spread: f64,
    scratch: Vec<f32>,
}

/// Makes the rows orthonormal, and returns the length that each had beyond those before it.
fn orthonormalize(rows: &mut [f32], width: usize) -> Vec<f32> {
    let (mut lengths, mut along) = (Vec::<f32>::new(), [0.0]);
    for start in (0..rows.len()).step_by(width) {
        let (earlier, row) = rows[..start + width].split_at_mut(start);
        for other in earlier.chunks_exact(width) {
            one_row::multiply(&mut along, row, other);
            row.iter_mut().zip(other).for_each(|(value, other)| *value -= along[0] * other);
        }
        let length = simd::sum_by(row, |x| x * x).sqrt();
        let is_real = length > lengths.first().map_or(0.0, |first| first / LARGEST_RATIO);
        row.iter_mut().for_each(|value| *value = if is_real { *value / length } else { 0.0 });
        lengths.push(length);
    }
    lengths
}

impl Frame {
    /// Shortens at most `rank` of the directions in which `set` varies. All `peers` get the same frame.
    pub fn new(
        layer: &Layers,
        set: &ExampleSet,
        rank: usize,
        peers: Option<&dyn Peers>,
        poll: Poll,
    ) -> Result<Self> {
        let ((width, outputs), field) = (layer.shape(), layer.features);
        let inputs = layer.inputs.as_deref().ok_or_else(|| invalid!("the model has no centre"))?;
        let Moments { mean: centre, spread } = inputs.clone();
        let scratch = peers::together(peers, memory::zeroed(rank.max(1) * outputs))?;
        if spread == 0.0 || rank < 2 {
            let spread = if spread > 0.0 { spread } else { 1.0 };
            return Ok(Self { centre, shortening: Vec::new(), spread, scratch });
        }
        let count = set.len().min(SAMPLE);
        let rows = Vec::from_iter((0..count).map(|at| at * set.len() / count));
        let mut sample = peers::together(peers, set.gather(field, &rows, width))?;
        for row in sample.chunks_exact_mut(width) {
            row.iter_mut().zip(&centre).for_each(|(x, mean)| *x = (*x - mean) / spread as f32);
        }
        let [energy] = peers::total(peers, Ok([simd::sum_by(&sample, |x| x * x).into()]))?;

        let mut random = Random::new(0, Purpose::Weights, 0);
        let mut directions = Vec::from_iter((0..rank * width).map(|_| random.normals()[0] as f32));
        let (mut turned, mut scores) = (directions.clone(), vec![0.0; count * rank]);
        let mut variances = Vec::new();
        for _ in 0..ROUNDS {
            matrix::copy(view_mut(&mut turned, rank), view(&directions, width).transpose());
            let sample = view(&sample, width);
            multiply(view_mut(&mut scores, rank), Accum::Replace, sample, view(&turned, rank), 1.0);
            let (scores, scale) =
                (view(&scores, rank).transpose(), 1.0 / f64::max(energy, 1e-30) as f32);
            multiply(view_mut(&mut directions, width), Accum::Replace, scores, sample, scale);
            let ours = poll().map(|()| Vec::from_iter(directions.iter().map(|&x| f64::from(x))));
            directions = peers::total(peers, ours)?.into_iter().map(|x| x as f32).collect();
            variances = orthonormalize(&mut directions, width);
        }
        let (least, mut left) = (variances[rank - 1].max(variances[0] / LARGEST_RATIO), 1.0);
        let mut kept = 0.0;
        for (direction, variance) in directions.chunks_exact_mut(width).zip(variances) {
            let factor = (least / variance).min(1.0).powf(POWER);
            direction.iter_mut().for_each(|value| *value *= (1.0 - factor).sqrt());
            (left, kept) = (left - variance, kept + variance * factor * factor);
        }
        let spread = spread * f64::from(kept + f32::max(left, 0.0)).sqrt();
        Ok(Self { centre, shortening: directions, spread, scratch })
    }

    fn shorten(&mut self, matrix: &mut [f32]) {
        if !self.shortening.is_empty() {
            let (rows, outputs) =
                (view(&self.shortening, self.centre.len()), matrix.len() / self.centre.len());
            multiply(
                view_mut(&mut self.scratch, outputs),
                Accum::Replace,
                rows,
                view(matrix, outputs),
                1.0,
            );
            multiply(
                view_mut(matrix, outputs),
                Accum::Add,
                rows.transpose(),
                view(&self.scratch, outputs),
                -1.0,
            );
        }
    }

    /// Converts a gradient, laid out like the layer's weights, to these coordinates.
    pub fn enter(&mut self, gradient: &mut [f32]) {
        let outputs = gradient.len() / (self.centre.len() + 1);
        let (slopes, biases) = gradient.split_at_mut(gradient.len() - outputs);
        multiply(
            view_mut(slopes, outputs),
            Accum::Add,
            view(&self.centre, 1),
            view(biases, outputs),
            -1.0,
        );
        self.shorten(slopes);
    }

    /// Converts a step in these coordinates to one of the layer's weights.
    pub fn leave(&mut self, step: &mut [f32]) {
        let outputs = step.len() / (self.centre.len() + 1);
        let (slopes, biases) = step.split_at_mut(step.len() - outputs);
        self.shorten(slopes);
        let at_centre = &mut self.scratch[..outputs];
        one_row::multiply(at_centre, &self.centre, slopes);
        biases.iter_mut().zip(at_centre).for_each(|(bias, shift)| *bias -= *shift);
    }
}
