//! The step over torch's tensors, whose state lives in the torch optimizer's own dict.

use ferrostep_core::adamw::{Entry, Gradient, Guards, Step};
use ferrostep_core::runtime::openmp::OpenMp;
use ferrostep_core::runtime::pool::Host;
use ferrostep_core::runtime::{self, pool};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use super::torch_groups::Group;
use super::torch_state::{Counter, State, StateLayout};
use super::torch_tensors::{Held, Torch};
use crate::arguments::read;
use crate::errors::{OrRaise, from_python};
use crate::locks::Lock;

type Object<'py> = Bound<'py, PyAny>;

/// A parameter as Python is told of it: its number, itself, and its group.
type Listed<'py> = (usize, Object<'py>, Bound<'py, PyDict>);

/// A plain parameter, its gradient's values and its state. For rows, also their numbers and depth.
#[derive(FromPyObject)]
struct Plain<'py>(Object<'py>, Object<'py>, Option<(Object<'py>, usize)>, Bound<'py, PyDict>);

/// Everything that one parameter's update reads and writes.
struct Taken<'py> {
    param: Held<'py>,
    values: Held<'py>,
    rows: Option<(Held<'py>, usize)>,
    state: State<'py>,
}

#[pyclass(frozen, module = "ferrostep._core")]
pub struct TorchKernel {
    pub(super) torch: Torch,
    openmp: Option<OpenMp>,
    get_num_threads: Py<PyAny>,
    is_sparse_adam: bool,
    step: Lock<Step>,
}

impl TorchKernel {
    /// Asking for the count also applies `torch.set_num_threads` to a thread that is new to torch.
    pub(super) fn host(&self, py: Python) -> PyResult<Host> {
        Ok(Host { openmp: self.openmp, threads: self.get_num_threads.call0(py)?.extract(py)? })
    }

    /// The parameter's own tensors, if they look plain.
    fn as_is<'py>(
        &self,
        param: &Object<'py>,
        grad: Object<'py>,
        state: Option<Object<'py>>,
    ) -> PyResult<Option<Plain<'py>>> {
        let (py, torch) = (param.py(), &self.torch);
        if !torch.is_plain(param) || !torch.is_plain(&grad) {
            return Ok(None);
        }
        let Some(Ok(state)) = state.map(Bound::cast_into) else { return Ok(None) };
        let layout = grad.getattr(intern!(py, "layout"))?;
        let (values, rows) = if layout.is(&torch.strided) && !self.is_sparse_adam {
            (grad, None)
        } else if layout.is(&torch.sparse_coo)
            && param.getattr(intern!(py, "layout"))?.is(&torch.strided)
            && grad.call_method0(intern!(py, "sparse_dim"))?.extract::<usize>()? == 1
        {
            let index = grad.call_method0(intern!(py, "_indices"))?;
            (grad.call_method0(intern!(py, "_values"))?, Some((index, 1)))
        } else {
            return Ok(None);
        };
        let is_usual = param.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && !torch.is_negated(param)?
            && !torch.is_negated(&values)?;
        Ok(is_usual.then(|| Plain(param.clone(), values, rows, state)))
    }

    fn take<'py>(
        &self,
        Plain(param, values, rows, state): Plain<'py>,
    ) -> PyResult<Option<Taken<'py>>> {
        let Some(state) = State::hold(&self.torch, state)? else { return Ok(None) };
        let rows = rows.map(|(index, depth)| self.torch.hold(index).map(|index| (index, depth)));
        let (param, values) = (self.torch.hold_storage(param)?, self.torch.hold(values)?);
        Ok(Some(Taken { param, values, rows: rows.transpose()?, state }))
    }

    /// Runs no Python code, so its errors are only ever about the tensors.
    fn add<'a, 'py>(
        &self,
        step: &mut Step,
        id: usize,
        group: &Group,
        taken: &'a Taken<'py>,
    ) -> PyResult<Counter<'a, 'py>> {
        let torch = &self.torch;
        let (param, values) = (torch.describe(&taken.param)?, torch.describe(&taken.values)?);
        let grad = match &taken.rows {
            None => Gradient::Dense(values),
            Some((index, depth)) => {
                Gradient::Rows { index: torch.describe(index)?.view, values, depth: *depth }
            }
        };
        let layout = group.layout(param.view.dtype);
        let (count, counter) = taken.state.next_count(torch, layout)?;
        let Group { rule, settings, .. } = *group;
        let entry = Entry { id, param, grad, layout, rule, settings, count };
        let added =
            step.add(entry, |array| taken.state.get(torch, array.field).map_err(from_python));
        added.map_err(|error| error.within(name(id))).or_raise().map(|()| counter)
    }
}

fn name(id: usize) -> String {
    format!("parameter {id}")
}

fn guards(max_grad_norm: &Bound<PyAny>) -> PyResult<Guards> {
    let max_grad_norm = read("max_grad_norm", max_grad_norm)?;
    let guards = Guards { check_finite: false, max_grad_norm, known_norm: None, loss_scale: 1.0 };
    guards.validate().or_raise().map(|()| guards)
}

fn not_plain() -> PyErr {
    PyTypeError::new_err("the state must hold plain tensors")
}

#[pymethods]
impl TorchKernel {
    /// `openmp` holds the addresses of `GOMP_parallel` and `omp_get_thread_num` in torch's runtime.
    #[new]
    fn new(py: Python, openmp: Option<(usize, usize)>, is_sparse_adam: bool) -> PyResult<Self> {
        runtime::check_environment().or_raise()?;
        pool::watch_for_fork();
        let module = py.import("torch")?;
        Ok(Self {
            torch: Torch::new(&module)?,
            // SAFETY: `ferrostep.torch` looks these up in torch, which is never unloaded.
            openmp: openmp
                .map(|(parallel, thread_num)| unsafe { OpenMp::new(parallel, thread_num) }),
            get_num_threads: module.getattr("get_num_threads")?.unbind(),
            is_sparse_adam,
            step: Lock::default(),
        })
    }

    /// The factor that clips gradients of this norm. Refuses a limit that makes no sense.
    #[staticmethod]
    fn clip_scale(max_grad_norm: &Bound<PyAny>, norm: Option<f64>) -> PyResult<f64> {
        Ok(guards(max_grad_norm)?.scale(norm))
    }

    /// Whether the kernel, and not only torch, can step with a group's settings.
    fn takes<'py>(
        &self,
        group: &Bound<'py, PyDict>,
        defaults: &Bound<'py, PyDict>,
    ) -> PyResult<bool> {
        Ok(Group::read(group, defaults, self.is_sparse_adam)?.is_some())
    }

    /// Returns the parameters that it cannot take as they are. If there are none, it has stepped,
    /// and also returns the parameters that changed and, when clipping, the gradients' norm.
    ///
    /// `stand_ins` has, by number, what to take in a parameter's place, or None to leave it out.
    #[allow(clippy::type_complexity, clippy::too_many_arguments)]
    fn step<'py>(
        &self,
        groups: Vec<Bound<'py, PyDict>>,
        defaults: &Bound<'py, PyDict>,
        states: &Bound<'py, PyDict>,
        stand_ins: &Bound<'py, PyDict>,
        max_grad_norm: &Bound<'py, PyAny>,
        known_norm: Option<f64>,
        loss_scale: f64,
    ) -> PyResult<(Vec<Listed<'py>>, Bound<'py, PyList>, Option<f64>)> {
        let py = states.py();
        let guards = Guards { known_norm, loss_scale, ..guards(max_grad_norm)? };
        let host = self.host(py)?;
        let (mut ready, mut unusual, mut ids) = (Vec::new(), Vec::new(), 0..);
        // The states are usually in the parameters' order, and hashing a tensor runs Python code.
        let mut in_order = states.iter().collect::<Vec<_>>().into_iter().peekable();
        for fields in &groups {
            let group = Group::read(fields, defaults, self.is_sparse_adam)?;
            let params = fields.as_any().get_item(intern!(py, "params"))?;
            for (param, id) in params.try_iter()?.zip(&mut ids) {
                let param = param?;
                let state = in_order.next_if(|(key, _)| key.is(&param)).map(|(_, state)| state);
                let stand_in = if stand_ins.is_empty() { None } else { stand_ins.get_item(id)? };
                let plain = match &stand_in {
                    Some(given) if given.is_none() => continue,
                    Some(given) => Some(given.extract()?),
                    None => match param.getattr(intern!(py, "grad"))? {
                        grad if grad.is_none() => continue,
                        _ if group.is_none() => None,
                        grad if state.is_some() => self.as_is(&param, grad, state)?,
                        grad => self.as_is(&param, grad, states.get_item(&param)?)?,
                    },
                };
                let taken = plain.map(|plain| self.take(plain)).transpose()?.flatten();
                match group.zip(taken) {
                    Some((group, taken)) => {
                        ready.push((id, param, fields, group, taken, stand_in.is_some()))
                    }
                    None if stand_in.is_some() => return Err(not_plain()),
                    None => unusual.push((id, param, fields.clone())),
                }
            }
        }

        // From here until the counts are set, no Python code runs and the GIL is kept.
        let step = &mut *self.step.lock(py)?;
        step.clear();
        let mut counters = Vec::with_capacity(ready.len());
        for (id, param, fields, group, taken, is_stand_in) in &ready {
            match self.add(step, *id, group, taken) {
                Ok(counter) => counters.push(counter),
                Err(error) if *is_stand_in && error.is_instance_of::<PyRuntimeError>(py) => {
                    return Err(PyRuntimeError::new_err(format!(
                        "{}: {}",
                        name(*id),
                        error.value(py)
                    )));
                }
                Err(error) if *is_stand_in => return Err(error),
                // Python either mends the cause, or hands it back as a stand-in to be raised.
                Err(_) => unusual.push((*id, param.clone(), (*fields).clone())),
            }
        }
        if !unusual.is_empty() {
            return Ok((unusual, PyList::empty(py), None));
        }
        step.check_overlap(true, &name).or_raise()?;
        // SAFETY: `ready` holds every tensor, and the overlap has just been checked.
        let norm = host.lend(|| unsafe { step.run(guards, &name) }).or_raise()?;
        for (counter, (_, count)) in counters.iter().zip(step.counts()) {
            // SAFETY: `ready` holds the states.
            unsafe { counter.set(count) }?;
        }
        step.clear();
        Ok((unusual, PyList::new(py, ready.iter().map(|entry| &entry.1))?, norm))
    }

    /// Writes the arrays of `target`, which are new, from those of `saved` or with zeros.
    fn fill_state<'py>(
        &self,
        layout: &StateLayout,
        target: Bound<'py, PyDict>,
        saved: Option<Bound<'py, PyDict>>,
        param: Option<Object<'py>>,
    ) -> PyResult<()> {
        let host = self.host(target.py())?;
        let hold = |state| State::hold(&self.torch, state)?.ok_or_else(not_plain);
        let (target, saved) = (hold(target)?, saved.map(hold).transpose()?);
        let param = param.map(|param| self.torch.hold_storage(param)).transpose()?;
        host.lend(|| layout.fill(&self.torch, &target, saved.as_ref(), param.as_ref()))
    }

    fn sum_of_squares(&self, py: Python, tensors: Vec<Bound<PyAny>>) -> PyResult<f64> {
        let host = self.host(py)?;
        let held = tensors.into_iter().map(|tensor| self.torch.hold(tensor));
        let held = held.collect::<PyResult<Vec<_>>>()?;
        let views = held.iter().map(|held| Ok(self.torch.describe(held)?.view));
        let views = views.collect::<PyResult<Vec<_>>>()?;
        // SAFETY: `held` holds them.
        host.lend(|| unsafe { Step::sum_of_squares(&views) }).or_raise()
    }
}
