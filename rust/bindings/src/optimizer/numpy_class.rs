//! AdamW over NumPy arrays.

use std::path::PathBuf;

use ferrostep_core::adamw::{
    AdamW, Dtype, Gradient, Parameter, Rule, Shaped, Step, View, shape_text,
};
use ferrostep_core::runtime::memory;
use ferrostep_core::storage::{self, Archive, Format, Tensor};
use numpy::{PyArray1, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyType};

use super::options::options;
use crate::arguments::read;
use crate::arrays::{self, Vector};
use crate::errors::{OrRaise, detach_if, from_python};
use crate::locks::Lock;

/// A gradient's values or None, and for `Rows` its index.
struct Given<'py> {
    values: Bound<'py, PyAny>,
    index: Option<Vector<'py, i64>>,
}

impl<'py> Given<'py> {
    #[inline(always)]
    fn new(grad: Bound<'py, PyAny>) -> PyResult<Self> {
        static ROWS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = grad.py();
        if grad.is_instance_of::<PyUntypedArray>() {
            return Ok(Self { values: grad, index: None });
        }
        if grad.is_instance(ROWS.import(py, "ferrostep.optimizer.rows", "Rows")?)? {
            let (index, values) = grad.call_method0(intern!(py, "_flattened"))?.extract()?;
            return Ok(Self { values, index: Some(index) });
        }
        Ok(Self { values: arrays::readable(grad)?, index: None })
    }

    #[inline(always)]
    fn gradient(&self, name: impl Fn() -> String) -> PyResult<Gradient<'_>> {
        let (view, shape) = arrays::view(&self.values, false, name)?;
        let values = Shaped { view, shape };
        let Some(index) = &self.index else { return Ok(Gradient::Dense(values)) };
        let axis = (index.len(), index.strides()[0]);
        let index = View::new(index.data().cast(), Dtype::I64, [axis].into_iter());
        Ok(Gradient::Rows { index, values, depth: 1 })
    }
}

/// A tensor's name, safetensors dtype, shape and bytes.
type Entry<Data> = (String, String, Vec<usize>, Data);

struct Inner {
    params: Vec<Py<PyAny>>,
    optimizer: AdamW,
}

impl Inner {
    /// Completes a load. It must come before the state is read or stepped.
    #[inline]
    fn join_masters(&mut self, py: Python, is_for_step: bool) -> PyResult<()> {
        let view = |index: usize| {
            let name = || Parameter::label(None, index);
            Ok(arrays::view(self.params[index].bind(py), false, name).map_err(from_python)?.0)
        };
        // SAFETY: `self.params` holds the arrays.
        unsafe { self.optimizer.join_masters(is_for_step, view) }.or_raise()
    }
}

#[pyclass(frozen, module = "ferrostep._core")]
pub struct Optimizer {
    inner: Lock<Inner>,
}

#[pymethods]
impl Optimizer {
    /// `params` holds each array with its name, if it has one, and the number of its group.
    #[new]
    fn new(
        params: Vec<(Bound<PyAny>, Option<String>, usize)>,
        settings: &Bound<PyAny>,
    ) -> PyResult<Self> {
        let label = |index: usize| Parameter::label(params[index].1.as_deref(), index);
        let (mut parameters, mut views) = (Vec::new(), Vec::new());
        for (index, (array, name, group)) in params.iter().enumerate() {
            let (view, shape) = arrays::view(array, true, || label(index))?;
            parameters.push(Parameter {
                name: name.clone(),
                shape: shape.into(),
                dtype: view.dtype,
                group: *group,
            });
            views.push(view);
        }
        Step::check_apart(&views, &label).or_raise()?;
        let optimizer = AdamW::new(parameters, options(settings)?).or_raise()?;
        let params = params.into_iter().map(|param| param.0.unbind()).collect();
        Ok(Self { inner: Lock::new(Inner { params, optimizer }) })
    }

    /// Steps these arrays from now on. Each takes over the state of the one that it replaces.
    fn set_params(&self, py: Python, mut params: Vec<Py<PyAny>>) -> PyResult<()> {
        let inner = &mut *self.inner.lock(py)?;
        let parameters = inner.optimizer.parameters();
        assert_eq!(params.len(), parameters.len());
        for (index, (array, old)) in params.iter().zip(parameters).enumerate() {
            let label = || Parameter::label(old.name.as_deref(), index);
            let (view, shape) = arrays::view(array.bind(py), false, label)?;
            if (view.dtype, shape) != (old.dtype, &old.shape) {
                let error =
                    if shape == old.shape { PyTypeError::new_err } else { PyValueError::new_err };
                return Err(error(format!(
                    "{} was replaced by a {} array of shape {}, but its state is for {} and {}",
                    label(),
                    view.dtype.name(),
                    shape_text(shape),
                    old.dtype.name(),
                    shape_text(&old.shape)
                )));
            }
        }
        // The old arrays are freed after the lock is, since that may run Python code.
        std::mem::swap(&mut inner.params, &mut params);
        Ok(())
    }

    /// `ferrostep parity` gives a `rule`, to check those of the torch classes without torch.
    #[pyo3(signature = (grads, rule=None))]
    fn step(&self, py: Python, grads: &Bound<PyList>, rule: Option<&str>) -> PyResult<Option<f64>> {
        let rule = rule.map_or(Ok(Rule::AdamW), str::parse).or_raise()?;
        // Our own references keep the gradients alive while the GIL is released.
        let grads = grads.iter().map(Given::new).collect::<PyResult<Vec<_>>>()?;
        let inner = &mut *self.inner.lock(py)?;
        if grads.len() != inner.params.len() {
            return Err(PyValueError::new_err(format!(
                "there are {} gradients for {} parameters",
                grads.len(),
                inner.params.len()
            )));
        }
        inner.join_masters(py, true)?;
        let mut step = inner.optimizer.begin(rule).or_raise()?;
        for (index, (param, grad)) in inner.params.iter().zip(&grads).enumerate() {
            if !grad.values.is_none() {
                let (view, shape) = arrays::view(param.bind(py), true, || step.label(index))?;
                let grad = grad.gradient(|| format!("the gradient of {}", step.label(index)))?;
                step.add(index, Shaped { view, shape }, grad).or_raise()?;
            }
        }
        // SAFETY: `inner.params` and `grads` hold the arrays, and the parameters are writable.
        detach_if(py, step.is_long(), || unsafe { step.finish() }).or_raise()
    }

    /// As JSON.
    fn options(&self, py: Python) -> PyResult<String> {
        Ok(serde_json::to_string(self.inner.lock(py)?.optimizer.options())
            .expect("plain data serializes"))
    }

    fn set_options(&self, py: Python, fields: &Bound<PyAny>) -> PyResult<()> {
        let options = options(fields)?;
        self.inner.lock(py)?.optimizer.set_options(options).or_raise()
    }

    /// One of the five numbers of the base settings, which a loop may set at every step.
    fn setting(&self, py: Python, name: &str) -> PyResult<f64> {
        self.inner
            .lock(py)?
            .optimizer
            .options()
            .settings
            .clone()
            .number(name)
            .map(|value| *value)
            .or_raise()
    }

    fn set_setting(&self, py: Python, name: &str, value: &Bound<PyAny>) -> PyResult<()> {
        let value = read(name, value)?;
        let optimizer = &mut self.inner.lock(py)?.optimizer;
        let mut options = optimizer.options().clone();
        *options.settings.number(name).or_raise()? = value;
        optimizer.set_options(options).or_raise()
    }

    fn steps(&self, py: Python) -> PyResult<u64> {
        Ok(self.inner.lock(py)?.optimizer.steps())
    }

    fn state_bytes(&self, py: Python) -> PyResult<usize> {
        Ok(self.inner.lock(py)?.optimizer.state_bytes())
    }

    /// The format's version, the JSON description, and a copy of the tensors with each one's place in it.
    #[allow(clippy::type_complexity)]
    fn state<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(u64, String, Vector<'py, u8>, Vec<Entry<[usize; 2]>>)> {
        let inner = &mut *self.inner.lock(py)?;
        inner.join_masters(py, false)?;
        let Archive { format, content, tensors } = inner.optimizer.archive();
        let (bytes, places) =
            memory::joined(tensors.values().map(|tensor| &*tensor.bytes)).or_raise()?;
        let entry = |((name, tensor), place): ((String, Tensor), _)| {
            (name, tensor.dtype.to_string(), tensor.shape, place)
        };
        let entries = tensors.into_iter().zip(places).map(entry).collect();
        Ok((format.version(), content, PyArray1::from_vec(py, bytes), entries))
    }

    fn restore(
        &self,
        py: Python,
        version: &Bound<PyAny>,
        content: String,
        entries: Vec<Entry<Vector<u8>>>,
    ) -> PyResult<()> {
        Format::Optimizer.check_version(read("version", version)?).or_raise()?;
        let mut archive =
            Archive { format: Format::Optimizer, content, tensors: Default::default() };
        for (name, dtype, shape, bytes) in &entries {
            // SAFETY: `entries` keeps the array alive, and we only read it. Tracked borrows of many
            // views of one array would take quadratic time.
            let bytes = unsafe { bytes.as_slice() }?;
            let tensor =
                Tensor::from_parts(dtype, shape, bytes).map_err(|error| error.within(name));
            archive.tensors.insert(name.clone(), tensor.or_raise()?);
        }
        self.inner.lock(py)?.optimizer.restore(&archive).or_raise()
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let inner = &mut *self.inner.lock(py)?;
        inner.join_masters(py, false)?;
        py.detach(|| inner.optimizer.archive().save(&path)).or_raise()
    }

    fn load(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let optimizer = &mut self.inner.lock(py)?.optimizer;
        py.detach(|| {
            storage::parse_file(&path, |bytes| optimizer.restore(&Archive::from_bytes(bytes)?))
        })
        .or_raise()
    }
}
