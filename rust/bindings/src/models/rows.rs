//! Rows for a model, from Python, and its answers in the same shape.

use std::ops::Range;

use ferrostep_core::Result;
use ferrostep_core::data::{VectorField, floats_to_json};
use ferrostep_core::models::{Input, Source};
use ferrostep_core::network::Matrix;
use numpy::{PyArray2, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PySlice, PyString};

use crate::arrays::{self, Float32};
use crate::errors::{OrRaise, from_python, interruptibly};
use crate::examples::Examples;

/// An array of more values than this that needs converting is converted in pieces.
const CONVERTED_AT_ONCE: usize = 1 << 20;
/// Work of fewer multiplications than this keeps the GIL, which can take milliseconds to get back.
const LONG_WORK: usize = 1 << 19;

/// One vector or many. Results for a vector have no row dimension either.
pub enum Rows<'py> {
    Array(Float32<'py>),
    Set(Bound<'py, Examples>),
    /// A large matrix of another type or layout.
    Unconverted(Bound<'py, PyUntypedArray>),
}

/// A vector or a matrix, as one matrix.
pub fn matrix<'a>(field: &str, array: &'a Float32) -> PyResult<Matrix<'a>> {
    match array.shape() {
        &[width] | &[_, width] => Ok(Matrix { values: array.values(), width }),
        shape => Err(PyValueError::new_err(format!(
            "{field} must have one or two dimensions, but has shape {shape:?}"
        ))),
    }
}

impl<'py> Rows<'py> {
    pub fn new(field: &str, value: &Bound<'py, PyAny>) -> PyResult<Self> {
        if let Ok(set) = value.cast::<Examples>() {
            return Ok(Self::Set(set.clone()));
        }
        if let Ok(array) = value.cast::<PyUntypedArray>()
            && array.ndim() == 2
            && array.len() > CONVERTED_AT_ONCE
            && !(array.is_c_contiguous() && value.is_instance_of::<PyArray2<f32>>())
        {
            return Ok(Self::Unconverted(array.clone()));
        }
        let array = arrays::float32(field, value)?;
        matrix(field, &array)?;
        Ok(Self::Array(array))
    }

    /// How many rows there are, unless this is one vector.
    fn count(&self) -> Option<usize> {
        match self {
            Self::Array(array) => {
                array.shape().first().copied().filter(|_| array.shape().len() > 1)
            }
            Self::Set(examples) => Some(examples.get().set.len()),
            Self::Unconverted(array) => Some(array.shape()[0]),
        }
    }

    /// Calls `work` for a model that reads `field` and has so many outputs.
    pub fn run<T: Send>(
        &self,
        py: Python,
        (field, outputs): (VectorField, usize),
        work: impl FnOnce(Input) -> Result<T> + Send,
    ) -> PyResult<T> {
        match self {
            Self::Array(array) => {
                let matrix = matrix("x", array)?;
                if matrix.values.len() * outputs.max(16) < LONG_WORK {
                    return work(matrix.into()).or_raise();
                }
                interruptibly(py, |poll| work(Input { poll, ..matrix.into() }))
            }
            Self::Set(examples) => {
                let set = &examples.get().set;
                interruptibly(py, |poll| work(Input::of(set, field, poll)?))
            }
            Self::Unconverted(array) => {
                let (rows, width, array) = (array.shape()[0], array.shape()[1], array.as_unbound());
                let convert = |py: Python, rows: Range<usize>| {
                    let rows = PySlice::new(py, rows.start as isize, rows.end as isize, 1);
                    Ok(arrays::float32("x", &array.bind(py).get_item(rows)?)?.values().to_vec())
                };
                let fetch = |rows| Python::attach(|py| convert(py, rows)).map_err(from_python);
                interruptibly(py, |poll| {
                    work(Input { source: Source::Pieces(&fetch), rows, width, poll })
                })
            }
        }
    }

    /// An array with `width` values for each row, or with one.
    pub fn results(
        &self,
        py: Python<'py>,
        values: Vec<f32>,
        width: Option<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match (self.count(), width) {
            (Some(rows), Some(width)) => arrays::owned(py, values, &[rows, width]),
            (Some(len), None) | (None, Some(len)) => arrays::owned(py, values, &[len]),
            (None, None) => values[0].into_bound_py_any(py),
        }
    }

    /// The name of each row's chosen route.
    pub fn names(
        &self,
        py: Python<'py>,
        routes: &[String],
        chosen: &[u32],
    ) -> PyResult<Bound<'py, PyAny>> {
        if self.count().is_none() {
            return routes[chosen[0] as usize].as_str().into_bound_py_any(py);
        }
        let mut strings = vec![None; routes.len()];
        let name =
            |at: usize| strings[at].get_or_insert_with(|| PyString::new(py, &routes[at])).clone();
        Ok(PyList::new(py, chosen.iter().map(|&at| at as usize).map(name))?.into_any())
    }
}

/// Each row of a matrix as a JSON array, in the shortest digits that give the same f32.
#[pyfunction]
pub fn rows_to_json(matrix: &Bound<PyAny>) -> PyResult<Vec<String>> {
    let array = arrays::float32("matrix", matrix)?;
    let Matrix { values, width } = self::matrix("matrix", &array)?;
    Ok(values.chunks(width.max(1)).map(floats_to_json).collect())
}
