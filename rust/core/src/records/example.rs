use serde::{Deserialize, Serialize};

use super::{Record, json};
use crate::Result;
use crate::error::{ensure, invalid};
use crate::runtime::simd;

/// The most values in one vector.
pub const MAX_WIDTH: usize = 1 << 20;
/// What stands in for an example's missing attention.
pub static DEFAULT_ATTENTION: [f32; 64] = [1.0 / 64.0; 64];

/// ruvector-sona's `TrainingExample`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainingExample {
    pub embedding: Vec<f32>,
    pub activations: Option<Vec<f32>>,
    pub attention: Option<Vec<f32>>,
    pub quality: f32,
    pub reward: Option<f32>,
    pub route: Option<String>,
    pub context: Vec<String>,
    pub weight: f32,
    pub tags: Vec<String>,
}

impl TrainingExample {
    pub fn new(embedding: Vec<f32>, quality: f32) -> Self {
        Self {
            embedding,
            activations: None,
            attention: None,
            quality,
            reward: None,
            route: None,
            context: Vec::new(),
            weight: 1.0,
            tags: Vec::new(),
        }
    }

    pub fn with_activations(self, activations: Vec<f32>) -> Self {
        Self { activations: Some(activations), ..self }
    }

    pub fn with_attention(self, attention: Vec<f32>) -> Self {
        Self { attention: Some(attention), ..self }
    }

    pub fn with_reward(self, reward: f32) -> Self {
        Self { reward: Some(reward), ..self }
    }

    pub fn with_route(self, route: impl Into<String>) -> Self {
        Self { route: Some(route.into()), ..self }
    }

    pub fn with_weight(self, weight: f32) -> Self {
        Self { weight, ..self }
    }

    pub fn with_context(mut self, context: impl Into<String>) -> Self {
        self.context.push(context.into());
        self
    }

    pub fn with_tag(mut self, tag: impl Into<String>) -> Self {
        self.tags.push(tag.into());
        self
    }

    /// The activations, or else the embedding.
    pub fn get_activations(&self) -> &[f32] {
        self.activations.as_ref().unwrap_or(&self.embedding)
    }

    /// The attention, or else 64 values of 1/64.
    pub fn get_attention(&self) -> &[f32] {
        self.attention.as_deref().unwrap_or(&DEFAULT_ATTENTION)
    }

    /// The reward, or else the quality.
    pub fn get_reward(&self) -> f32 {
        self.reward.unwrap_or(self.quality)
    }
}

impl Record for TrainingExample {
    const FIELDS: &'static [&'static str] = &[
        "embedding",
        "activations",
        "attention",
        "quality",
        "reward",
        "route",
        "context",
        "weight",
        "tags",
    ];

    fn validate(&self) -> Result<()> {
        let vectors = [Some(&self.embedding), self.activations.as_ref(), self.attention.as_ref()];
        for (field, vector) in Self::FIELDS.iter().zip(vectors) {
            if let Some(vector) = vector {
                check_width(field, vector.len())?;
                check_finite(field, vector)?;
            }
        }
        check_scalars(self.quality, self.reward, self.weight)
    }

    fn check_keys(keys: &[&str]) -> Result<()> {
        for key in keys.iter().filter(|key| !Self::FIELDS.contains(key)) {
            let plain =
                || key.chars().filter(|c| !c.is_whitespace()).map(|c| c.to_ascii_lowercase());
            if let Some(field) = Self::FIELDS.iter().find(|field| plain().eq(field.chars())) {
                return Err(invalid!("unknown key {key:?}; did you mean {field:?}?"));
            }
        }
        Ok(())
    }

    fn parse(json: &[u8]) -> Result<Self> {
        let (example, end) =
            json::parse_example(json, &mut Self::new(Vec::new(), 0.0)).map_err(|fault| {
                invalid!("line {}, column {}: {}", fault.line, fault.column, fault.cause)
            })?;
        ensure!(json[end..].trim_ascii().is_empty(), "there is more text after the example");
        Ok(example)
    }
}

pub(crate) fn check_width(field: &str, width: usize) -> Result<()> {
    ensure!(width > 0 || field != "embedding", "embedding is empty");
    ensure!(width <= MAX_WIDTH, "{field} has {width} values, over the limit of {MAX_WIDTH}");
    Ok(())
}

pub(crate) fn check_finite(field: &str, values: &[f32]) -> Result<()> {
    match simd::first_not_finite(values) {
        Some(at) => Err(invalid!("{field}[{at}] is {}; values must be finite in f32", values[at])),
        None => Ok(()),
    }
}

pub(crate) fn check_scalars(quality: f32, reward: Option<f32>, weight: f32) -> Result<()> {
    ensure!((0.0..=1.0).contains(&quality), "quality must be from 0 to 1, got {quality}");
    if let Some(reward) = reward {
        ensure!(reward.is_finite(), "reward is NaN or infinite; it must be finite in f32");
    }
    ensure!(
        weight >= 0.0 && weight.is_finite(),
        "weight must be at least 0 and finite in f32, got {weight}"
    );
    Ok(())
}
