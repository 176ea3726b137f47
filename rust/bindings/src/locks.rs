//! Locks that do not hang a forked child.
//!
//! A child has only the thread that forked, so a lock that another thread held is never released
//! there, and what it guards may be half changed.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, TryLockError};

use ferrostep_core::{Error, Result};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::errors::OrRaise;

/// How many forks lie between the process that loaded this library and this one.
static GENERATION: AtomicU64 = AtomicU64::new(0);
/// Set during a fork, and during [`between_forks`].
static IS_GATE_CLOSED: AtomicBool = AtomicBool::new(false);

extern "C" fn close_gate() {
    while IS_GATE_CLOSED.swap(true, Acquire) {
        std::thread::yield_now();
    }
}

extern "C" fn open_gate() {
    IS_GATE_CLOSED.store(false, Release);
}

/// Call it before any lock is used.
pub fn watch_for_fork() {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Relaxed);
            open_gate();
        }
        static WATCHING: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handlers only use atomics and yield, which is allowed around a fork.
        WATCHING.call_once(|| unsafe {
            libc::pthread_atfork(Some(close_gate), Some(open_gate), Some(in_child));
        });
    }
}

/// Runs `work` while no thread forks or is in this function. It must not wait for anything.
fn between_forks<R>(work: impl FnOnce() -> R) -> R {
    struct Reopen;
    impl Drop for Reopen {
        fn drop(&mut self) {
            open_gate();
        }
    }
    close_gate();
    let _reopen = Reopen;
    work()
}

/// A value that is only ever copied or replaced. A fork waits for that, so a child can use it.
#[derive(Default)]
pub struct Published<T>(Mutex<T>);

impl<T: Clone> Published<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn get(&self) -> T {
        between_forks(|| self.0.lock().expect("held only to copy or assign").clone())
    }

    /// The old value is freed after the lock is.
    pub fn set(&self, mut value: T) {
        between_forks(|| {
            std::mem::swap(&mut value, &mut self.0.lock().expect("held only to copy or assign"));
        });
    }
}

/// A mutex for long work. A child that inherits it locked gets an error.
#[derive(Default)]
pub struct Lock<T> {
    mutex: Mutex<T>,
    /// The last generation in which it was found free.
    free_in: AtomicU64,
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self { mutex: Mutex::new(value), free_in: AtomicU64::new(0) }
    }

    /// The mutex, unless it has been held since before a fork.
    pub fn usable(&self) -> Result<&Mutex<T>> {
        let is_known = || self.free_in.load(Acquire) == GENERATION.load(Relaxed);
        // Until it is known to be free, no thread of this process has taken it.
        let is_found_free = || {
            let is_free = !matches!(self.mutex.try_lock(), Err(TryLockError::WouldBlock));
            if is_free {
                self.free_in.store(GENERATION.load(Relaxed), Release);
            }
            is_free
        };
        if is_known() || between_forks(|| is_known() || is_found_free()) {
            return Ok(&self.mutex);
        }
        let reason = "this process was forked while another thread was using this object, so its \
            copy may be half changed; fork between calls, or start processes with \"spawn\"";
        Err(Error::Caller(reason.into()))
    }

    /// Waits for its turn without holding the GIL.
    pub fn lock(&self, py: Python) -> PyResult<MutexGuard<'_, T>> {
        let failed = |_| PyRuntimeError::new_err("an earlier call failed inside ferrostep");
        self.usable().or_raise()?.lock_py_attached(py).map_err(failed)
    }
}
