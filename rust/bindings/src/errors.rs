//! Errors in both directions, and Ctrl-C.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use ferrostep_core::{Error, Poll};
use pyo3::exceptions::{
    PyFloatingPointError, PyMemoryError, PyOSError, PyRuntimeError, PyTypeError, PyValueError,
};
use pyo3::prelude::*;

pub fn to_python(error: Error) -> PyErr {
    match error {
        Error::Value(message) => PyValueError::new_err(message),
        Error::Type(message) => PyTypeError::new_err(message),
        Error::NotFinite(message) => PyFloatingPointError::new_err(message),
        Error::Memory(message) => PyMemoryError::new_err(message),
        Error::Io { path, source } => match source.raw_os_error() {
            // Given a number, OSError picks its subclass. Windows' numbers are not errno's.
            Some(code) if cfg!(unix) => {
                let text = source.to_string().replace(&format!(" (os error {code})"), "");
                PyOSError::new_err((code, text, path.into_os_string()))
            }
            _ => std::io::Error::new(source.kind(), format!("{}: {source}", path.display())).into(),
        },
        Error::Caller(source) => match source.downcast::<PyErr>() {
            Ok(error) => *error,
            Err(other) => PyRuntimeError::new_err(other.to_string()),
        },
    }
}

/// Carries a Python exception through the core.
pub fn from_python(error: PyErr) -> Error {
    Error::Caller(Box::new(error))
}

pub fn wrong_type(field: &str, expected: &str, value: &Bound<PyAny>) -> PyErr {
    let found =
        value.get_type().name().map_or_else(|_| "another type".into(), |name| name.to_string());
    PyTypeError::new_err(format!("{field} must be {expected}, not {found}"))
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for ferrostep_core::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(to_python)
    }
}

/// Spaces out visits to Python, each of which may have to wait for the GIL.
pub struct Throttle(Mutex<Instant>);

impl Throttle {
    const INTERVAL: Duration = Duration::from_millis(50);

    pub fn new() -> Self {
        Self(Mutex::new(Instant::now()))
    }

    /// Now and then, runs signal handlers and then `visit`.
    pub fn visit(&self, visit: impl FnOnce(Python) -> PyResult<()>) -> ferrostep_core::Result<()> {
        let mut last = self.0.lock().expect("held only to assign");
        if last.elapsed() < Self::INTERVAL {
            return Ok(());
        }
        *last = Instant::now();
        drop(last);
        Python::attach(|py| py.check_signals().and_then(|()| visit(py))).map_err(from_python)
    }
}

/// Runs `work` without the GIL, with a poll that raises `KeyboardInterrupt`.
pub fn interruptibly<T: Send>(
    py: Python,
    work: impl FnOnce(Poll) -> ferrostep_core::Result<T> + Send,
) -> PyResult<T> {
    let throttle = Throttle::new();
    py.detach(|| work(&|| throttle.visit(|_| Ok(())))).or_raise()
}

/// Releases the GIL only for long work: getting it back from a busy thread takes milliseconds.
pub fn detach_if<T: Send>(py: Python, is_long: bool, work: impl FnOnce() -> T + Send) -> T {
    if is_long { py.detach(work) } else { work() }
}
