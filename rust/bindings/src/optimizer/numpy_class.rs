//! AdamW over NumPy arrays.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

use ferrostep_core::adamw::{
    AdamW, Group, Moments, Options, Overrides, Parameter, Plan, Schedule, Settings,
};
use ferrostep_core::runtime::memory;
use ferrostep_core::storage::{self, Archive, Format, Tensor};
use numpy::{PyArray1, PyArrayMethods};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::PyList;

use crate::arguments::{Argument, choice, read};
use crate::arrays::{self, Vector};
use crate::errors::{OrRaise, detach_if};

fn item<T: Argument>(fields: &Bound<PyAny>, key: &str) -> PyResult<T> {
    read(key, &fields.get_item(key)?)
}

/// The `moments` argument: None or "8bit".
pub fn moments(value: &Bound<PyAny>) -> PyResult<Moments> {
    if value.is_none() { Ok(Moments::Full) } else { choice("moments", value) }
}

impl Argument for Schedule {
    fn read(_: &str, fields: &Bound<PyAny>) -> PyResult<Self> {
        Ok(Self {
            warmup_steps: item(fields, "warmup_steps")?,
            decay: choice("decay", &fields.get_item("decay")?)?,
            total_steps: item(fields, "total_steps")?,
            final_factor: item(fields, "final_factor")?,
        })
    }
}

/// Reads `Settings` or `Overrides`, which have the same fields.
macro_rules! settings {
    ($type:ident, $fields:expr) => {
        $type {
            learning_rate: item($fields, "learning_rate")?,
            weight_decay: item($fields, "weight_decay")?,
            beta1: item($fields, "beta1")?,
            beta2: item($fields, "beta2")?,
            eps: item($fields, "eps")?,
            maximize: item($fields, "maximize")?,
        }
    };
}

/// From nested dicts in the shape of their JSON.
fn options(fields: &Bound<PyAny>) -> PyResult<Options> {
    let group = |group: PyResult<Bound<PyAny>>| {
        let (overrides, group) =
            group.and_then(|group| Ok((group.get_item("overrides")?, group)))?;
        Ok(Group {
            overrides: settings!(Overrides, &overrides),
            amsgrad: item(&group, "amsgrad")?,
            moments: moments(&group.get_item("moments")?)?,
        })
    };
    let base = fields.get_item("settings")?;
    Ok(Options {
        settings: settings!(Settings, &base),
        groups: fields.get_item("groups")?.try_iter()?.map(group).collect::<PyResult<_>>()?,
        schedule: item(fields, "schedule")?,
        max_grad_norm: item(fields, "max_grad_norm")?,
        check_finite: item(fields, "check_finite")?,
    })
}

/// Validates a schedule and, given a step, returns its factor.
#[pyfunction]
pub fn schedule_factor(schedule: &Bound<PyAny>, step: &Bound<PyAny>) -> PyResult<Option<f64>> {
    let schedule: Schedule = read("schedule", schedule)?;
    schedule.validate().or_raise()?;
    read::<Option<u64>>("step", step)?.map(|step| schedule.factor(step).or_raise()).transpose()
}

/// Waits for its turn without holding the GIL.
pub fn lock<'a, T>(py: Python, mutex: &'a Mutex<T>) -> PyResult<MutexGuard<'a, T>> {
    mutex
        .lock_py_attached(py)
        .map_err(|_| PyRuntimeError::new_err("an earlier call failed inside ferrostep"))
}

/// A tensor's name, safetensors dtype, shape and bytes.
type Entry<Data> = (String, String, Vec<usize>, Data);

#[pyclass(frozen, module = "ferrostep._core")]
pub struct Optimizer {
    params: Vec<Py<PyAny>>,
    inner: Mutex<AdamW>,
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
        Plan::check_apart(&views, &label).or_raise()?;
        let inner = Mutex::new(AdamW::new(parameters, options(settings)?).or_raise()?);
        Ok(Self { params: params.into_iter().map(|param| param.0.unbind()).collect(), inner })
    }

    fn step(&self, py: Python, grads: &Bound<PyList>) -> PyResult<Option<f64>> {
        // Our own references keep the gradients alive while the GIL is released.
        let grads = grads.iter().map(arrays::readable).collect::<PyResult<Vec<_>>>()?;
        if grads.len() != self.params.len() {
            return Err(PyValueError::new_err(format!(
                "there are {} gradients for {} parameters",
                grads.len(),
                self.params.len()
            )));
        }
        let optimizer = &mut *lock(py, &self.inner)?;
        optimizer.begin();
        for (index, (param, grad)) in
            self.params.iter().zip(&grads).enumerate().filter(|(_, pair)| !pair.1.is_none())
        {
            let param = arrays::view(param.bind(py), true, || optimizer.label(index))?;
            let grad = arrays::view(grad, false, || {
                format!("the gradient of {}", optimizer.label(index))
            })?;
            optimizer.add(index, param, grad).or_raise()?;
        }
        // SAFETY: `self.params` and `grads` hold the arrays, and the parameters are writable.
        detach_if(py, optimizer.is_long(), || unsafe { optimizer.finish() }).or_raise()
    }

    /// As JSON.
    fn options(&self, py: Python) -> PyResult<String> {
        Ok(serde_json::to_string(lock(py, &self.inner)?.options()).expect("plain data serializes"))
    }

    fn set_options(&self, py: Python, fields: &Bound<PyAny>) -> PyResult<()> {
        let options = options(fields)?;
        lock(py, &self.inner)?.set_options(options).or_raise()
    }

    /// One of the five numbers of the base settings, which a loop may set at every step.
    fn setting(&self, py: Python, name: &str) -> PyResult<f64> {
        lock(py, &self.inner)?
            .options()
            .settings
            .clone()
            .number(name)
            .map(|value| *value)
            .or_raise()
    }

    fn set_setting(&self, py: Python, name: &str, value: &Bound<PyAny>) -> PyResult<()> {
        let value = read(name, value)?;
        let mut optimizer = lock(py, &self.inner)?;
        let mut options = optimizer.options().clone();
        *options.settings.number(name).or_raise()? = value;
        optimizer.set_options(options).or_raise()
    }

    fn steps(&self, py: Python) -> PyResult<u64> {
        Ok(lock(py, &self.inner)?.steps())
    }

    fn state_bytes(&self, py: Python) -> PyResult<usize> {
        Ok(lock(py, &self.inner)?.state_bytes())
    }

    /// The format's version, the JSON description, and a copy of the tensors with each one's place in it.
    #[allow(clippy::type_complexity)]
    fn state<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(u64, String, Vector<'py, u8>, Vec<Entry<[usize; 2]>>)> {
        let optimizer = lock(py, &self.inner)?;
        let Archive { format, content, tensors } = optimizer.archive();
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
        lock(py, &self.inner)?.restore(&archive).or_raise()
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let optimizer = &*lock(py, &self.inner)?;
        py.detach(|| optimizer.archive().save(&path)).or_raise()
    }

    fn load(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let optimizer = &mut *lock(py, &self.inner)?;
        py.detach(|| {
            storage::parse_file(&path, |bytes| optimizer.restore(&Archive::from_bytes(bytes)?))
        })
        .or_raise()
    }
}
