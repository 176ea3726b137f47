//! The step over torch's tensors, whose state lives in the torch optimizer's own dict.

use std::sync::Mutex;

use ferrostep_core::adamw::{
    Dtype, Guards, Moments, Plan, Settings, Slot, StateField, View, compact,
};
use ferrostep_core::runtime::{self, openmp::OpenMp};
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyType};

use super::dlpack::Exchange;
use super::numpy_class::{lock, moments};
use crate::arguments::read;
use crate::arrays::Vector;
use crate::errors::{OrRaise, detach_if, from_python, wrong_type};

/// The name, dtype and (where it is not the parameter's) shape of each array of a parameter's state.
#[pyfunction]
#[allow(clippy::type_complexity)]
pub fn state_layout(
    dtype: &str,
    len: usize,
    kind: &Bound<PyAny>,
    amsgrad: bool,
) -> PyResult<Vec<(&'static str, &'static str, Option<[usize; 2]>)>> {
    let dtype: Dtype = dtype.parse().or_raise()?;
    let describe =
        |field: StateField| (field.name(), field.dtype(dtype).name(), field.own_shape(len));
    Ok(StateField::needed(dtype, moments(kind)?, amsgrad).map(describe).collect())
}

#[pyfunction]
pub fn compress_moments<'py>(
    py: Python<'py>,
    first: PyReadonlyArray1<f32>,
    second: PyReadonlyArray1<f32>,
) -> PyResult<(Vector<'py, i8>, Vector<'py, u8>, Vector<'py, f32>)> {
    let (first, second, scales) = compact::compress(first.as_slice()?, second.as_slice()?);
    Ok((
        PyArray1::from_vec(py, first),
        PyArray1::from_vec(py, second),
        PyArray1::from_vec(py, scales),
    ))
}

#[pyfunction]
pub fn expand_moments<'py>(
    py: Python<'py>,
    first: PyReadonlyArray1<i8>,
    second: PyReadonlyArray1<u8>,
    scales: PyReadonlyArray1<f32>,
) -> PyResult<(Vector<'py, f32>, Vector<'py, f32>)> {
    let (first, second) =
        compact::expand(first.as_slice()?, second.as_slice()?, scales.as_slice()?);
    Ok((PyArray1::from_vec(py, first), PyArray1::from_vec(py, second)))
}

/// A parameter group's settings.
#[derive(Clone, Copy)]
struct Group {
    settings: Settings,
    layout: (Moments, bool),
}

impl Group {
    fn read(group: &Bound<PyDict>) -> PyResult<Self> {
        let (py, group) = (group.py(), group.as_any());
        let betas = group.get_item(intern!(py, "betas"))?;
        let settings = Settings {
            learning_rate: read("lr", &group.get_item(intern!(py, "lr"))?)?,
            weight_decay: read("weight_decay", &group.get_item(intern!(py, "weight_decay"))?)?,
            beta1: read("betas[0]", &betas.get_item(0)?)?,
            beta2: read("betas[1]", &betas.get_item(1)?)?,
            eps: read("eps", &group.get_item(intern!(py, "eps"))?)?,
            maximize: group.get_item(intern!(py, "maximize"))?.is_truthy()?,
        };
        settings.validate().or_raise()?;
        let amsgrad = group.get_item(intern!(py, "amsgrad"))?.is_truthy()?;
        Ok(Self { settings, layout: (moments(&group.get_item(intern!(py, "moments"))?)?, amsgrad) })
    }
}

#[pyclass(frozen, module = "ferrostep._core")]
pub struct TorchKernel {
    exchange: Exchange,
    /// Tensor and Parameter. A subclass may mean anything by its memory, so it goes through Python.
    plain_types: [Py<PyType>; 2],
    openmp: Option<OpenMp>,
    keys: Vec<(StateField, Py<PyString>)>,
    plan: Mutex<Plan>,
}

impl TorchKernel {
    fn view<'a>(&self, tensor: &'a Bound<PyAny>) -> PyResult<(View, &'a [i64])> {
        if !self.plain_types.iter().any(|plain| plain.as_ptr() == tensor.get_type_ptr().cast()) {
            return Err(wrong_type("a parameter, gradient or state", "a plain tensor", tensor));
        }
        // SAFETY: both plain types are tensors.
        unsafe { self.exchange.view(tensor) }
    }

    /// The slot, and the parameter's step counter. `held` gets the tensors that they refer to.
    fn slot<'py>(
        &self,
        id: usize,
        group: Group,
        [param, grad, state]: [&Bound<'py, PyAny>; 3],
        held: &mut Vec<Bound<'py, PyAny>>,
    ) -> PyResult<(Slot, View)> {
        let py = param.py();
        if grad.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Err(PyTypeError::new_err("the gradient is a negated view"));
        }
        let count = state.get_item(intern!(py, "step"))?;
        let ((param_view, shape), (grad_view, grad_shape), (counter, _)) =
            (self.view(param)?, self.view(grad)?, self.view(&count)?);
        if shape != grad_shape {
            return Err(PyValueError::new_err(format!(
                "parameter {id} has shape {shape:?} but its gradient has shape {grad_shape:?}"
            )));
        }
        // SAFETY: `count` is alive.
        let step = unsafe { counter.read_count() }.or_raise()?.saturating_add(1);
        held.extend([param.clone(), grad.clone(), count]);
        let fetch = |field: StateField| {
            let key = &self
                .keys
                .iter()
                .find(|(known, _)| *known == field)
                .expect("every field has a key")
                .1;
            let tensor = state.get_item(key)?;
            let (view, state_shape) = self.view(&tensor)?;
            if field != StateField::Scales && state_shape != shape {
                return Err(PyValueError::new_err(format!(
                    "parameter {id} has shape {shape:?} but its state has shape {state_shape:?}"
                )));
            }
            held.push(tensor);
            Ok(view)
        };
        let (mut fetch, tensors) = (fetch, (param_view, grad_view));
        let slot = Slot::new(id, tensors, group.layout, (group.settings, step), |field| {
            fetch(field).map_err(from_python)
        });
        Ok((slot.map_err(|error| error.within(format!("parameter {id}"))).or_raise()?, counter))
    }
}

#[pymethods]
impl TorchKernel {
    /// `openmp` holds the addresses of `GOMP_parallel` and `omp_get_thread_num` in torch's runtime.
    #[new]
    fn new(py: Python, openmp: Option<(usize, usize)>) -> PyResult<Self> {
        runtime::check_environment().or_raise()?;
        let tensor = py.import("torch")?.getattr("Tensor")?;
        let parameter = py.import("torch.nn")?.getattr("Parameter")?;
        Ok(Self {
            exchange: Exchange::of(&tensor)?,
            plain_types: [tensor.cast_into()?.unbind(), parameter.cast_into()?.unbind()],
            // SAFETY: `ferrostep.torch` looks these up in torch, which is never unloaded.
            openmp: openmp
                .map(|(parallel, thread_num)| unsafe { OpenMp::new(parallel, thread_num) }),
            keys: StateField::ALL
                .iter()
                .map(|&field| (field, PyString::intern(py, field.name()).unbind()))
                .collect(),
            plan: Mutex::default(),
        })
    }

    /// Refuses a group whose settings make no sense.
    #[staticmethod]
    fn check_group(group: &Bound<PyDict>) -> PyResult<()> {
        let max_grad_norm = read("max_grad_norm", &group.as_any().get_item("max_grad_norm")?)?;
        Guards { check_finite: false, max_grad_norm, known_norm: None }.validate().or_raise()?;
        Group::read(group).map(drop)
    }

    /// Returns the gradients' norm when clipping, and the parameters that changed.
    ///
    /// For anything unusual, `prepare(param, group)` gives a plain parameter, gradient and state dict,
    /// or raises the error that explains why it cannot.
    fn step<'py>(
        &self,
        groups: Vec<Bound<'py, PyDict>>,
        states: &Bound<'py, PyDict>,
        prepare: &Bound<'py, PyAny>,
        max_grad_norm: Option<f64>,
        known_norm: Option<f64>,
    ) -> PyResult<(Option<f64>, Bound<'py, PyList>)> {
        let py = states.py();
        let guards = Guards { check_finite: false, max_grad_norm, known_norm };
        guards.validate().or_raise()?;
        let plan = &mut *lock(py, &self.plan)?;
        plan.slots.clear();
        let (mut held, mut counters, changed, mut ids) =
            (Vec::new(), Vec::new(), PyList::empty(py), 0..);
        for fields in &groups {
            let group = Group::read(fields)?;
            for (param, id) in
                fields.as_any().get_item(intern!(py, "params"))?.try_iter()?.zip(&mut ids)
            {
                let (grad, param) =
                    param.and_then(|param| Ok((param.getattr(intern!(py, "grad"))?, param)))?;
                if grad.is_none() {
                    continue;
                }
                let direct = states.get_item(&param)?.and_then(|state| {
                    self.slot(id, group, [&param, &grad, &state], &mut held).ok()
                });
                let (slot, counter) = match direct {
                    Some(ready) => ready,
                    None => self.slot(
                        id,
                        group,
                        prepare.call1((&param, fields))?.extract::<[Bound<PyAny>; 3]>()?.each_ref(),
                        &mut held,
                    )?,
                };
                counters.push((counter, slot.step()));
                plan.slots.push(slot);
                changed.append(param)?;
            }
        }
        let name = |id| format!("parameter {id}");
        plan.check_slots(true, &name).or_raise()?;
        // SAFETY: `held` keeps every tensor alive, and the slots have just been checked.
        let (is_long, run) = (plan.is_long(), || unsafe { plan.run(guards, &name) });
        let norm = detach_if(py, is_long, || OpenMp::lend(self.openmp, run)).or_raise()?;
        // SAFETY: `held` keeps the counters alive, and `read_count` accepted them.
        counters.iter().for_each(|(counter, step)| unsafe { counter.write_count(*step) });
        Ok((norm, changed))
    }

    fn sum_of_squares(&self, py: Python, tensors: Vec<Bound<PyAny>>) -> PyResult<f64> {
        let views =
            tensors.iter().map(|tensor| Ok(self.view(tensor)?.0)).collect::<PyResult<Vec<_>>>()?;
        // SAFETY: `tensors` keeps them alive.
        py.detach(|| OpenMp::lend(self.openmp, || unsafe { Plan::sum_of_squares(&views) }))
            .or_raise()
    }
}
