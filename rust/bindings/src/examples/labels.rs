//! Python's values as labels.

use ferrostep_core::records::Label;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyString};

use crate::arguments::{items, read};
use crate::errors::{OrRaise, wrong_type};

/// A string, a number of any library, or None.
pub fn label(field: &str, value: &Bound<PyAny>) -> PyResult<Label> {
    let py = value.py();
    let is_a = |kind| value.is_instance(&py.import("numbers")?.getattr(kind)?);
    if value.is_instance_of::<PyString>() {
        read(field, value).map(Label::Text)
    } else if value.is_none() {
        Ok(Label::Null)
    } else if value.is_instance_of::<PyBool>() {
        Err(wrong_type(field, "strings or whole numbers", value))
    } else if value.hasattr(intern!(py, "__index__"))? {
        value.call_method0(intern!(py, "__index__"))?.extract().map(Label::Integer)
    } else if is_a("Real")? {
        value.extract().map(Label::Float)
    } else {
        Err(wrong_type(field, "strings or whole numbers", value))
    }
}

/// The text of a route, or none.
pub fn route_name(value: &Bound<PyAny>) -> PyResult<Option<String>> {
    label("route", value)?.name().map_err(|error| error.within("route")).or_raise()
}

/// The text of each label in a list.
pub fn label_names(field: &str, values: &Bound<PyAny>) -> PyResult<Vec<String>> {
    items(field, "a list of strings", values)?
        .map(|item| label(field, &item?)?.item().map_err(|error| error.within(field)).or_raise())
        .collect()
}
