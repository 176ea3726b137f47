//! The engine behind the three model classes.

use std::path::PathBuf;
use std::sync::Arc;

use ferrostep_core::data::{Builder, ExampleSet};
use ferrostep_core::models::{self as core, Router, Scorer, Tokenizer};
use ferrostep_core::runtime::memory;
use ferrostep_core::train::Learner;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use super::group::Group;
use super::rows::{Rows, matrix};
use super::shared::Shared;
use super::training;
use crate::arguments::{choice, read};
use crate::arrays;
use crate::errors::{OrRaise, from_python, interruptibly};
use crate::examples::Examples;
use crate::records::{TrainingConfig, TrainingExample};

/// An update of fewer weights × rows than this keeps the GIL.
const LONG_UPDATE: usize = 1 << 17;

#[pyclass(frozen, module = "ferrostep._core")]
pub struct Model(Shared);

impl From<core::Model> for Model {
    fn from(model: core::Model) -> Self {
        Self(Shared::new((model, Learner::default())))
    }
}

/// What [`Rows::run`] asks about a model.
fn reading(model: &core::Model) -> (ferrostep_core::data::VectorField, usize) {
    (model.features(), model.network().array_len(0) / model.shape().0.max(1))
}

fn copy<'py>(py: Python<'py>, values: &[f32], shape: &[usize]) -> PyResult<Bound<'py, PyAny>> {
    let mut copy = Vec::new();
    memory::reserve(&mut copy, values.len()).or_raise()?;
    copy.extend_from_slice(values);
    arrays::owned(py, copy, shape)
}

/// Binds the model's variant, or returns an error.
macro_rules! expect {
    ($model:expr, $variant:ident) => {
        match &*$model {
            core::Model::$variant(model) => model,
            other => return Err(PyTypeError::new_err(format!("a {} cannot do this", other.kind()))),
        }
    };
}

impl Model {
    fn current(&self) -> Arc<core::Model> {
        self.0.current()
    }
}

#[pymethods]
impl Model {
    #[staticmethod]
    fn tokenizer(
        input_dim: &Bound<PyAny>,
        embed_dim: &Bound<PyAny>,
        seed: &Bound<PyAny>,
    ) -> PyResult<Self> {
        let model = Tokenizer::new(
            read("input_dim", input_dim)?,
            read("embed_dim", embed_dim)?,
            read("seed", seed)?,
        );
        Ok(core::Model::Tokenizer(model.or_raise()?).into())
    }

    #[staticmethod]
    fn tokenizer_from(
        encoder: &Bound<PyAny>,
        decoder: &Bound<PyAny>,
        seed: &Bound<PyAny>,
    ) -> PyResult<Self> {
        let (encoder, decoder) =
            (arrays::float32("encoder", encoder)?, arrays::float32("decoder", decoder)?);
        let (encoder, decoder) = (matrix("encoder", &encoder)?, matrix("decoder", &decoder)?);
        let model = Tokenizer::from_weights(encoder, decoder, read("seed", seed)?);
        Ok(core::Model::Tokenizer(model.or_raise()?).into())
    }

    #[staticmethod]
    fn layered(
        is_router: bool,
        seed: &Bound<PyAny>,
        features: &Bound<PyAny>,
        hidden: &Bound<PyAny>,
    ) -> PyResult<Self> {
        let (seed, features) = (read("seed", seed)?, choice("features", features)?);
        let hidden: Vec<usize> = read("hidden", hidden)?;
        let model = match is_router {
            true => Router::new(seed, features, &hidden).map(core::Model::Router),
            false => Scorer::new(seed, features, &hidden).map(core::Model::Scorer),
        };
        Ok(model.or_raise()?.into())
    }

    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        py.detach(|| Learner::load(&path)).or_raise().map(Shared::new).map(Self)
    }

    #[staticmethod]
    fn from_bytes(bytes: &[u8]) -> PyResult<Self> {
        Learner::from_bytes(bytes).or_raise().map(Shared::new).map(Self)
    }

    fn to_bytes(&self, py: Python) -> PyResult<Py<PyBytes>> {
        let make = |len, fill: &dyn Fn(&mut [u8])| {
            let fill = |room: &mut [u8]| {
                fill(room);
                Ok(())
            };
            Python::attach(|py| PyBytes::new_with(py, len, fill).map(Bound::unbind))
        };
        py.detach(|| self.0.with_archive(|archive| archive.with_bytes(make).map_err(from_python)))
            .or_raise()
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.with_archive(|archive| archive.save(&path))).or_raise()
    }

    fn export_kizzasi(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let current = self.current();
        let model = expect!(current, Tokenizer);
        py.detach(|| model.export_kizzasi(&path)).or_raise()
    }

    fn kind(&self) -> &'static str {
        self.current().kind()
    }

    fn seed(&self) -> u64 {
        self.current().seed()
    }

    fn features(&self) -> &'static str {
        self.current().features().name()
    }

    fn routes(&self) -> Vec<String> {
        self.current().routes().to_vec()
    }

    fn shape(&self) -> (usize, usize) {
        self.current().shape()
    }

    fn hidden(&self) -> Vec<usize> {
        self.current().hidden().to_vec()
    }

    /// Copies of the encoder and the decoder.
    fn matrices<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let current = self.current();
        let matrices = expect!(current, Tokenizer).matrices().or_raise()?;
        matrices.iter().map(|it| copy(py, it.values, &[it.rows(), it.width])).collect()
    }

    /// Copies of each layer's weights and biases.
    fn layers<'py>(&self, py: Python<'py>) -> PyResult<Vec<[Bound<'py, PyAny>; 2]>> {
        let current = self.current();
        let layers = match &*current {
            core::Model::Scorer(model) => model.weights_and_biases(),
            _ => expect!(current, Router).weights_and_biases(),
        };
        let convert = |[weights, bias]: [Vec<f32>; 2]| {
            let shape = [weights.len() / bias.len(), bias.len()];
            Ok([arrays::owned(py, weights, &shape)?, arrays::owned(py, bias, &shape[1..])?])
        };
        layers.or_raise()?.into_iter().map(convert).collect()
    }

    fn encode<'py>(&self, py: Python<'py>, x: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (current, rows) = (self.current(), Rows::new("x", x)?);
        let model = expect!(current, Tokenizer);
        let codes = rows.run(py, reading(&current), |x| model.encode(x))?;
        rows.results(py, codes, Some(current.shape().1))
    }

    fn decode<'py>(
        &self,
        py: Python<'py>,
        codes: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (current, rows) = (self.current(), Rows::new("codes", codes)?);
        let (model, width) = (expect!(current, Tokenizer), current.shape().0);
        let values = rows.run(py, (current.features(), width), |codes| model.decode(codes))?;
        rows.results(py, values, Some(width))
    }

    fn probabilities<'py>(
        &self,
        py: Python<'py>,
        x: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (current, rows) = (self.current(), Rows::new("x", x)?);
        let model = expect!(current, Router);
        let chances = rows.run(py, reading(&current), |x| model.probabilities(x))?;
        rows.results(py, chances, Some(current.shape().1))
    }

    /// The router's likeliest route, or the scorer's best, given each route's name and cost.
    #[pyo3(signature = (x, costs=None))]
    fn choose_route<'py>(
        &self,
        py: Python<'py>,
        x: &Bound<'py, PyAny>,
        costs: Option<Vec<(String, Bound<PyAny>)>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (current, rows) = (self.current(), Rows::new("x", x)?);
        let chosen = match &*current {
            core::Model::Scorer(model) => {
                let costs = costs.map(|costs| read_costs(model, costs)).transpose()?;
                rows.run(py, reading(&current), |x| model.best_route(x, costs.as_deref()))?
            }
            _ => {
                let model = expect!(current, Router);
                rows.run(py, reading(&current), |x| model.predict(x))?
            }
        };
        rows.names(py, current.routes(), &chosen)
    }

    /// Each route's cost, in the order of the routes.
    fn costs(&self, costs: Vec<(String, Bound<PyAny>)>) -> PyResult<Vec<f64>> {
        read_costs(expect!(self.current(), Scorer), costs)
    }

    fn rewards<'py>(
        &self,
        py: Python<'py>,
        x: &Bound<'py, PyAny>,
        routes: &Bound<PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (current, rows) = (self.current(), Rows::new("x", x)?);
        let (model, count) = (expect!(current, Scorer), current.routes().len());
        let routes = read::<Option<Vec<String>>>("route", routes)?;
        let rewards = rows.run(py, reading(&current), |x| match &routes {
            Some(routes) => model.predict_for(x, routes),
            None => model.predict(x),
        })?;
        rows.results(py, rewards, (routes.is_none() && count > 0).then_some(count))
    }

    /// The fields of the model's kind of metrics, in order, over the rows of all `shards`.
    fn evaluate<'py>(
        &self,
        py: Python<'py>,
        examples: &Examples,
        shards: Option<Group>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let (set, shards) = (&examples.set, Group::peers(&shards));
        match &*self.current() {
            core::Model::Tokenizer(model) => {
                let m = interruptibly(py, |poll| model.evaluate(set, shards, poll))?;
                (m.mse, m.mae, m.snr_db, m.rmse).into_pyobject(py)
            }
            core::Model::Router(model) => {
                let m = interruptibly(py, |poll| model.evaluate(set, shards, poll))?;
                (m.accuracy, m.rows, m.unseen, m.skipped).into_pyobject(py)
            }
            core::Model::Scorer(model) => {
                let m = interruptibly(py, |poll| model.evaluate(set, shards, poll))?;
                (m.mse, m.r2, m.rows, m.unseen, m.skipped).into_pyobject(py)
            }
        }
    }

    /// Refuses settings that no data would make right.
    fn check(&self, settings: training::Settings) -> PyResult<()> {
        settings.request(&ExampleSet::empty(1))?.check(&self.current()).or_raise()
    }

    /// Returns the history as JSON.
    fn train(&self, py: Python, request: training::Arguments) -> PyResult<String> {
        training::train(py, &self.0, request)
    }

    /// Learns from one `TrainingExample` or from `Examples`, and returns their loss beforehand.
    fn update(
        &self,
        py: Python,
        data: &Bound<PyAny>,
        config: Option<&TrainingConfig>,
    ) -> PyResult<Option<f64>> {
        let set = match data.cast::<TrainingExample>() {
            Ok(example) => {
                let mut builder = Builder::default();
                builder.push(&example.get().0).and_then(|()| builder.finish()).or_raise()?
            }
            Err(_) => data.cast::<Examples>()?.get().set.clone(),
        };
        let config = config.map(|config| &config.0);
        let is_short = set.len() * set.width() * reading(&self.current()).1.max(1) < LONG_UPDATE;
        match is_short.then(|| self.0.idle_learner()).flatten() {
            Some(mut learner) => {
                self.0.update_with(&mut learner, &set, config, &|| Ok(())).or_raise()
            }
            None => interruptibly(py, |poll| self.0.update(&set, config, poll)),
        }
    }
}

fn read_costs(model: &Scorer, costs: Vec<(String, Bound<PyAny>)>) -> PyResult<Vec<f64>> {
    let costs = costs.into_iter().map(|(route, cost)| Ok((route, read("each cost", &cost)?)));
    model.costs(&costs.collect::<PyResult<Vec<_>>>()?).or_raise()
}
