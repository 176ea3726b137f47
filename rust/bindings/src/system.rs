//! Threads, the instruction set, and atomic files.

use std::path::PathBuf;

use ferrostep_core::runtime::{self, pool, simd};
use ferrostep_core::{Error, storage};
use numpy::PyReadonlyArray1;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arguments::read;
use crate::errors::OrRaise;

/// Set how many threads ferrostep uses. Results do not depend on it.
#[pyfunction]
pub fn set_num_threads(count: &Bound<PyAny>) -> PyResult<()> {
    pool::set_num_threads(read("the number of threads", count)?).or_raise()
}

/// How many threads ferrostep uses.
///
/// Unless set here or by FERROSTEP_NUM_THREADS, it is what CPU affinity and container quotas allow.
#[pyfunction]
pub fn get_num_threads() -> PyResult<usize> {
    runtime::check_environment().or_raise().map(|()| pool::num_threads())
}

/// The instruction set in use: "avx512", "avx2", "neon" or "scalar".
///
/// FERROSTEP_SIMD, set before the first use, forces a lower one.
#[pyfunction]
pub fn simd_level() -> PyResult<&'static str> {
    runtime::check_environment().or_raise().map(|()| simd::level().name())
}

/// A temporary file that takes its target's place on `close(True)`.
#[pyclass(module = "ferrostep._core")]
pub struct Replacement {
    #[pyo3(get)]
    path: PathBuf,
    target: PathBuf,
    inner: Option<storage::Replacement>,
}

#[pymethods]
impl Replacement {
    #[new]
    fn new(target: PathBuf) -> PyResult<Self> {
        let inner = storage::Replacement::new(&target).or_raise()?;
        Ok(Self { path: inner.temporary_path().into(), target, inner: Some(inner) })
    }

    fn append(&mut self, py: Python, content: PyReadonlyArray1<u8>) -> PyResult<()> {
        let inner =
            self.inner.as_mut().ok_or_else(|| PyValueError::new_err("the file is closed"))?;
        let content = content.as_slice()?;
        py.detach(|| inner.append(content)).map_err(Error::io(&self.target)).or_raise()
    }

    fn close(&mut self, py: Python, commit: bool) -> PyResult<()> {
        let kept = self.inner.take().filter(|_| commit);
        py.detach(|| kept.map_or(Ok(()), storage::Replacement::commit)).or_raise()
    }
}
