//! Builds and reads the three records.

use anyhow::Result;
use kizzasi_tokenizer::TrainingConfig;
use ruvector_sona::training::{BatchConfig, DataSizeHint, TrainingExample};
use serde::Deserialize;
use serde_json::{Value, json, to_string};

use crate::bits::{Bits, of_all, singles};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum With {
    Activations(Vec<Bits>),
    Attention(Vec<Bits>),
    Reward(Bits),
    Route(String),
    Context(String),
    Weight(Bits),
    Tag(String),
}

#[derive(Deserialize)]
pub struct ExampleRecipe {
    embedding: Vec<Bits>,
    quality: Bits,
    calls: Vec<With>,
}

impl ExampleRecipe {
    pub fn build(self) -> Result<Value> {
        let start = TrainingExample::new(singles(&self.embedding), self.quality.single());
        let example = self.calls.into_iter().fold(start, |example, call| match call {
            With::Activations(values) => example.with_activations(singles(&values)),
            With::Attention(values) => example.with_attention(singles(&values)),
            With::Reward(value) => example.with_reward(value.single()),
            With::Route(text) => example.with_route(text),
            With::Context(text) => example.with_context(text),
            With::Weight(value) => example.with_weight(value.single()),
            With::Tag(text) => example.with_tag(text),
        });
        Ok(json!({
            "json": to_string(&example)?,
            "activations": of_all(example.get_activations()),
            "attention": of_all(example.get_attention()),
            "reward": Bits::of(example.get_reward()),
        }))
    }
}

#[derive(Deserialize)]
pub struct TrainingFields {
    learning_rate: Bits,
    weight_decay: Bits,
    beta1: Bits,
    beta2: Bits,
    eps: Bits,
    num_epochs: usize,
    batch_size: usize,
}

impl TrainingFields {
    pub fn config(&self) -> TrainingConfig {
        TrainingConfig {
            learning_rate: self.learning_rate.double(),
            weight_decay: self.weight_decay.double(),
            beta1: self.beta1.double(),
            beta2: self.beta2.double(),
            eps: self.eps.double(),
            num_epochs: self.num_epochs,
            batch_size: self.batch_size,
        }
    }

    pub fn build(self) -> Result<Value> {
        Ok(json!({"json": to_string(&self.config())?}))
    }
}

#[derive(Deserialize)]
pub struct BatchFields {
    batch_size: usize,
    shuffle: bool,
    drop_last: bool,
    epochs: usize,
    early_stopping_patience: Option<usize>,
    min_quality_improvement: Bits,
}

impl BatchFields {
    pub fn build(self) -> Result<Value> {
        let config = BatchConfig {
            batch_size: self.batch_size,
            shuffle: self.shuffle,
            drop_last: self.drop_last,
            epochs: self.epochs,
            early_stopping_patience: self.early_stopping_patience,
            min_quality_improvement: self.min_quality_improvement.single(),
        };
        Ok(json!({"json": to_string(&config)?}))
    }
}

pub fn presets() -> Result<Value> {
    use DataSizeHint::{Large, Massive, Medium, Small, Tiny};
    let mut presets = json!({
        "TrainingConfig": to_string(&TrainingConfig::default())?,
        "BatchConfig": to_string(&BatchConfig::default())?,
        "single_pass": to_string(&BatchConfig::single_pass())?,
    });
    for hint in [Tiny, Small, Medium, Large, Massive] {
        presets[format!("{hint:?}")] = to_string(&BatchConfig::for_data_size(&hint))?.into();
    }
    Ok(presets)
}

#[derive(Deserialize)]
#[serde(tag = "kind", content = "text")]
pub enum Text {
    TrainingExample(String),
    TrainingConfig(String),
    BatchConfig(String),
}

impl Text {
    /// What the original writes after reading this.
    pub fn read(self) -> Result<Value> {
        use serde_json::from_str;
        Ok(Value::String(match self {
            Self::TrainingExample(text) => to_string(&from_str::<TrainingExample>(&text)?)?,
            Self::TrainingConfig(text) => to_string(&from_str::<TrainingConfig>(&text)?)?,
            Self::BatchConfig(text) => to_string(&from_str::<BatchConfig>(&text)?)?,
        }))
    }
}
