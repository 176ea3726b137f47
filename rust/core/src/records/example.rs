//! One training example.

use serde::{Deserialize, Serialize};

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
    /// The input vector.
    pub embedding: Vec<f32>,
    /// A second vector, for which the embedding stands in.
    pub activations: Option<Vec<f32>>,
    /// A third vector, for which [`DEFAULT_ATTENTION`] stands in.
    pub attention: Option<Vec<f32>>,
    /// How good the outcome was, from 0 to 1.
    pub quality: f32,
    /// Any finite number, for which the quality stands in.
    pub reward: Option<f32>,
    /// The route that was taken, if any.
    pub route: Option<String>,
    /// Labels for what came before.
    pub context: Vec<String>,
    /// How much the example counts: 0 or more.
    pub weight: f32,
    /// Labels to filter by.
    pub tags: Vec<String>,
}

impl TrainingExample {
    /// An example of weight 1 with no optional field.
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

    /// The example with these activations.
    pub fn with_activations(self, activations: Vec<f32>) -> Self {
        Self { activations: Some(activations), ..self }
    }

    /// The example with this attention.
    pub fn with_attention(self, attention: Vec<f32>) -> Self {
        Self { attention: Some(attention), ..self }
    }

    /// The example with this reward.
    pub fn with_reward(self, reward: f32) -> Self {
        Self { reward: Some(reward), ..self }
    }

    /// The example with this route.
    pub fn with_route(self, route: impl Into<String>) -> Self {
        Self { route: Some(route.into()), ..self }
    }

    /// The example with this weight.
    pub fn with_weight(self, weight: f32) -> Self {
        Self { weight, ..self }
    }

    /// The example with one more item of context.
    pub fn with_context(mut self, context: impl Into<String>) -> Self {
        self.context.push(context.into());
        self
    }

    /// The example with one more tag.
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

/// Refuses a vector that is too long or not finite, and an empty embedding.
#[inline]
pub(crate) fn check_vector(field: &str, values: &[f32]) -> Result<()> {
    let width = values.len();
    ensure!(width > 0 || field != "embedding", "embedding is empty");
    ensure!(width <= MAX_WIDTH, "{field} has {width} values, over the limit of {MAX_WIDTH}");
    check_finite(field, values)
}

pub(crate) fn check_finite(field: &str, values: &[f32]) -> Result<()> {
    match simd::first_not_finite(values) {
        Some(at) => Err(invalid!("{field}[{at}] is {}; values must be finite in f32", values[at])),
        None => Ok(()),
    }
}
