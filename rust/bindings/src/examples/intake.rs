//! A set that is being read.

use std::path::PathBuf;

use ferrostep_core::data;
use ferrostep_core::records::Keys;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::columns::Flat;
use super::set::Examples;
use crate::arguments::choice;
use crate::errors::{OrRaise, interruptibly};

/// Takes the rows of one set in pieces.
#[pyclass(module = "ferrostep._core")]
pub struct Intake(Option<data::Intake>);

fn finished() -> PyErr {
    PyValueError::new_err("the set has been finished")
}

#[pymethods]
impl Intake {
    #[new]
    fn new(storage: &Bound<PyAny>, on_error: &Bound<PyAny>, extras: Vec<String>) -> PyResult<Self> {
        let (storage, on_error) = (choice("storage", storage)?, choice("on_error", on_error)?);
        Ok(Self(Some(data::Intake::new(storage, on_error, extras))))
    }

    /// Messages call the rows `{prefix}row {first_row}` and so on.
    fn add_table(
        &mut self,
        py: Python,
        flat: Flat,
        in_place: bool,
        prefix: &str,
        first_row: usize,
    ) -> PyResult<()> {
        let (intake, table) = (self.0.as_mut().ok_or_else(finished)?, flat.borrow()?);
        let place = |row| format!("{prefix}row {}", first_row + row);
        interruptibly(py, |poll| intake.add_table(table, in_place, place, poll))
    }

    /// `extras` are keys, and `fallbacks` keys with JSON. Returns the keys that any example had.
    fn add_json(
        &mut self,
        py: Python,
        path: PathBuf,
        columns: Vec<(Bound<PyAny>, Option<String>)>,
        extras: Vec<String>,
        fallbacks: Vec<(String, String)>,
        total_bytes: Option<u64>,
    ) -> PyResult<Vec<String>> {
        let intake = self.0.as_mut().ok_or_else(finished)?;
        let columns = columns.into_iter().map(|(field, key)| Ok((choice("columns", &field)?, key)));
        let mut keys = Keys::new(&columns.collect::<PyResult<Vec<_>>>()?, &extras);
        fallbacks.into_iter().try_for_each(|(key, json)| keys.fall_back(&key, json)).or_raise()?;
        let has_key =
            interruptibly(py, |poll| intake.add_json_file(&path, &keys, total_bytes, poll))?;
        Ok(keys.texts().zip(has_key).filter(|pair| pair.1).map(|pair| pair.0.into()).collect())
    }

    /// A hint that the set will have this many rows in all.
    fn expect_rows(&mut self, py: Python, rows: usize) -> PyResult<()> {
        let intake = self.0.as_mut().ok_or_else(finished)?;
        py.detach(|| intake.expect_rows(rows));
        Ok(())
    }

    /// Whether no row has come yet, valid or not.
    fn is_untouched(&self) -> PyResult<bool> {
        Ok(self.0.as_ref().ok_or_else(finished)?.is_untouched())
    }

    /// The set, how many rows were skipped, and why.
    fn finish(&mut self, py: Python) -> PyResult<(Examples, usize, Vec<String>)> {
        let intake = self.0.take().ok_or_else(finished)?;
        let (set, skipped) = py.detach(|| intake.finish()).or_raise()?;
        Ok((set.into(), skipped.count, skipped.reasons))
    }
}
