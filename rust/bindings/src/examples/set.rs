//! The storage behind `ferrostep.ExampleSet`.

use std::path::PathBuf;
use std::sync::OnceLock;

use ferrostep_core::data::{
    self, Builder, ExampleSet, Extra, Filter, JsonLayout, Kind, Lengths, ListField, VectorField,
};
use numpy::{PyArray1, PyArrayDescr, PyReadonlyArray1};
use pyo3::exceptions::{PyException, PyIndexError, PyKeyError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString};

use super::columns::{self, FlatExtra};
use super::labels::{label_names, route_name};
use crate::arguments::{choice, items, read};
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

/// NumPy's type for an extra of numbers, and its shape on so many rows.
fn layout<'py>(
    py: Python<'py>,
    extra: &Extra,
    rows: usize,
) -> PyResult<Option<(Bound<'py, PyArrayDescr>, Vec<usize>)>> {
    let Kind::Numbers(number, shape) = &extra.kind else { return Ok(None) };
    if number.family == data::Family::Bfloat {
        // NumPy knows the name only once this is loaded, which a file's reader may not have done.
        py.import("ml_dtypes")?;
    }
    Ok(Some((PyArrayDescr::new(py, number.to_string())?, [&[rows], &shape[..]].concat())))
}

impl Examples {
    pub fn routes_of<'py>(
        &self,
        py: Python<'py>,
        rows: impl ExactSizeIterator<Item = usize>,
    ) -> PyResult<Bound<'py, PyList>> {
        let names = self.set.annotations().routes.iter();
        if names.len() > self.set.len() {
            return PyList::new(py, rows.map(|row| self.set.route(row)));
        }
        let strings = self
            .route_strings
            .get_or_init(|| names.map(|name| PyString::new(py, name).unbind()).collect());
        PyList::new(py, rows.map(|row| strings.get(self.set.scalars(row).route as usize)))
    }

    pub fn lists_of<'py>(
        &self,
        py: Python<'py>,
        field: ListField,
        rows: impl ExactSizeIterator<Item = usize>,
    ) -> PyResult<Bound<'py, PyList>> {
        PyList::new(py, rows.map(|row| Vec::from_iter(self.set.list(field, row))))
    }

    pub fn named(&self, name: &str) -> PyResult<&Extra> {
        self.set.extra(name).ok_or_else(|| {
            let extras = self.extras();
            PyKeyError::new_err(format!(
                "{name:?} is neither a field nor among the extras {extras:?}"
            ))
        })
    }

    /// The rows' values of an extra: a new array, or for text a list. `batch` is of these rows.
    pub fn extra_of<'py>(
        &self,
        py: Python<'py>,
        extra: &Extra,
        rows: &[usize],
        batch: Option<&data::Batch>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let Some((descr, shape)) = layout(py, extra, rows.len())? else {
            let text = |&row: &usize| self.set.extra_bytes(extra, row).map(String::from_utf8_lossy);
            return PyList::new(py, rows.iter().map(text)).map(Bound::into_any);
        };
        arrays::filled(descr, &shape, |out| {
            detach_if(py, out.len() > 1 << 20, || match batch {
                Some(batch) => batch.copy_extra(&self.set, extra, out),
                None => self.set.gather_extra(extra, rows, out),
            });
        })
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
        match set.matrix(field) {
            // SAFETY: the class is frozen, so it keeps this matrix alive.
            Some((values, width, stride)) => unsafe {
                arrays::borrowed(
                    slf.clone().into_any(),
                    values.as_ptr(),
                    &[set.len(), width],
                    Some(stride),
                    false,
                )
            },
            None => slf.get().matrix_of(slf.py(), field, &Vec::from_iter(0..set.len())),
        }
    }

    /// Negative numbers count from the end.
    pub fn row(&self, index: i64) -> PyResult<usize> {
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
        // The length is only a hint, so nothing but an interrupt is passed on.
        let expected = match examples.len() {
            Err(error) if error.is_instance_of::<PyException>(examples.py()) => 0,
            found => found?,
        };
        for (row, item) in
            items("examples", "an iterable of TrainingExample", examples)?.enumerate()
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
    #[pyo3(signature = (width, extras = Vec::new()))]
    fn empty(width: usize, extras: Vec<FlatExtra>) -> PyResult<Self> {
        let extras = extras.iter().map(FlatExtra::borrow).collect::<PyResult<_>>()?;
        Ok(ExampleSet::empty_with(width, extras).into())
    }

    #[staticmethod]
    fn concat(parts: Vec<Bound<Self>>) -> PyResult<Self> {
        ExampleSet::concat(&parts.iter().map(|part| part.get().set.clone()).collect::<Vec<_>>())
            .or_raise()
            .map(Self::from)
    }

    fn with_outcomes(
        &self,
        outcomes: Vec<(Bound<PyAny>, PyReadonlyArray1<f32>)>,
    ) -> PyResult<Self> {
        let mut named = Vec::new();
        for (route, rewards) in &outcomes {
            let name = route_name(route)?.ok_or_else(|| wrong_type("route", "a name", route))?;
            named.push((name, rewards.as_slice()?));
        }
        self.set.with_outcomes(&named).or_raise().map(Self::from)
    }

    /// The width that every row has, 0 if they differ, or none if no row has the vector.
    fn own_width(&self, field: &Bound<PyAny>) -> PyResult<Option<usize>> {
        Ok(match self.set.lengths(choice("field", field)?) {
            Lengths::Absent => None,
            Lengths::Ragged => Some(0),
            Lengths::Uniform(width) => Some(width),
        })
    }

    /// Whether any row has the vector, here or in the set that this is a view of.
    fn stores(&self, field: &Bound<PyAny>) -> PyResult<bool> {
        Ok(self.set.stores(choice("field", field)?))
    }

    /// Whether the embeddings lie in memory as one matrix with no gaps.
    fn is_contiguous(&self) -> bool {
        self.set.embedding_matrix().is_some_and(|(_, stride)| stride == self.set.width())
    }

    /// Whether any row has a route, here or in the set that this is a view of.
    fn has_routes(&self) -> bool {
        self.set.annotations().routes.iter().len() > 0
    }

    fn row_bytes(&self) -> usize {
        self.set.row_bytes()
    }

    fn check(&self, py: Python, start: usize, stop: usize) -> PyResult<()> {
        py.detach(|| self.set.check(start..stop.min(self.set.len()))).or_raise()
    }

    fn extras(&self) -> Vec<&str> {
        self.set.extras().iter().map(|extra| extra.name.as_str()).collect()
    }

    /// A list for text. Numbers are a read-only view where they lie end to end, otherwise a copy.
    fn extra<'py>(slf: &Bound<'py, Self>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        let (py, examples, rows) = (slf.py(), slf.get(), slf.get().set.len());
        let extra = examples.named(name)?;
        match examples.set.extra_block(extra).zip(layout(py, extra, rows)?) {
            // SAFETY: the class is frozen, so it keeps these bytes alive, and they fill the shape.
            Some((bytes, (descr, shape))) => unsafe {
                arrays::borrowed_as(
                    slf.clone().into_any(),
                    bytes.as_ptr(),
                    descr,
                    &shape,
                    None,
                    false,
                )
            },
            None => examples.extra_of(py, extra, &Vec::from_iter(0..rows), None),
        }
    }

    /// As `extra`, but text comes as its bytes, their offsets, and which rows have any.
    fn flat_extra<'py>(slf: &Bound<'py, Self>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        match slf.get().named(name)? {
            Extra { kind: Kind::Numbers(..), .. } => Self::extra(slf, name),
            text => columns::ragged(slf.py(), slf.get().set.flat_extra(text).or_raise()?),
        }
    }

    fn lists<'py>(&self, py: Python<'py>, field: &Bound<PyAny>) -> PyResult<Bound<'py, PyList>> {
        self.lists_of(py, choice("field", field)?, 0..self.set.len())
    }

    fn slice(&self, start: usize, stop: usize) -> Self {
        self.set.slice(start..stop).into()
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
        let (tags, context) = (label_names("tags", tags)?, label_names("context", context)?);
        let routes = (!routes.is_none()).then(|| label_names("route", routes)).transpose()?;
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
