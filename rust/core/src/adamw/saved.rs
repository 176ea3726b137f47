//! An optimizer's state as an [`Archive`].

use serde::{Deserialize, Serialize};

use super::optimizer::{StateArray, label};
use super::{AdamW, Dtype, Options, Parameter, shape_text};
use crate::Result;
use crate::error::ensure;
use crate::runtime::parallel;
use crate::storage::{Archive, Format, Tensor};

#[derive(Serialize, Deserialize)]
struct Content {
    parameters: Vec<Parameter>,
    options: Options,
    steps: u64,
    counts: Vec<u64>,
}

impl From<Dtype> for safetensors::Dtype {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F32 => Self::F32,
            Dtype::F64 => Self::F64,
            Dtype::Bf16 => Self::BF16,
            Dtype::F16 => Self::F16,
            Dtype::I8 => Self::I8,
            Dtype::U8 => Self::U8,
        }
    }
}

/// The name, type and shape under which an array of parameter `index` is stored.
fn entry(
    index: usize,
    parameter: &Parameter,
    array: &StateArray,
) -> (String, safetensors::Dtype, Vec<usize>) {
    let own_shape = array.field.own_shape(parameter.shape.iter().product());
    let shape = own_shape.map_or_else(|| parameter.shape.clone(), Vec::from);
    (format!("{index}.{}", array.field.name()), array.field.dtype(parameter.dtype).into(), shape)
}

impl AdamW {
    /// The settings, counters and moments; not the parameters' values.
    pub fn archive(&self) -> Archive<'_> {
        let content = Content {
            parameters: self.parameters.clone(),
            options: self.options.clone(),
            steps: self.steps,
            counts: self.counts.clone(),
        };
        let mut archive = Archive::new(Format::Optimizer, &content);
        for (index, (parameter, arrays)) in self.parameters.iter().zip(&self.arrays).enumerate() {
            for array in arrays {
                let (name, dtype, shape) = entry(index, parameter, array);
                archive.tensors.insert(
                    name,
                    Tensor { dtype, shape, bytes: self.arena[array.bytes.clone()].into() },
                );
            }
        }
        archive
    }

    /// Takes over saved state, or fails having changed nothing. Named parameters match by name.
    pub fn restore(&mut self, archive: &Archive) -> Result<()> {
        archive.expect(Format::Optimizer)?;
        let saved: Content = archive.content()?;
        let (ours, theirs) = (self.parameters.len(), saved.parameters.len());
        ensure!(
            ours == theirs,
            "the state is for {theirs} parameters, but this optimizer has {ours}"
        );
        ensure!(
            saved.counts.len() == ours,
            "the state has {} counters for {ours} parameters",
            saved.counts.len()
        );
        let options =
            self.compatible(Options { check_finite: self.options.check_finite, ..saved.options })?;
        let by_name: std::collections::HashMap<_, _> = (0..)
            .zip(&saved.parameters)
            .filter_map(|(at, old)| Some((old.name.as_ref()?, at)))
            .collect();
        let (mut counts, mut copies) = (Vec::new(), Vec::new());
        for (index, parameter) in self.parameters.iter().enumerate() {
            let name = || label(&self.parameters, index);
            let at = match &parameter.name {
                Some(name) if !by_name.is_empty() => by_name.get(name).copied(),
                _ => Some(index),
            };
            let at = at.ok_or_else(|| crate::error::invalid!("the state has no {}", name()))?;
            let old = &saved.parameters[at];
            let describe = |p: &Parameter| {
                format!("shape {}, {}, group {}", shape_text(&p.shape), p.dtype.name(), p.group)
            };
            ensure!(
                (&old.shape, old.dtype, old.group)
                    == (&parameter.shape, parameter.dtype, parameter.group),
                "{} has {} but its saved state has {}",
                name(),
                describe(parameter),
                describe(old)
            );
            counts.push(saved.counts[at]);
            for array in &self.arrays[index] {
                let (name, dtype, shape) = entry(at, parameter, array);
                copies.push((array.bytes.clone(), archive.tensor(&name, dtype, &shape)?));
            }
        }
        for (place, bytes) in copies {
            parallel::copy(&mut self.arena[place], bytes);
        }
        (self.options, self.steps, self.counts) = (options, saved.steps, counts);
        Ok(())
    }
}
