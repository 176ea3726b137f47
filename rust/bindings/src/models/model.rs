//! The engine behind the three model classes.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use ferrostep_core::models::{self as core, Linear, Matrix, Router, Scorer, Tokenizer};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString, PyTuple};

use super::training;
use crate::arguments::{choice, read};
use crate::arrays::{self, Float32};
use crate::errors::{OrRaise, detach_if, interruptibly};
use crate::examples::Examples;

/// One vector or a matrix of them. Results for a vector have no row dimension either.
struct Input<'py>(Float32<'py>);

impl<'py> Input<'py> {
    fn new(field: &str, value: &Bound<'py, PyAny>) -> PyResult<Self> {
        let array = arrays::float32(field, value)?;
        match array.shape() {
            [_] | [_, _] => Ok(Self(array)),
            shape => Err(PyValueError::new_err(format!(
                "{field} must have one or two dimensions, but has shape {shape:?}"
            ))),
        }
    }

    fn matrix(&self) -> Matrix<'_> {
        Matrix { values: self.0.values(), width: *self.0.shape().last().expect("checked in new") }
    }

    fn run<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(Matrix) -> ferrostep_core::Result<T> + Send,
    ) -> PyResult<T> {
        let matrix = self.matrix();
        detach_if(py, matrix.values.len() > 1 << 13, || work(matrix)).or_raise()
    }

    /// An array with `width` values for each row, or with one.
    fn results(
        &self,
        py: Python<'py>,
        values: Vec<f32>,
        width: Option<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match (self.0.shape(), width) {
            (&[rows, _], Some(width)) => arrays::owned(py, values, &[rows, width]),
            (&[rows, _], None) => arrays::owned(py, values, &[rows]),
            (_, Some(width)) => arrays::owned(py, values, &[width]),
            (_, None) => values[0].into_bound_py_any(py),
        }
    }

    fn names(
        &self,
        py: Python<'py>,
        routes: &[String],
        chosen: &[usize],
    ) -> PyResult<Bound<'py, PyAny>> {
        if self.0.shape().len() == 1 {
            return routes[chosen[0]].as_str().into_bound_py_any(py);
        }
        let mut strings = vec![None; routes.len()];
        let name =
            |&at: &usize| strings[at].get_or_insert_with(|| PyString::new(py, &routes[at])).clone();
        Ok(PyList::new(py, chosen.iter().map(name))?.into_any())
    }
}

/// Each row of a matrix as a JSON array, in the shortest digits that give the same f32.
#[pyfunction]
pub fn rows_to_json(matrix: &Bound<PyAny>) -> PyResult<Vec<String>> {
    let input = Input::new("matrix", matrix)?;
    let Matrix { values, width } = input.matrix();
    Ok(values
        .chunks(width.max(1))
        .map(|row| serde_json::to_string(row).expect("plain data serializes"))
        .collect())
}

#[pyclass(frozen, module = "ferrostep._core")]
pub struct Model {
    /// Training works on a copy and publishes it here, so callbacks and other threads can use the model.
    current: Mutex<Arc<core::Model>>,
    /// Locked while training. It holds the last run's `Outcome::origin`.
    pub origin: Mutex<Option<String>>,
}

impl From<core::Model> for Model {
    fn from(model: core::Model) -> Self {
        Self { current: Mutex::new(Arc::new(model)), origin: Mutex::default() }
    }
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
    pub fn current(&self) -> Arc<core::Model> {
        self.current.lock().expect("held only to assign").clone()
    }

    pub fn publish(&self, model: core::Model) {
        *self.current.lock().expect("held only to assign") = Arc::new(model);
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
        let (encoder, decoder) = (Input::new("encoder", encoder)?, Input::new("decoder", decoder)?);
        let model =
            Tokenizer::from_weights(encoder.matrix(), decoder.matrix(), read("seed", seed)?);
        Ok(core::Model::Tokenizer(model.or_raise()?).into())
    }

    #[staticmethod]
    fn linear(is_router: bool, seed: &Bound<PyAny>, features: &Bound<PyAny>) -> PyResult<Self> {
        let layer = Linear::new(read("seed", seed)?, choice("features", features)?).or_raise()?;
        Ok(if is_router {
            core::Model::Router(Router { layer })
        } else {
            core::Model::Scorer(Scorer::new(layer))
        }
        .into())
    }

    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        py.detach(|| core::Model::load(&path)).or_raise().map(Self::from)
    }

    #[staticmethod]
    fn from_bytes(bytes: &[u8]) -> PyResult<Self> {
        core::Model::from_bytes(bytes).or_raise().map(Self::from)
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.current().archive().to_bytes())
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.current().archive().save(&path)).or_raise()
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
        self.current().routes().into()
    }

    fn shape(&self) -> (usize, usize) {
        self.current().shape()
    }

    /// Copies of the encoder and decoder, or of the weights and biases.
    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
        let current = self.current();
        let (inputs, outputs) = current.shape();
        let (first, second, shape) = match &*current {
            core::Model::Tokenizer(model) => (
                model.encoder().values.into(),
                model.decoder().values.into(),
                vec![outputs, inputs],
            ),
            core::Model::Router(model) => model
                .weights_and_bias()
                .map(|(weights, bias)| (weights, bias, vec![outputs]))
                .or_raise()?,
            core::Model::Scorer(model) => model
                .weights_and_bias()
                .map(|(weights, bias)| (weights, bias, vec![outputs]))
                .or_raise()?,
        };
        Ok((arrays::owned(py, first, &[inputs, outputs])?, arrays::owned(py, second, &shape)?))
    }

    fn encode<'py>(&self, py: Python<'py>, x: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (current, input) = (self.current(), Input::new("x", x)?);
        let model = expect!(current, Tokenizer);
        input.results(py, input.run(py, |x| model.encode(x))?, Some(current.shape().1))
    }

    fn decode<'py>(
        &self,
        py: Python<'py>,
        codes: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (current, input) = (self.current(), Input::new("codes", codes)?);
        let model = expect!(current, Tokenizer);
        input.results(py, input.run(py, |codes| model.decode(codes))?, Some(current.shape().0))
    }

    fn probabilities<'py>(
        &self,
        py: Python<'py>,
        x: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (current, input) = (self.current(), Input::new("x", x)?);
        let model = expect!(current, Router);
        input.results(py, input.run(py, |x| model.probabilities(x))?, Some(current.shape().1))
    }

    /// The router's likeliest route, or the scorer's best.
    fn choose_route<'py>(
        &self,
        py: Python<'py>,
        x: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (current, input) = (self.current(), Input::new("x", x)?);
        let chosen = match &*current {
            core::Model::Scorer(model) => input.run(py, |x| model.best_route(x))?,
            _ => {
                let model = expect!(current, Router);
                input.run(py, |x| model.predict(x))?
            }
        };
        input.names(py, current.routes(), &chosen)
    }

    fn rewards<'py>(
        &self,
        py: Python<'py>,
        x: &Bound<'py, PyAny>,
        routes: &Bound<PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (current, input) = (self.current(), Input::new("x", x)?);
        let (model, count) = (expect!(current, Scorer), current.routes().len());
        match read::<Option<Vec<String>>>("route", routes)? {
            Some(routes) => {
                input.results(py, input.run(py, |x| model.predict_for(x, &routes))?, None)
            }
            None => input.results(
                py,
                input.run(py, |x| model.predict(x))?,
                (count > 0).then_some(count),
            ),
        }
    }

    /// The fields of the model's kind of metrics, in order.
    fn evaluate<'py>(&self, py: Python<'py>, examples: &Examples) -> PyResult<Bound<'py, PyTuple>> {
        let set = &examples.set;
        match &*self.current() {
            core::Model::Tokenizer(model) => {
                let m = interruptibly(py, |poll| model.evaluate(set, poll))?;
                (m.mse, m.mae, m.snr_db, m.rmse).into_pyobject(py)
            }
            core::Model::Router(model) => {
                let m = interruptibly(py, |poll| model.evaluate(set, poll))?;
                (m.accuracy, m.rows, m.unseen, m.skipped).into_pyobject(py)
            }
            core::Model::Scorer(model) => {
                let m = interruptibly(py, |poll| model.evaluate(set, poll))?;
                (m.mse, m.r2, m.rows, m.unseen, m.skipped).into_pyobject(py)
            }
        }
    }

    /// Returns the history as JSON.
    fn train(&self, py: Python, request: training::Arguments) -> PyResult<String> {
        training::train(py, self, request)
    }
}
