use serde::{Deserialize, Serialize};

use super::{Record, json};
use crate::Result;
use crate::error::{choice, ensure};

/// ruvector-sona's `BatchConfig`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BatchConfig {
    #[serde(deserialize_with = "json::count")]
    pub batch_size: usize,
    pub shuffle: bool,
    pub drop_last: bool,
    #[serde(deserialize_with = "json::count")]
    pub epochs: usize,
    #[serde(deserialize_with = "json::optional_count")]
    pub early_stopping_patience: Option<usize>,
    pub min_quality_improvement: f32,
}

choice! {
    /// How many examples there are: under 100, 1,000, 10,000 or 100,000, or more.
    DataSizeHint for "the size hint" {
        Tiny = "tiny",
        Small = "small",
        Medium = "medium",
        Large = "large",
        Massive = "massive",
    }
}

impl Default for BatchConfig {
    fn default() -> Self {
        Self {
            batch_size: 32,
            shuffle: true,
            drop_last: false,
            epochs: 1,
            early_stopping_patience: None,
            min_quality_improvement: 0.001,
        }
    }
}

impl BatchConfig {
    /// All rows in one batch, once, in order.
    pub fn single_pass() -> Self {
        Self {
            batch_size: usize::MAX,
            shuffle: false,
            min_quality_improvement: 0.0,
            ..Self::default()
        }
    }

    pub fn for_data_size(hint: DataSizeHint) -> Self {
        let (batch_size, epochs, early_stopping_patience) = match hint {
            DataSizeHint::Tiny => (8, 10, Some(3)),
            DataSizeHint::Small => (16, 5, Some(2)),
            DataSizeHint::Medium => (32, 3, Some(2)),
            DataSizeHint::Large => (64, 2, None),
            DataSizeHint::Massive => (128, 1, None),
        };
        Self { batch_size, epochs, early_stopping_patience, ..Self::default() }
    }
}

impl Record for BatchConfig {
    const FIELDS: &'static [&'static str] = &[
        "batch_size",
        "shuffle",
        "drop_last",
        "epochs",
        "early_stopping_patience",
        "min_quality_improvement",
    ];

    fn validate(&self) -> Result<()> {
        ensure!(self.batch_size > 0, "batch_size must be at least 1, got 0");
        ensure!(self.epochs > 0, "epochs must be at least 1, got 0");
        let gain = self.min_quality_improvement;
        ensure!(
            gain >= 0.0 && gain.is_finite(),
            "min_quality_improvement must be finite and at least 0, got {gain}"
        );
        Ok(())
    }

    fn parse(json: &[u8]) -> Result<Self> {
        json::parse_config(json)
    }
}
