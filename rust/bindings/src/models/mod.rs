//! The three models and their training.

mod group;
mod model;
mod rows;
mod shared;
mod training;

use pyo3::prelude::*;

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<model::Model>()?;
    module.add_function(wrap_pyfunction!(rows::rows_to_json, module)?)?;
    Ok(())
}
