//! A learning rate that suits a router or a scorer on any features.
//!
//! The rate is set by how far an epoch can move an output. That starts small and grows by a fixed
//! ratio, so the epochs pass through fits of every strength, from barely any to a sure one. Steps are
//! taken in a [`Frame`], so that neither an offset nor a few large directions slow them.

use super::Request;
use super::course::Course;
use crate::adamw::{AdamW, Options, Settings};
use crate::models::{Frame, Model};
use crate::network::Objective;
use crate::runtime::memory::Aligned;
use crate::runtime::peers;
use crate::runtime::simd;
use crate::{Poll, Result};

/// How far the first epoch can move a logit, and by what ratio that grows at first and later on.
const FIRST_REACH: f64 = 0.4;
const GROWTH: [f64; 2] = [1.4, 1.03];
/// The epoch, from 0, at which the growth slows: by then the steps' noise has begun to count.
const KNEE: f64 = 11.0;
/// A scorer's outputs vary by 0.1 to 1, where logits vary by tens.
const SCORER_REACH: f64 = 0.05;
/// An epoch of fewer steps than this moves less, and does not take huge ones.
const LEAST_STEPS: f64 = 4.0;
/// The share of the reach that the biases have.
const BIAS_REACH: f64 = 1.0 / 32.0;
/// The most directions that the frame shortens.
const LARGEST_RANK: usize = 48;

/// About 32 steps an epoch, in batches that are neither wasteful nor too large for the cache.
pub(super) fn batch_size(rows: usize) -> usize {
    1 << (rows / 32).clamp(32, 1024).ilog2()
}

pub(super) struct Pace {
    frame: Frame,
    shape: (usize, usize),
    reach: f64,
    /// The optimizer's step, which it takes from zero.
    step: Aligned<f32>,
}

impl Pace {
    /// None unless the model is linear.
    pub fn new(
        model: &Model,
        request: &Request,
        course: &Course,
        poll: Poll,
    ) -> Result<Option<Self>> {
        let (Some(layer), sampler) = (model.linear(), &course.sampler) else { return Ok(None) };
        let gives_logits = model.network().objective == Objective::Softmax;
        let (shape, rows) = (model.shape(), sampler.rows_before(usize::MAX));
        // A direction costs a step as much as two rows of its batch do.
        let rank = LARGEST_RANK.min(sampler.rows_before(1) / 4).min(shape.0 / 4).min(rows / 16);
        Ok(Some(Self {
            frame: Frame::new(layer, &course.training.set, rank, request.peers, poll)?,
            shape,
            reach: FIRST_REACH * if gives_logits { 1.0 } else { SCORER_REACH },
            step: peers::together(request.peers, Aligned::zeroed(model.weights().len()))?,
        }))
    }

    /// How far an output moves if every weight moves by 1, in the direction that helps a row.
    fn leverage(&self) -> f64 {
        self.frame.spread * (self.shape.0 as f64).sqrt()
    }

    /// Changes `settings` into those for this epoch, counted from 0, of so many steps.
    pub fn apply(&self, settings: &mut Settings, epoch: f64, steps: f64) {
        let growth = GROWTH[0].powf(epoch.min(KNEE)) * GROWTH[1].powf((epoch - KNEE).max(0.0));
        settings.learning_rate = self.reach * growth / (steps.max(LEAST_STEPS) * self.leverage());
        settings.eps *= self.frame.spread;
        settings.weight_decay *= self.frame.spread;
    }

    /// One step of `optimizer` in the frame.
    pub fn step(
        &mut self,
        optimizer: &mut AdamW,
        weights: &mut [f32],
        gradient: &mut [f32],
    ) -> Result<()> {
        let (biases, bias_step) =
            (self.shape.0 * self.shape.1, (BIAS_REACH * self.leverage()) as f32);
        let Options { settings, schedule, .. } = optimizer.options();
        let decay =
            settings.learning_rate * schedule.factor(optimizer.steps())? * settings.weight_decay;
        self.frame.enter(gradient);
        // So that one eps suits both.
        gradient[biases..].iter_mut().for_each(|slope| *slope *= self.frame.spread as f32);
        self.step.fill(0.0);
        optimizer.step_slices(&mut [&mut self.step], &[gradient])?;
        self.step[biases..].iter_mut().for_each(|step| *step *= bias_step);
        self.frame.leave(&mut self.step);
        let (kept, steps) = ((1.0 - decay) as f32, &*self.step);
        simd::dispatch(
            #[inline(always)]
            || {
                weights
                    .iter_mut()
                    .zip(steps)
                    .for_each(|(weight, step)| *weight = kept * *weight + step)
            },
        );
        Ok(())
    }
}
