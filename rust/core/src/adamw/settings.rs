use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::{choice, ensure, invalid};
use crate::records::TrainingConfig;

choice! {
    /// How the two moments are stored.
    Moments for "moments" {
        /// In the precision of the arithmetic.
        Full = "full",
        /// As block-scaled bytes.
        Compact = "8bit",
    }
}

/// The hyperparameters of one step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub learning_rate: f64,
    pub weight_decay: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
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
pub struct Overrides {
    pub learning_rate: Option<f64>,
    pub weight_decay: Option<f64>,
    pub beta1: Option<f64>,
    pub beta2: Option<f64>,
    pub eps: Option<f64>,
    pub maximize: Option<bool>,
}

impl Overrides {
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
