//! The hyperparameters.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::{ensure, invalid};
use crate::records::TrainingConfig;

/// The hyperparameters of one step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The size of a step.
    pub learning_rate: f64,
    /// The share of a parameter that a step of size 1 takes away.
    pub weight_decay: f64,
    /// How much of the first moment a step keeps.
    pub beta1: f64,
    /// How much of the second moment a step keeps.
    pub beta2: f64,
    /// Added to the root of the second moment.
    pub eps: f64,
    /// Whether to climb the gradient.
    pub maximize: bool,
}

impl From<&TrainingConfig> for Settings {
    fn from(config: &TrainingConfig) -> Self {
        let &TrainingConfig { learning_rate, weight_decay, beta1, beta2, eps, .. } = config;
        Self { learning_rate, weight_decay, beta1, beta2, eps, maximize: false }
    }
}

impl Settings {
    /// One of the five numbers, by name.
    pub fn number(&mut self, name: &str) -> Result<&mut f64> {
        Ok(match name {
            "learning_rate" => &mut self.learning_rate,
            "weight_decay" => &mut self.weight_decay,
            "beta1" => &mut self.beta1,
            "beta2" => &mut self.beta2,
            "eps" => &mut self.eps,
            _ => return Err(invalid!("there is no setting {name:?}")),
        })
    }

    /// Whether the rule can follow these. Beyond what `validate` allows, it can follow a negative
    /// rate or decay, such as a schedule's rounding gives.
    pub fn suit_the_rule(&self) -> bool {
        let (learning_rate, weight_decay) = (self.learning_rate.abs(), self.weight_decay.abs());
        Self { learning_rate, weight_decay, ..*self }.validate().is_ok()
    }

    /// Refuses a number that is out of its range.
    pub fn validate(&self) -> Result<()> {
        for (name, value) in [
            ("learning_rate", self.learning_rate),
            ("weight_decay", self.weight_decay),
            ("eps", self.eps),
        ] {
            ensure!(
                (0.0..=f32::MAX.into()).contains(&value),
                "{name} must be at least 0 and finite in f32, got {value:?}"
            );
        }
        for (name, value) in [("beta1", self.beta1), ("beta2", self.beta2)] {
            ensure!(
                (0.0..1.0).contains(&value),
                "{name} must be at least 0 and below 1, got {value:?}"
            );
        }
        Ok(())
    }
}

/// The settings in which a group differs from its optimizer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of `Settings`")]
pub struct Overrides {
    pub learning_rate: Option<f64>,
    pub weight_decay: Option<f64>,
    pub beta1: Option<f64>,
    pub beta2: Option<f64>,
    pub eps: Option<f64>,
    pub maximize: Option<bool>,
}

impl Overrides {
    /// `base` with these in place of its own.
    pub fn apply(&self, base: &Settings) -> Settings {
        Settings {
            learning_rate: self.learning_rate.unwrap_or(base.learning_rate),
            weight_decay: self.weight_decay.unwrap_or(base.weight_decay),
            beta1: self.beta1.unwrap_or(base.beta1),
            beta2: self.beta2.unwrap_or(base.beta2),
            eps: self.eps.unwrap_or(base.eps),
            maximize: self.maximize.unwrap_or(base.maximize),
        }
    }
}
