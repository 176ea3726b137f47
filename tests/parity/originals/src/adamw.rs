//! Drives candle-nn's AdamW with given gradients.

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW};
use kizzasi_tokenizer::TrainingConfig;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Prepared;
use crate::bits::{Bits, of_all};
use crate::records::TrainingFields;

fn optimizer(vars: Vec<Var>, fields: &TrainingFields) -> Result<AdamW> {
    let TrainingConfig { learning_rate: lr, weight_decay, beta1, beta2, eps, .. } = fields.config();
    Ok(AdamW::new(vars, ParamsAdamW { lr, beta1, beta2, eps, weight_decay })?)
}

/// A store has no public constructor, but a backward pass returns one.
fn store_without_our_gradients() -> Result<GradStore> {
    Ok(Tensor::new(0f32, &Device::Cpu)?.backward()?)
}

#[derive(Deserialize)]
pub struct Trajectory {
    config: TrainingFields,
    is_double: bool,
    start: Vec<Bits>,
    /// `None` is a step without a gradient.
    grads: Vec<Option<Vec<Bits>>>,
}

impl Trajectory {
    /// The parameter after each step.
    pub fn run(self) -> Result<Value> {
        let dtype = if self.is_double { DType::F64 } else { DType::F32 };
        let tensor = |values: &[Bits]| {
            Tensor::from_iter(values.iter().map(|bits| bits.double()), &Device::Cpu)?
                .to_dtype(dtype)
        };
        let param = Var::from_tensor(&tensor(&self.start)?)?;
        let mut optimizer = optimizer(vec![param.clone()], &self.config)?;
        let mut path = Vec::new();
        for grad in &self.grads {
            let mut store = store_without_our_gradients()?;
            if let Some(grad) = grad {
                store.insert(&param, tensor(grad)?);
            }
            optimizer.step(&store)?;
            path.push(of_all(param.to_dtype(DType::F64)?.to_vec1::<f64>()?));
        }
        Ok(json!(path))
    }
}

#[derive(Deserialize)]
pub struct Steps {
    config: TrainingFields,
    sizes: Vec<usize>,
    steps: usize,
}

impl Steps {
    /// Takes `steps` steps on normal f32 parameters and gradients.
    pub fn prepare(self) -> Result<Prepared> {
        let (mut vars, mut store) = (Vec::new(), store_without_our_gradients()?);
        for size in self.sizes {
            let var = Var::randn(0f32, 1.0, size, &Device::Cpu)?;
            store.insert(&var, Tensor::randn(0f32, 1.0, size, &Device::Cpu)?);
            vars.push(var);
        }
        let mut optimizer = optimizer(vars, &self.config)?;
        Ok(Box::new(move || Ok((0..self.steps).try_for_each(|_| optimizer.step(&store))?)))
    }
}
