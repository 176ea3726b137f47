//! How examples are batched.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Record, TrainingConfig, json};
use crate::Result;
use crate::error::{choice, ensure};

/// ruvector-sona's `BatchConfig`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BatchConfig {
    /// Examples in a batch, over all ranks.
    #[serde(deserialize_with = "json::count")]
    pub batch_size: usize,
    /// Whether each epoch has a new random order.
    pub shuffle: bool,
    /// Whether a short last batch is left out.
    pub drop_last: bool,
    /// Passes over the data, when training.
    #[serde(deserialize_with = "json::count")]
    pub epochs: usize,
    /// Training stops after this many epochs without improvement.
    #[serde(deserialize_with = "json::optional_count")]
    pub early_stopping_patience: Option<usize>,
    /// The fraction by which the loss must fall to count as an improvement.
    pub min_quality_improvement: f32,
    /// Not one of the original's fields, so neither in the JSON nor compared.
    #[serde(skip)]
    pub left_out: LeftOut,
}

/// Which of the settings that [`TrainingConfig`] also has were not given, and so follow it.
#[derive(Clone, Copy, Debug, Default)]
pub struct LeftOut {
    batch_size: bool,
    epochs: bool,
}

impl PartialEq for LeftOut {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

choice! {
    /// How many examples there are.
    DataSizeHint for "the size hint" {
        /// Under 100.
        Tiny = "tiny",
        /// Under 1,000.
        Small = "small",
        /// Under 10,000.
        Medium = "medium",
        /// Under 100,000.
        Large = "large",
        /// More.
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
            left_out: LeftOut::default(),
        }
    }
}

impl BatchConfig {
    /// The defaults, with no setting given.
    pub fn blank() -> Self {
        Self { left_out: LeftOut { batch_size: true, epochs: true }, ..Self::default() }
    }

    /// With `config`'s value for each setting that was left out.
    pub fn following(self, config: &TrainingConfig) -> Self {
        Self {
            batch_size: if self.left_out.batch_size { config.batch_size } else { self.batch_size },
            epochs: if self.left_out.epochs { config.num_epochs } else { self.epochs },
            left_out: LeftOut::default(),
            ..self
        }
    }

    /// Notes that the setting of this name was given.
    pub fn mark_given(&mut self, name: &str) {
        self.left_out.batch_size &= name != "batch_size";
        self.left_out.epochs &= name != "epochs";
    }

    /// The JSON of all but the settings that were left out, from which it reads back as it is.
    pub fn to_given_json(&self) -> String {
        let mut fields: BTreeMap<String, Box<RawValue>> =
            serde_json::from_str(&self.to_json()).expect("our own JSON");
        let LeftOut { batch_size, epochs } = self.left_out;
        fields
            .retain(|name, _| !(batch_size && name == "batch_size" || epochs && name == "epochs"));
        serde_json::to_string(&fields).expect("plain data serializes")
    }

    /// All rows in one batch, once, in order.
    pub fn single_pass() -> Self {
        Self {
            batch_size: usize::MAX,
            shuffle: false,
            min_quality_improvement: 0.0,
            ..Self::default()
        }
    }

    /// The original's preset for so much data.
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
        let mut config = Self { left_out: Self::blank().left_out, ..json::parse_config(json)? };
        let keys: BTreeMap<String, IgnoredAny> = serde_json::from_slice(json).expect("just parsed");
        keys.keys().for_each(|key| config.mark_given(key));
        Ok(config)
    }
}
