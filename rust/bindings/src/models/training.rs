//! Connects the training loop to Python's callbacks, signals and process group.

use std::path::PathBuf;

use ferrostep_core::Result;
use ferrostep_core::models;
use ferrostep_core::train::{self as core, History, Observer, Peers, Request};
use numpy::{PyArray1, PyArrayMethods};
use pyo3::exceptions::{PyRuntimeError, PyStopIteration};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::model::Model;
use crate::arguments::{choice, read};
use crate::errors::{OrRaise, Throttle, from_python};
use crate::examples::Examples;
use crate::records::{BatchConfig, TrainingConfig};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Arguments<'py> {
    data: Bound<'py, Examples>,
    validation: Option<Bound<'py, Examples>>,
    config: Bound<'py, TrainingConfig>,
    batching: Option<Bound<'py, BatchConfig>>,
    sampling: Bound<'py, PyAny>,
    schedule: Bound<'py, PyAny>,
    max_grad_norm: Bound<'py, PyAny>,
    checkpoint: Option<PathBuf>,
    /// Called with the steps done, their total, and the last epoch's loss.
    on_step: Option<Py<PyAny>>,
    /// Called with the epoch's number, loss and validation loss.
    on_epoch: Option<Py<PyAny>>,
    /// The rank, the world size, and an object with `sum` and `exchange` methods.
    peers: Option<(usize, usize, Py<PyAny>)>,
    sharded: bool,
}

struct Watcher<'a> {
    model: &'a Model,
    throttle: Throttle,
    on_step: Option<Py<PyAny>>,
    on_epoch: Option<Py<PyAny>>,
}

impl Observer for Watcher<'_> {
    fn poll(&self) -> Result<()> {
        self.throttle.visit(|_| Ok(()))
    }

    fn on_step(&self, done: u64, total: u64, history: &History) -> Result<()> {
        let show = |py: Python| {
            self.on_step
                .iter()
                .try_for_each(|hook| hook.call1(py, (done, total, history.loss.last())).map(drop))
        };
        if done == total {
            Python::attach(show).map_err(from_python)
        } else {
            self.throttle.visit(show)
        }
    }

    fn on_epoch(&self, model: &models::Model, history: &History) -> Result<bool> {
        let Some(hook) = &self.on_epoch else { return Ok(true) };
        self.model.publish(model.clone());
        Python::attach(|py| {
            match hook.call1(
                py,
                (history.loss.len(), history.loss.last(), history.validation_loss.last()),
            ) {
                Err(error) if error.is_instance_of::<PyStopIteration>(py) => Ok(false),
                other => other.map(|_| true).map_err(from_python),
            }
        })
    }
}

struct Group {
    rank: usize,
    world_size: usize,
    transport: Py<PyAny>,
}

impl Peers for Group {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn sum(&self, values: &mut [f32]) -> Result<()> {
        // A copy, because a transport that fails may still hold the array.
        let summed = Python::attach(|py| -> PyResult<()> {
            let array = PyArray1::from_slice(py, values);
            self.transport.call_method1(py, "sum", (&array,))?;
            values.copy_from_slice(array.try_readonly()?.as_slice()?);
            Ok(())
        });
        summed.map_err(from_python)
    }

    fn exchange(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let all = Python::attach(|py| {
            self.transport.call_method1(py, "exchange", (bytes,))?.extract::<Vec<PyBackedBytes>>(py)
        });
        Ok(all.map_err(from_python)?.iter().map(|bytes| bytes.to_vec()).collect())
    }
}

pub fn train(py: Python, model: &Model, arguments: Arguments) -> PyResult<String> {
    let Arguments {
        data,
        validation,
        config,
        batching,
        checkpoint,
        on_step,
        on_epoch,
        peers,
        sharded,
        ..
    } = arguments;
    let origin = &mut *model
        .origin
        .try_lock()
        .map_err(|_| PyRuntimeError::new_err("the model is already being trained"))?;
    let group = peers.map(|(rank, world_size, transport)| Group { rank, world_size, transport });
    let request = Request {
        validation: validation.as_ref().map(|examples| &examples.get().set),
        batching: batching.map(|config| config.get().0.clone()),
        sampling: choice("sampling", &arguments.sampling)?,
        schedule: read("schedule", &arguments.schedule)?,
        max_grad_norm: read("max_grad_norm", &arguments.max_grad_norm)?,
        checkpoint: checkpoint.as_deref(),
        origin: origin.clone(),
        peers: group.as_ref().map(|group| group as &dyn Peers),
        is_sharded: sharded,
        ..Request::new(&data.get().set, config.get().0.clone())
    };
    let watcher = Watcher { model, throttle: Throttle::new(), on_step, on_epoch };
    let outcome = py.detach(|| {
        let mut trained = models::Model::clone(&model.current());
        let outcome = core::train(&mut trained, &request, &watcher);
        model.publish(trained);
        outcome
    });
    *origin = outcome.origin;
    Ok(serde_json::to_string(&outcome.history.or_raise()?).expect("plain data serializes"))
}
