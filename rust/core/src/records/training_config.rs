//! The optimizer's settings and the length of a run.

use serde::{Deserialize, Serialize};

use super::{Record, json};
use crate::Result;
use crate::adamw::Settings;
use crate::error::ensure;

/// kizzasi-tokenizer's `TrainingConfig`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TrainingConfig {
    /// The step size.
    pub learning_rate: f64,
    /// Each step shrinks a weight by `learning_rate × weight_decay` of itself.
    pub weight_decay: f64,
    /// The decay of the gradient's running mean.
    pub beta1: f64,
    /// The decay of the squared gradient's running mean.
    pub beta2: f64,
    /// Added to the denominator, outside the square root.
    pub eps: f64,
    /// Passes over the data.
    #[serde(deserialize_with = "json::count")]
    pub num_epochs: usize,
    /// Examples in a step.
    #[serde(deserialize_with = "json::count")]
    pub batch_size: usize,
}

impl Default for TrainingConfig {
    fn default() -> Self {
        Self {
            learning_rate: 1e-3,
            weight_decay: 1e-4,
            beta1: 0.9,
            beta2: 0.999,
            eps: 1e-8,
            num_epochs: 100,
            batch_size: 32,
        }
    }
}

impl Record for TrainingConfig {
    const FIELDS: &'static [&'static str] =
        &["learning_rate", "weight_decay", "beta1", "beta2", "eps", "num_epochs", "batch_size"];

    fn validate(&self) -> Result<()> {
        Settings::from(self).validate()?;
        ensure!(self.num_epochs > 0, "num_epochs must be at least 1, got 0");
        ensure!(self.batch_size > 0, "batch_size must be at least 1, got 0");
        Ok(())
    }

    fn parse(json: &[u8]) -> Result<Self> {
        json::parse_config(json)
    }
}
