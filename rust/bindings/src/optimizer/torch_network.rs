//! The network over a torch module's own tensors.
//!
//! As in a step, the GIL is kept from describing the tensors until they have been written.

use std::ops::Range;

use ferrostep_core::adamw::{Dtype, Step, View};
use ferrostep_core::network::{
    Batch, Dense, Inputs, Label, Layer, Network, Numbers, Place, Table, Targets, Transform,
    Workspace,
};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;

use super::torch_kernel::TorchKernel;
use super::torch_tensors::{Held, Torch};
use crate::errors::OrRaise;

type Tensor<'py> = Bound<'py, PyAny>;

/// Dropout's probability, or an activation's name.
#[derive(FromPyObject)]
enum Operation {
    Dropout(f64),
    Activation(String),
}

/// What the outputs are compared with.
#[derive(FromPyObject)]
enum Truth<'py> {
    /// Each row's class, the classes' weights, the class to ignore, and the label smoothing.
    Classes(Tensor<'py>, Option<Tensor<'py>>, i64, f32),
    Values(Tensor<'py>),
}

fn transforms(operations: &[Operation]) -> PyResult<Vec<Transform>> {
    let convert = |operation: &Operation| match operation {
        Operation::Dropout(chance) => Ok(Transform::Dropout(*chance)),
        Operation::Activation(name) => name.parse().map(Transform::Activation).or_raise(),
    };
    operations.iter().map(convert).collect()
}

/// A contiguous tensor's values.
#[derive(Clone, Copy)]
struct Values<T>(*mut T, usize);

impl<T> Values<T> {
    fn of(torch: &Torch, held: &Held, dtype: Dtype, len: usize) -> PyResult<Self> {
        let view = torch.describe(held)?.view;
        match view.contiguous().map(<*mut u8>::cast::<T>) {
            Some(start)
                if (view.dtype, view.span().len()) == (dtype, len * size_of::<T>())
                    && start.is_aligned() =>
            {
                Ok(Self(start, len))
            }
            _ => Err(PyValueError::new_err(format!(
                "a tensor is not {len} contiguous values of {}",
                dtype.name()
            ))),
        }
    }

    fn span(self) -> Range<usize> {
        self.0.addr()..self.0.wrapping_add(self.1).addr()
    }

    /// # Safety
    /// The tensor must be held, and no Python code may have run since it was described.
    unsafe fn read<'a>(self) -> &'a [T] {
        // SAFETY: `describe` has checked that the tensor's storage has these values.
        unsafe { std::slice::from_raw_parts(self.0, self.1) }
    }

    /// # Safety
    /// As for `read`, and no other slice may overlap it.
    unsafe fn write<'a>(self) -> &'a mut [T] {
        // SAFETY: as in `read`.
        unsafe { std::slice::from_raw_parts_mut(self.0, self.1) }
    }
}

/// A network for batches of one size. Its arrays are each layer's weights and then its bias, if any.
#[pyclass(module = "ferrostep._core")]
pub struct TorchNetwork {
    kernel: Py<TorchKernel>,
    work: Workspace,
    lengths: Vec<usize>,
    rows: Vec<usize>,
    /// How many passes it has made, which tells whether the last one is still a caller's own.
    passes: u64,
}

#[pymethods]
impl TorchNetwork {
    /// Each of `layers` is the numbers of inputs and outputs, whether there is a bias, and what follows.
    #[new]
    fn new(
        kernel: Py<TorchKernel>,
        first: Vec<Operation>,
        layers: Vec<([usize; 2], bool, Vec<Operation>)>,
        loss: &str,
        rows: usize,
        lowest: usize,
    ) -> PyResult<Self> {
        let (mut lengths, objective) = (Vec::new(), loss.parse().or_raise()?);
        let mut network = Network { first: transforms(&first)?, layers: Vec::new(), objective };
        let mut place = |len| {
            lengths.push(len);
            Place { array: lengths.len() - 1, offset: 0 }
        };
        for (shape, has_bias, then) in layers {
            let (weights, bias) = (place(shape[0] * shape[1]), has_bias.then(|| place(shape[1])));
            network
                .layers
                .push(Layer { then: transforms(&then)?, ..Layer::new(shape, true, weights, bias) });
        }
        let work = Workspace::down_to(network, rows, false, lowest).or_raise()?;
        Ok(Self { kernel, work, lengths, rows: (0..rows).collect(), passes: 0 })
    }

    /// Fills `out`, and returns a number by which `gradient` can go on from this pass.
    fn outputs(&mut self, params: Vec<Tensor>, x: Tensor, seed: u64, out: Tensor) -> PyResult<u64> {
        let (host, torch) = (self.kernel.get().host(x.py())?, &self.kernel.get().torch);
        let (params, x, out) = (hold_all(torch, params)?, torch.hold(x)?, torch.hold(out)?);
        let (params, x) =
            (self.parameters(&params)?, self.matrix(&x, self.work.network().width(0))?);
        let out = self.matrix(&out, self.work.network().outputs())?;
        check_apart(&[out], params.iter().chain([&x]).map(|it| it.span()))?;
        // SAFETY: the tensors are held and have just been described, and `out` lies apart.
        let (weights, x, out) =
            unsafe { (Vec::from_iter(params.iter().map(|it| it.read())), x.read(), out.write()) };
        let inputs = Inputs::Dense(Dense::rows(x, self.work.network().width(0)));
        let batch = Batch { seed: Some(seed), ..Batch::new(&self.rows, inputs) };
        host.lend(|| self.work.outputs(&weights, &batch, out, &|| Ok(()))).or_raise()?;
        self.passes += 1;
        Ok(self.passes)
    }

    /// Returns the loss, and puts its gradient in `grads` and `x_grad`. Each of `grads` says whether
    /// to add to it. `reduction` is a factor on the loss, and whether that is the rows' weighted mean
    /// or their sum. If a mean is of no weight at all, it does nothing and returns None.
    #[allow(clippy::too_many_arguments)]
    fn gradient(
        &mut self,
        params: Vec<Tensor>,
        x: Tensor,
        seed: u64,
        truth: Truth,
        reduction: (f64, bool),
        grads: Vec<Option<(Tensor, bool)>>,
        x_grad: Option<Tensor>,
        after_pass: Option<u64>,
    ) -> PyResult<Option<f64>> {
        let (host, torch) = (self.kernel.get().host(x.py())?, &self.kernel.get().torch);
        let (scale, is_mean) = reduction;
        let (width, outputs) = (self.work.network().width(0), self.work.network().outputs());
        let (y, class_weights, classes) = match truth {
            Truth::Classes(y, weights, ignored, smoothing) => {
                (y, weights, Some((ignored, smoothing)))
            }
            Truth::Values(y) => (y, None, None),
        };
        let hold = |tensor: Option<_>| tensor.map(|tensor| torch.hold(tensor)).transpose();
        let (params, x, y) = (hold_all(torch, params)?, torch.hold(x)?, torch.hold(y)?);
        let (class_weights, x_grad) = (hold(class_weights)?, hold(x_grad)?);
        let adds =
            Vec::from_iter(grads.iter().map(|grad| grad.as_ref().is_some_and(|grad| grad.1)));
        let grads = grads
            .into_iter()
            .map(|grad| hold(grad.map(|grad| grad.0)))
            .collect::<PyResult<Vec<_>>>()?;

        // No Python code runs from here on.
        let floats = |held: Option<&Held>, len| {
            held.map(|it| Values::<f32>::of(torch, it, Dtype::F32, len)).transpose()
        };
        let (params, x) = (self.parameters(&params)?, self.matrix(&x, width)?);
        let grads = grads.iter().zip(&self.lengths).map(|(grad, &len)| floats(grad.as_ref(), len));
        let (grads, x_grad) = (grads.collect::<PyResult<Vec<_>>>()?, floats(x_grad.as_ref(), x.1)?);
        let class_weights = floats(class_weights.as_ref(), outputs)?;
        let values = floats(classes.is_none().then_some(&y), self.rows.len() * outputs)?;
        let numbers = classes
            .map(|_| Values::<i64>::of(torch, &y, Dtype::I64, self.rows.len()))
            .transpose()?;
        let read =
            params.iter().chain([&x]).chain(&class_weights).chain(&values).map(|it| it.span());
        let written = Vec::from_iter(grads.iter().flatten().chain(&x_grad).copied());
        check_apart(&written, read.chain(numbers.map(Values::span)))?;
        // SAFETY: the tensors are held and have just been described, and the written ones lie apart.
        let (weights, x, class_weights, values, numbers, mut grads, x_grad) = unsafe {
            (
                Vec::from_iter(params.iter().map(|it| it.read())),
                x.read(),
                class_weights.map(|it| it.read()),
                values.map_or(&[][..], |it| it.read()),
                numbers.map_or(&[][..], |it| it.read()),
                Vec::from_iter(
                    grads.iter().zip(adds).map(|(grad, adds)| Some((grad.as_ref()?.write(), adds))),
                ),
                x_grad.map(|it| it.write()),
            )
        };

        let mut labels = vec![Label { weight: 1.0, ..Label::default() }; self.rows.len()];
        for (label, &class) in labels.iter_mut().zip(numbers) {
            *label = match usize::try_from(class) {
                _ if classes.is_some_and(|(ignored, _)| class == ignored) => Label::default(),
                Ok(at) if at < outputs => Label {
                    output: at as u32,
                    weight: class_weights.map_or(1.0, |all| all[at]),
                    ..*label
                },
                _ => {
                    return Err(PyIndexError::new_err(format!(
                        "Target {class} is out of bounds for {outputs} classes."
                    )));
                }
            };
        }
        let mass =
            if is_mean { labels.iter().map(|label| f64::from(label.weight)).sum() } else { 1.0 };
        if mass == 0.0 {
            return Ok(None);
        }
        let table = Targets::Table(Table { values: Numbers::F32(values), strides: [outputs, 1] });
        let batch = Batch {
            targets: classes.map_or(table, |(_, smoothing)| Targets::Class(smoothing)),
            labels: &|rows, out| out.copy_from_slice(&labels[rows[0]..][..rows.len()]),
            scale: (scale / mass) as f32,
            seed: Some(seed),
            has_outputs: after_pass == Some(self.passes),
            ..Batch::new(&self.rows, Inputs::Dense(Dense::rows(x, width)))
        };
        self.passes += 1;
        let loss =
            host.lend(|| self.work.gradient(&weights, &batch, &mut grads, x_grad, &|| Ok(())));
        Ok(Some(loss.or_raise()?.sum * scale / mass))
    }
}

impl TorchNetwork {
    fn parameters(&self, held: &[Held]) -> PyResult<Vec<Values<f32>>> {
        let torch = &self.kernel.get().torch;
        held.iter()
            .zip(&self.lengths)
            .map(|(it, &len)| Values::of(torch, it, Dtype::F32, len))
            .collect()
    }

    fn matrix(&self, held: &Held, width: usize) -> PyResult<Values<f32>> {
        Values::of(&self.kernel.get().torch, held, Dtype::F32, self.rows.len() * width)
    }
}

fn hold_all<'py>(torch: &Torch, tensors: Vec<Tensor<'py>>) -> PyResult<Vec<Held<'py>>> {
    tensors.into_iter().map(|tensor| torch.hold(tensor)).collect()
}

fn check_apart(written: &[Values<f32>], read: impl Iterator<Item = Range<usize>>) -> PyResult<()> {
    let views = Vec::from_iter(written.iter().map(|it| View::dense(it.0.cast(), Dtype::F32, it.1)));
    Step::check_apart(&views, &|_| "a gradient".into()).or_raise()?;
    for span in read {
        if written.iter().any(|it| it.span().start < span.end && span.start < it.span().end) {
            return Err(PyValueError::new_err(
                "a gradient shares memory with a parameter or an input",
            ));
        }
    }
    Ok(())
}
