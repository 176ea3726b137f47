//! A model's training step, for runs and for updates.

use super::meeting::TRAILER;
use super::pace::Pace;
use crate::adamw::AdamW;
use crate::models::{Model, Task};
use crate::network::{Loss, Network, Workspace};
use crate::runtime::memory::Aligned;
use crate::{Poll, Result};

pub(super) struct Stepper {
    work: Workspace,
    /// Kept if peers, a guard or a frame must see all of it before the update.
    gradient: Option<Aligned<f32>>,
}

impl Stepper {
    /// If it `is_fused`, the rule is applied to each part of the gradient as that is made.
    pub fn new(network: &Network, batch_size: usize, is_fused: bool) -> Result<Self> {
        let gradient = (!is_fused).then(|| Aligned::zeroed(network.array_len(0) + TRAILER));
        let work = Workspace::new(network.clone(), batch_size, false)?;
        Ok(Self { work, gradient: gradient.transpose()? })
    }

    pub fn network(&self) -> &Network {
        self.work.network()
    }

    /// The first half, which changes nothing: the loss on these rows, and its gradient over the divisor.
    pub fn backward(
        &mut self,
        model: &Model,
        task: &Task,
        rows: (&[usize], usize),
        poll: Poll,
    ) -> Result<Loss> {
        task.pass(&**model, rows, |weights, batch| match &mut self.gradient {
            Some(gradient) => {
                self.work.gradient(weights, batch, &mut [Some((gradient, false))], None, poll)
            }
            None => self.work.backward(weights, batch, poll),
        })
    }

    /// The gradient if it is kept, with room for a meeting's trailer.
    pub fn gradient(&mut self) -> Option<&mut [f32]> {
        self.gradient.as_deref_mut()
    }

    /// The second half, which moves the weights.
    pub fn update(
        &mut self,
        model: &mut Model,
        optimizer: &mut AdamW,
        pace: Option<&mut Pace>,
    ) -> Result<()> {
        let weights = model.weights_mut();
        match (self.gradient.as_mut().map(|gradient| &mut gradient[..weights.len()]), pace) {
            (Some(gradient), Some(pace)) => pace.step(optimizer, weights, gradient),
            (Some(gradient), None) => optimizer.step_slices(&mut [weights], &[gradient]).map(drop),
            (None, _) => {
                let (rule, trained) = optimizer.fuse(weights)?;
                self.work.update(&mut [trained], &[rule; 2]);
                Ok(())
            }
        }
    }
}
