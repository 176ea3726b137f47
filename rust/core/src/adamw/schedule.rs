//! Learning-rate schedules.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::{choice, ensure, invalid};

choice! {
    /// How the learning rate falls after the warm-up.
    Decay for "decay" {
        /// It stays.
        Constant = "constant",
        /// In a straight line.
        Linear = "linear",
        /// Along half a cosine wave.
        Cosine = "cosine",
    }
}

/// A factor on the learning rate: a linear rise to 1, then a decay to `final_factor`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    /// How many steps the rise takes.
    pub warmup_steps: u64,
    /// The shape of the fall.
    pub decay: Decay,
    /// Where the decay ends. Trainers fill in the length of the run.
    pub total_steps: Option<u64>,
    /// The factor from `total_steps` on.
    pub final_factor: f64,
}

impl Default for Schedule {
    fn default() -> Self {
        Self { warmup_steps: 0, decay: Decay::Constant, total_steps: None, final_factor: 0.0 }
    }
}

impl Schedule {
    /// Refuses a factor or a length that makes no sense.
    pub fn validate(&self) -> Result<()> {
        let (warmup, last) = (self.warmup_steps, self.final_factor);
        ensure!((0.0..=1.0).contains(&last), "final_factor must be from 0 to 1, got {last}");
        if let Some(total) = self.total_steps {
            ensure!(total > warmup, "total_steps ({total}) must be above warmup_steps ({warmup})");
        }
        Ok(())
    }

    /// The factor for the step that follows `steps_done` earlier ones.
    pub fn factor(&self, steps_done: u64) -> Result<f64> {
        let total = match self.decay {
            Decay::Constant => u64::MAX,
            decay => self
                .total_steps
                .ok_or_else(|| invalid!("{} decay needs total_steps", decay.name()))?,
        };
        let Some(decayed) = steps_done.checked_sub(self.warmup_steps) else {
            return Ok((steps_done + 1) as f64 / self.warmup_steps as f64);
        };
        let progress = (decayed as f64 / (total - self.warmup_steps) as f64).min(1.0);
        let left = match self.decay {
            Decay::Constant => return Ok(1.0),
            Decay::Linear => 1.0 - progress,
            Decay::Cosine => 0.5 * (1.0 + (std::f64::consts::PI * progress).cos()),
        };
        Ok(self.final_factor + (1.0 - self.final_factor) * left)
    }
}
