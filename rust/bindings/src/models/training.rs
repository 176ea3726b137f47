//! Connects the training loop to Python's callbacks and signals.

use std::path::PathBuf;

use ferrostep_core::Result;
use ferrostep_core::data::ExampleSet;
use ferrostep_core::models;
use ferrostep_core::train::{self as core, Choose, History, Observer, Request};
use pyo3::exceptions::{PyStopIteration, PyValueError};
use pyo3::prelude::*;

use super::group::Group;
use super::shared::Shared;
use crate::arguments::{choice, read};
use crate::errors::{OrRaise, Throttle, from_python};
use crate::examples::Examples;
use crate::records::{BatchConfig, TrainingConfig};

/// How to train, whatever the data.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings<'py> {
    config: Bound<'py, TrainingConfig>,
    batching: Option<Bound<'py, BatchConfig>>,
    choose: Bound<'py, PyAny>,
    sampling: Bound<'py, PyAny>,
    schedule: Bound<'py, PyAny>,
    max_grad_norm: Bound<'py, PyAny>,
}

impl Settings<'_> {
    pub fn request<'a>(&self, data: &'a ExampleSet) -> PyResult<Request<'a>> {
        let mut choose = Choose::default();
        for name in read::<Vec<String>>("choose", &self.choose)? {
            match &*name {
                "num_epochs" => choose.num_epochs = true,
                "learning_rate" => choose.learning_rate = true,
                "batch_size" => choose.batch_size = true,
                _ => {
                    return Err(PyValueError::new_err(format!(
                        "choose takes num_epochs, learning_rate and batch_size, got {name:?}"
                    )));
                }
            }
        }
        Ok(Request {
            batching: self.batching.as_ref().map(|config| config.get().0.clone()),
            choose,
            sampling: choice("sampling", &self.sampling)?,
            schedule: read("schedule", &self.schedule)?,
            max_grad_norm: read("max_grad_norm", &self.max_grad_norm)?,
            ..Request::new(data, self.config.get().0.clone())
        })
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Arguments<'py> {
    settings: Settings<'py>,
    data: Bound<'py, Examples>,
    validation: Option<Bound<'py, Examples>>,
    checkpoint: Option<PathBuf>,
    /// Called with the steps done, their total, and the last epoch's loss.
    on_step: Option<Py<PyAny>>,
    /// Called with the epoch's number, loss and validation loss.
    on_epoch: Option<Py<PyAny>>,
    peers: Option<Group>,
    sharded: bool,
}

struct Watcher<'a> {
    shared: &'a Shared,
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
        self.shared.publish_trained(model.try_clone()?);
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

pub fn train(py: Python, shared: &Shared, arguments: Arguments) -> PyResult<String> {
    let Arguments { settings, data, validation, checkpoint, on_step, on_epoch, peers, sharded } =
        arguments;
    let mut request = Request {
        validation: validation.as_ref().map(|examples| &examples.get().set),
        checkpoint: checkpoint.as_deref(),
        peers: Group::peers(&peers),
        is_sharded: sharded,
        ..settings.request(&data.get().set)?
    };
    let watcher = Watcher { shared, throttle: Throttle::new(), on_step, on_epoch };
    let history = py.detach(|| {
        let mut origin = shared.begin_training()?;
        request.origin.clone_from(&origin);
        let (trained, outcome) = core::trained(&shared.current(), &request, &watcher);
        trained.into_iter().for_each(|model| shared.publish_trained(model));
        *origin = outcome.origin;
        outcome.history
    });
    Ok(serde_json::to_string(&history.or_raise()?).expect("plain data serializes"))
}
