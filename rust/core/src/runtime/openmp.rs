//! Borrows a host library's OpenMP threads.
//!
//! They keep spinning after the host's own work, so waking ours would put two threads on a core.

use std::ffi::{c_int, c_uint, c_void};

type Region = extern "C" fn(*mut c_void);

/// Entry points of the GNU OpenMP interface, which LLVM's and Intel's runtimes also export.
#[derive(Clone, Copy)]
pub struct OpenMp {
    parallel: extern "C" fn(Region, *mut c_void, c_uint, c_uint),
    thread_num: extern "C" fn() -> c_int,
}

impl OpenMp {
    /// From the addresses of the two functions.
    ///
    /// # Safety
    /// The addresses must be `GOMP_parallel` and `omp_get_thread_num` of a library that stays loaded.
    pub unsafe fn new(parallel: usize, thread_num: usize) -> Self {
        // SAFETY: the caller vouches for both signatures.
        #[allow(clippy::missing_transmute_annotations)]
        unsafe {
            Self {
                parallel: std::mem::transmute(parallel),
                thread_num: std::mem::transmute(thread_num),
            }
        }
    }

    /// Calls `work`, which must not unwind, with the number of each thread of the host's team.
    pub(super) fn run(self, work: &(dyn Fn(usize) + Sync)) {
        extern "C" fn region(shared: *mut c_void) {
            // SAFETY: `shared` is the tuple below, which outlives the parallel region.
            let (runtime, work) = unsafe { *shared.cast::<(OpenMp, &(dyn Fn(usize) + Sync))>() };
            work((runtime.thread_num)() as usize);
        }
        let mut shared = (self, work);
        // Zero asks for the host's usual team: another size would make it respawn threads.
        (self.parallel)(region, (&raw mut shared).cast(), 0, 0);
    }
}
