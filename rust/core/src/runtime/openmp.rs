//! Borrows a host library's OpenMP threads.
//!
//! They keep spinning after the host's own work, so waking ours would put two threads on a core.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};

use super::pool::{self, Job};

type Region = extern "C" fn(*mut c_void);

/// Entry points of the GNU OpenMP interface, which LLVM's and Intel's runtimes also export.
#[derive(Clone, Copy)]
pub struct OpenMp {
    parallel: extern "C" fn(Region, *mut c_void, c_uint, c_uint),
    thread_num: extern "C" fn() -> c_int,
}

thread_local!(static BORROWED: Cell<Option<OpenMp>> = const { Cell::new(None) });

pub(super) fn borrowed() -> Option<OpenMp> {
    BORROWED.get()
}

impl OpenMp {
    /// # Safety
    /// The addresses must be `GOMP_parallel` and `omp_get_thread_num` of a library that stays loaded.
    pub unsafe fn new(parallel: usize, thread_num: usize) -> Self {
        pool::watch_for_fork();
        // SAFETY: the caller vouches for both signatures.
        #[allow(clippy::missing_transmute_annotations)]
        unsafe {
            Self {
                parallel: std::mem::transmute(parallel),
                thread_num: std::mem::transmute(thread_num),
            }
        }
    }

    /// Runs `work` with its parallel parts on `runtime`'s threads, if there is one.
    pub fn lend<R>(runtime: Option<Self>, work: impl FnOnce() -> R) -> R {
        let before = BORROWED.replace(runtime);
        let result = work();
        BORROWED.set(before);
        result
    }

    pub(super) fn run(self, threads: usize, job: &Job) {
        extern "C" fn region(shared: *mut c_void) {
            // SAFETY: `shared` is the tuple below, which outlives the parallel region.
            let (runtime, threads, job) = unsafe { *shared.cast::<(OpenMp, usize, &Job)>() };
            let index = (runtime.thread_num)() as usize;
            if index < threads {
                job.run(index);
            }
        }
        let mut shared = (self, threads, job);
        // Zero asks for the host's usual team: another size would make it respawn threads.
        (self.parallel)(region, (&raw mut shared).cast(), 0, 0);
    }
}
