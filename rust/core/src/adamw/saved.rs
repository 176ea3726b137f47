//! An optimizer's state as an [`Archive`].

use serde::{Deserialize, Serialize};

use super::convert::{Conversion, join_master};
use super::optimizer::{AdamW, Parameter, StateArray, label};
use super::options::Options;
use super::state::Field;
use super::view::{Dtype, Shaped, View, shape_text};
use crate::Result;
use crate::error::{ensure, invalid};
use crate::runtime::memory;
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
            Dtype::I16 => Self::I16,
            Dtype::I32 => Self::I32,
            Dtype::I64 => Self::I64,
        }
    }
}

/// The name under which an array of parameter `index` is stored.
fn key(index: usize, field: Field) -> String {
    format!("{index}.{}", field.name())
}

/// A stored array, to be read only.
fn stored<'a>(archive: &'a Archive, index: usize, field: Field) -> Result<Option<Shaped<'a>>> {
    let Some(Tensor { dtype, shape, bytes }) = archive.tensors.get(&key(index, field)) else {
        return Ok(None);
    };
    let ours = Dtype::ALL.iter().find(|&&ours| safetensors::Dtype::from(ours) == *dtype);
    let dtype = *ours.ok_or_else(|| invalid!("{} is {dtype}", field.name()))?;
    let size = shape.iter().try_fold(dtype.size(), |size, &len| size.checked_mul(len));
    ensure!(size == Some(bytes.len()), "{} does not have its shape's size", field.name());
    let axis = (bytes.len() / dtype.size(), dtype.size() as isize);
    Ok(Some(Shaped {
        view: View::new(bytes.as_ptr().cast_mut(), dtype, [axis].into_iter()),
        shape,
    }))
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
            for StateArray { array, bytes } in arrays {
                let (dtype, shape) = (array.dtype.into(), array.shape(&parameter.shape).into());
                let bytes = self.arena[bytes.clone()].into();
                archive.tensors.insert(key(index, array.field), Tensor { dtype, shape, bytes });
            }
        }
        archive
    }

    /// Takes over saved state, or fails having changed nothing. Named parameters match by name.
    ///
    /// `check_finite`, and each group's `moments` and `lazy`, stay; the state is converted to them.
    /// With half-precision parameters, [`join_masters`](Self::join_masters) completes that.
    pub fn restore(&mut self, archive: &Archive) -> Result<()> {
        archive.expect(Format::Optimizer)?;
        let mut saved: Content = archive.content()?;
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
        for (theirs, ours) in saved.options.groups.iter_mut().zip(&self.options.groups) {
            (theirs.moments, theirs.lazy) = (ours.moments, ours.lazy);
        }
        let options =
            self.compatible(Options { check_finite: self.options.check_finite, ..saved.options })?;
        let by_name: std::collections::HashMap<_, _> = (0..)
            .zip(&saved.parameters)
            .filter_map(|(at, old)| Some((old.name.as_ref()?, at)))
            .collect();
        let (mut counts, mut conversions, mut residuals) = (Vec::new(), Vec::new(), Vec::new());
        for (index, parameter) in self.parameters.iter().enumerate() {
            let name = || label(&self.parameters, index);
            let at = match &parameter.name {
                Some(name) if !by_name.is_empty() => by_name.get(name).copied(),
                _ => Some(index),
            };
            let at = at.ok_or_else(|| invalid!("the state has no {}", name()))?;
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
            let arrays = |field| stored(archive, at, field);
            let conversion = Conversion::new(self.layout(parameter), &parameter.shape, arrays)
                .map_err(|error| error.within(name()))?;
            if let Some(field) = conversion.lacking() {
                return Err(invalid!("{}: {} is missing", name(), field.name()));
            }
            if let Some(view) = conversion.residual() {
                let mut copy = Vec::<i16>::new();
                memory::reserve(&mut copy, view.len)?;
                let bytes = archive.tensors[&key(at, Field::Residual)].bytes.chunks_exact(2);
                copy.extend(bytes.map(bytemuck::pod_read_unaligned::<i16>));
                residuals.push((index, copy));
            }
            conversions.push(conversion);
        }
        let arena = self.arena.as_mut_ptr();
        for (conversion, arrays) in conversions.iter().zip(&self.arrays) {
            let find = |field| arrays.iter().find(|placed| placed.array.field == field);
            // SAFETY: the archive is borrowed, and the arena has each array of this layout.
            unsafe { conversion.write(|field| find(field).expect("laid out in new").view(arena)) };
        }
        (self.options, self.steps, self.counts) = (options, saved.steps, counts);
        self.residuals = residuals;
        Ok(())
    }

    /// Makes master values from restored residuals, and from the parameters that `param` gives.
    ///
    /// A program may restore its parameters after its optimizer, so the residuals are kept until a
    /// call that `is_for_step`.
    ///
    /// # Safety
    /// The views must be live.
    pub unsafe fn join_masters(
        &mut self,
        is_for_step: bool,
        param: impl Fn(usize) -> Result<View>,
    ) -> Result<()> {
        for (index, residual) in &mut self.residuals {
            let (param, name) = (param(*index)?, label(&self.parameters, *index));
            ensure!(
                (param.dtype, param.len) == (self.parameters[*index].dtype, residual.len()),
                "{name} has changed shape or type since the optimizer was made"
            );
            let residual = View::dense(residual.as_mut_ptr().cast(), Dtype::I16, param.len);
            let master = self.arrays[*index].last().expect("the master value comes last");
            // SAFETY: the parameter is live, and the other two arrays are this optimizer's own.
            unsafe { join_master(&param, &residual, &master.view(self.arena.as_mut_ptr())) };
        }
        if is_for_step {
            self.residuals.clear();
        }
        Ok(())
    }
}
