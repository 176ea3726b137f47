//! The storage behind `ferrostep.ExampleSet`.

use std::path::PathBuf;
use std::sync::OnceLock;

use ferrostep_core::data::{self, Builder, ExampleSet, Filter, JsonLayout, Skipped, VectorField};
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString};

use super::columns;
use crate::arguments::{choice, read};
use crate::arrays;
use crate::errors::{OrRaise, detach_if, interruptibly, wrong_type};
use crate::records::TrainingExample;

#[pyclass(frozen, module = "ferrostep._core")]
pub struct Examples {
    pub set: ExampleSet,
    /// By route code, so that a list of routes makes no new strings.
    route_strings: OnceLock<Vec<Py<PyString>>>,
}

impl From<ExampleSet> for Examples {
    fn from(set: ExampleSet) -> Self {
        Self { set, route_strings: OnceLock::new() }
    }
}

/// The set, how many rows were skipped, and why.
type Loaded = (Examples, usize, Vec<String>);

fn loaded((set, skipped): (ExampleSet, Skipped)) -> Loaded {
    (set.into(), skipped.count, skipped.reasons)
}

impl Examples {
    pub fn routes_of<'py>(
        &self,
        py: Python<'py>,
        rows: impl ExactSizeIterator<Item = usize>,
    ) -> PyResult<Bound<'py, PyList>> {
        let names = self.set.annotations().routes.iter();
        let strings = self
            .route_strings
            .get_or_init(|| names.map(|name| PyString::new(py, name).unbind()).collect());
        PyList::new(py, rows.map(|row| strings.get(self.set.scalars(row).route as usize)))
    }

    /// The rows' vectors as a matrix, if they have one length.
    pub fn matrix_of<'py>(
        &self,
        py: Python<'py>,
        field: VectorField,
        rows: &[usize],
    ) -> PyResult<Bound<'py, PyAny>> {
        let width = self.set.common_width(field, rows.iter().copied()).or_raise()?;
        self.gathered(py, field, rows, width)
    }

    /// The rows' vectors padded with zeros, and their lengths.
    pub fn padded_of<'py>(
        &self,
        py: Python<'py>,
        field: VectorField,
        rows: &[usize],
    ) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyArray1<i64>>)> {
        let lengths: Vec<i64> =
            rows.iter().map(|&row| self.set.vector(field, row).len() as i64).collect();
        let width = lengths.iter().max().map_or(0, |&longest| longest as usize);
        Ok((self.gathered(py, field, rows, width)?, PyArray1::from_vec(py, lengths)))
    }

    fn gathered<'py>(
        &self,
        py: Python<'py>,
        field: VectorField,
        rows: &[usize],
        width: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let values =
            detach_if(py, rows.len() * width > 1 << 18, || self.set.gather(field, rows, width));
        arrays::owned(py, values.or_raise()?, &[rows.len(), width])
    }

    /// A read-only view where the column lies in memory as one matrix, otherwise a copy.
    fn column<'py>(slf: &Bound<'py, Self>, field: VectorField) -> PyResult<Bound<'py, PyAny>> {
        let set = &slf.get().set;
        match set.embedding_matrix().filter(|_| field == VectorField::Embedding) {
            // SAFETY: the class is frozen, so it keeps this matrix alive.
            Some((values, stride)) => unsafe {
                arrays::borrowed(
                    slf.clone().into_any(),
                    values.as_ptr(),
                    &[set.len(), set.width()],
                    Some(stride),
                    false,
                )
            },
            None => slf.get().matrix_of(slf.py(), field, &Vec::from_iter(0..set.len())),
        }
    }

    /// Negative numbers count from the end.
    fn row(&self, index: i64) -> PyResult<usize> {
        let rows = self.set.len();
        let row = usize::try_from(if index < 0 { index + rows as i64 } else { index })
            .ok()
            .filter(|&row| row < rows);
        row.ok_or_else(|| self.out_of_range(index))
    }

    fn out_of_range(&self, index: impl std::fmt::Display) -> PyErr {
        PyIndexError::new_err(format!(
            "row {index} is out of range for {} examples",
            self.set.len()
        ))
    }
}

#[pymethods]
impl Examples {
    #[new]
    fn new(examples: &Bound<PyAny>) -> PyResult<Self> {
        let mut builder = Builder::default();
        let expected = examples.len().unwrap_or(0);
        for (row, item) in examples
            .try_iter()
            .map_err(|_| wrong_type("examples", "an iterable of TrainingExample", examples))?
            .enumerate()
        {
            let item = item?;
            let example = item
                .cast::<TrainingExample>()
                .map_err(|_| wrong_type(&format!("row {row}"), "a TrainingExample", &item))?;
            builder
                .push(&example.get().0)
                .map_err(|error| error.within(format!("row {row}")))
                .or_raise()?;
            if row == 0 {
                builder.expect_growth(expected as f64);
            }
        }
        builder.finish().or_raise().map(Self::from)
    }

    #[staticmethod]
    fn empty(width: usize) -> Self {
        ExampleSet::empty(width).into()
    }

    #[staticmethod]
    fn read_json(py: Python, paths: Vec<PathBuf>, on_error: &Bound<PyAny>) -> PyResult<Loaded> {
        let on_error = choice("on_error", on_error)?;
        interruptibly(py, |poll| data::read_json(&paths, on_error, poll)).map(loaded)
    }

    #[staticmethod]
    fn from_columns(py: Python, flat: columns::Flat, on_error: &Bound<PyAny>) -> PyResult<Loaded> {
        let (columns, on_error) = (flat.to_columns()?, choice("on_error", on_error)?);
        interruptibly(py, |poll| ExampleSet::from_columns(columns, on_error, poll)).map(loaded)
    }

    #[staticmethod]
    fn concat(parts: Vec<Bound<Self>>) -> PyResult<Self> {
        ExampleSet::concat(&parts.iter().map(|part| part.get().set.clone()).collect::<Vec<_>>())
            .or_raise()
            .map(Self::from)
    }

    fn to_columns<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyDict>> {
        columns::flatten(slf.py(), &slf.get().set, |field| Self::column(slf, field))
    }

    fn write_json(&self, py: Python, path: PathBuf, as_array: bool, gzip: bool) -> PyResult<()> {
        let layout = if as_array { JsonLayout::Array } else { JsonLayout::Lines };
        interruptibly(py, |poll| data::write_json(&self.set, &path, layout, gzip, poll))
    }

    fn __len__(&self) -> usize {
        self.set.len()
    }

    fn width(&self) -> usize {
        self.set.width()
    }

    fn get(&self, index: &Bound<PyAny>) -> PyResult<TrainingExample> {
        let index = index.extract().map_err(|_| self.out_of_range(index))?;
        Ok(TrainingExample(self.set.get(self.row(index)?)))
    }

    fn take(&self, indices: PyReadonlyArray1<i64>) -> PyResult<Self> {
        let rows =
            indices.as_slice()?.iter().map(|&index| self.row(index)).collect::<PyResult<_>>()?;
        Ok(self.set.view(rows).into())
    }

    fn matrix<'py>(slf: &Bound<'py, Self>, field: &Bound<PyAny>) -> PyResult<Bound<'py, PyAny>> {
        Self::column(slf, choice("field", field)?)
    }

    fn quality<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f32>> {
        columns::scalar_column(py, &self.set, |row| row.quality)
    }

    fn reward<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f32>> {
        columns::scalar_column(py, &self.set, data::Scalars::get_reward)
    }

    fn weight<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f32>> {
        columns::scalar_column(py, &self.set, |row| row.weight)
    }

    fn route<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        self.routes_of(py, 0..self.set.len())
    }

    /// What `ferrostep inspect` shows, as JSON.
    fn summary(&self, py: Python) -> String {
        py.detach(|| serde_json::to_string(&self.set.summary()).expect("plain data serializes"))
    }

    fn fingerprint(&self, py: Python) -> PyResult<String> {
        interruptibly(py, |poll| self.set.fingerprint(poll))
    }

    fn filter(
        &self,
        py: Python,
        labels: [Bound<PyAny>; 3],
        quality: [Bound<PyAny>; 2],
        mask: Option<PyReadonlyArray1<bool>>,
    ) -> PyResult<Self> {
        let [tags, context, routes] = &labels;
        let (tags, context, routes): (Vec<String>, Vec<String>, Option<Vec<String>>) =
            (read("tags", tags)?, read("context", context)?, read("route", routes)?);
        let filter = Filter {
            tags: &tags,
            context: &context,
            routes: routes.as_deref(),
            min_quality: read("min_quality", &quality[0])?,
            max_quality: read("max_quality", &quality[1])?,
            mask: mask.as_ref().map(|mask| mask.as_slice()).transpose()?,
        };
        py.detach(|| self.set.filter(&filter)).or_raise().map(Self::from)
    }

    fn split(
        &self,
        py: Python,
        fraction: &Bound<PyAny>,
        seed: &Bound<PyAny>,
        stratify: &Bound<PyAny>,
    ) -> PyResult<(Self, Self)> {
        let (fraction, seed, stratify) =
            (read("fraction", fraction)?, read("seed", seed)?, read("stratify", stratify)?);
        let (rest, held_out) = py.detach(|| self.set.split(fraction, seed, stratify)).or_raise()?;
        Ok((rest.into(), held_out.into()))
    }
}
