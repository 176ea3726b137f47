//! Strict conversions whose errors name the field.

use pyo3::exceptions::{PyException, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyIterator, PyList, PyString, PyTuple};

use crate::arrays;
use crate::errors::{OrRaise, wrong_type};

pub trait Argument: Sized {
    fn read(field: &str, value: &Bound<PyAny>) -> PyResult<Self>;
}

pub fn read<T: Argument>(field: &str, value: &Bound<PyAny>) -> PyResult<T> {
    T::read(field, value)
}

/// One of the core's enums, by name.
pub fn choice<T: std::str::FromStr<Err = ferrostep_core::Error>>(
    field: &str,
    value: &Bound<PyAny>,
) -> PyResult<T> {
    read::<String>(field, value)?.parse().or_raise()
}

/// The items of anything iterable but a string. An error of the iterable's own is passed on.
pub fn items<'py>(
    field: &str,
    kind: &str,
    value: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyIterator>> {
    match value.try_iter() {
        Ok(items) if !value.is_instance_of::<PyString>() => Ok(items),
        Err(error) if !error.is_instance_of::<PyTypeError>(value.py()) => Err(error),
        _ => Err(wrong_type(field, kind, value)),
    }
}

fn number<'py, T: FromPyObjectOwned<'py>>(
    field: &str,
    kind: &str,
    range: &str,
    value: &Bound<'py, PyAny>,
) -> PyResult<T> {
    if value.is_instance_of::<PyBool>() {
        return Err(wrong_type(field, kind, value));
    }
    value.extract::<T>().map_err(|error| match error.into() {
        error if error.is_instance_of::<PyOverflowError>(value.py()) => {
            PyValueError::new_err(format!("{field} must be {range}"))
        }
        error if error.is_instance_of::<PyException>(value.py()) => wrong_type(field, kind, value),
        interrupt => interrupt,
    })
}

impl Argument for f64 {
    fn read(field: &str, value: &Bound<PyAny>) -> PyResult<Self> {
        number(field, "a number", "finite", value)
    }
}

/// A value too large becomes infinite, which validation then refuses.
impl Argument for f32 {
    fn read(field: &str, value: &Bound<PyAny>) -> PyResult<Self> {
        f64::read(field, value).map(|wide| wide as f32)
    }
}

impl Argument for u64 {
    fn read(field: &str, value: &Bound<PyAny>) -> PyResult<Self> {
        number(field, "an integer", "neither negative nor above 2**64 - 1", value)
    }
}

impl Argument for usize {
    fn read(field: &str, value: &Bound<PyAny>) -> PyResult<Self> {
        u64::read(field, value).map(|wide| wide.try_into().unwrap_or(usize::MAX))
    }
}

impl Argument for bool {
    fn read(field: &str, value: &Bound<PyAny>) -> PyResult<Self> {
        value.extract().map_err(|_| wrong_type(field, "True or False", value))
    }
}

impl Argument for String {
    fn read(field: &str, value: &Bound<PyAny>) -> PyResult<Self> {
        let text = value.cast::<PyString>().map_err(|_| wrong_type(field, "a string", value))?;
        text.extract().map_err(|error| {
            PyValueError::new_err(format!("{field} is not valid Unicode: {error}"))
        })
    }
}

impl<T: Argument> Argument for Option<T> {
    fn read(field: &str, value: &Bound<PyAny>) -> PyResult<Self> {
        (!value.is_none()).then(|| T::read(field, value)).transpose()
    }
}

impl Argument for Vec<String> {
    fn read(field: &str, value: &Bound<PyAny>) -> PyResult<Self> {
        let each = format!("each item of {field}");
        items(field, "a list of strings", value)?.map(|item| String::read(&each, &item?)).collect()
    }
}

impl Argument for Vec<usize> {
    fn read(field: &str, value: &Bound<PyAny>) -> PyResult<Self> {
        let each = format!("each item of {field}");
        items(field, "a list of integers", value)?.map(|item| usize::read(&each, &item?)).collect()
    }
}

impl Argument for Vec<f32> {
    fn read(field: &str, value: &Bound<PyAny>) -> PyResult<Self> {
        if let Ok(list) = value.cast::<PyList>()
            && let Some(values) = list
                .iter()
                .map(|item| {
                    item.cast_exact::<pyo3::types::PyFloat>().ok().map(|x| x.value() as f32)
                })
                .collect()
        {
            return Ok(values);
        }
        let array = arrays::float32(field, value)?;
        if array.shape().len() != 1 {
            let shape = PyTuple::new(value.py(), array.shape())?;
            return Err(PyValueError::new_err(format!(
                "{field} must be one vector, but has shape {shape}"
            )));
        }
        Ok(array.values().to_vec())
    }
}
