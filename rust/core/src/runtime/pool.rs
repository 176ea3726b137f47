//! The worker threads.
//!
//! A training step can be shorter than the time it takes to wake a thread, and rayon's pool hangs
//! in a forked child. So workers spin briefly before they sleep, the caller withdraws a job from
//! any worker that has not yet picked it up, and a forked child starts with no workers.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::openmp::OpenMp;
use crate::Result;
use crate::error::{ensure, invalid};

/// The most threads that may be asked for.
pub const MAX_THREADS: usize = 1024;
/// A few times the cost of a wake-up, so that back-to-back steps find their workers awake.
const SPIN: Duration = Duration::from_micros(150);

static CHOSEN_THREADS: AtomicUsize = AtomicUsize::new(0);
static DEFAULT_THREADS: AtomicUsize = AtomicUsize::new(0);
static WORKERS: AtomicPtr<Mutex<Vec<Worker>>> = AtomicPtr::new(null_mut());
static FORKED: AtomicBool = AtomicBool::new(false);

/// A library that has threads of its own, and that the engine is working for.
#[derive(Clone, Copy)]
pub struct Host {
    /// Its threads, if they can be borrowed.
    pub openmp: Option<OpenMp>,
    /// The most threads that its user allows.
    pub threads: usize,
}

thread_local!(static HOST: Cell<Option<Host>> = const { Cell::new(None) });

impl Host {
    /// Runs `work` with its parallel parts on the host's threads, and within the host's limit.
    pub fn lend<R>(self, work: impl FnOnce() -> R) -> R {
        struct Restore(Option<Host>);
        impl Drop for Restore {
            fn drop(&mut self) {
                HOST.set(self.0);
            }
        }
        watch_for_fork();
        let _restore = Restore(HOST.replace(Some(self)));
        work()
    }
}

pub(super) fn requested_threads() -> Result<Option<usize>> {
    let Some(text) = super::variable("FERROSTEP_NUM_THREADS") else { return Ok(None) };
    let count = text.parse().ok().filter(|count| (1..=MAX_THREADS).contains(count));
    count.map(Some).ok_or_else(|| {
        invalid!("FERROSTEP_NUM_THREADS must be from 1 to {MAX_THREADS}, got {text:?}")
    })
}

/// Sets how many threads the engine uses from now on.
pub fn set_num_threads(count: usize) -> Result<()> {
    ensure!(
        (1..=MAX_THREADS).contains(&count),
        "the number of threads must be from 1 to {MAX_THREADS}, got {count}"
    );
    CHOSEN_THREADS.store(count, Relaxed);
    Ok(())
}

/// The chosen count, else `FERROSTEP_NUM_THREADS`, else what affinity and CPU quota allow. Within
/// [`Host::lend`], it is no more than the host allows.
pub fn num_threads() -> usize {
    HOST.get().map_or(usize::MAX, |host| host.threads.max(1)).min(own_threads())
}

fn own_threads() -> usize {
    match (CHOSEN_THREADS.load(Relaxed), DEFAULT_THREADS.load(Relaxed)) {
        (0, 0) => {
            watch_for_fork();
            let allowed = || thread::available_parallelism().map_or(1, usize::from);
            let count = requested_threads().ok().flatten().unwrap_or_else(allowed);
            DEFAULT_THREADS.store(count, Relaxed);
            count
        }
        (0, count) | (count, _) => count,
    }
}

/// Makes a forked child start its own workers, and leave a host's alone, since those would hang.
pub fn watch_for_fork() {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            WORKERS.store(null_mut(), Relaxed);
            DEFAULT_THREADS.store(0, Relaxed);
            FORKED.store(true, Relaxed);
        }
        static WATCHING: AtomicBool = AtomicBool::new(false);
        if !WATCHING.load(Relaxed) && !WATCHING.swap(true, Relaxed) {
            // SAFETY: the handler only stores to atomics, which is allowed after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
    }
}

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    fn run(&self, thread: usize) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (self.work)(thread))) {
            *self.panic.lock().expect("held only to assign") = Some(panic);
        }
    }
}

/// Null when idle, [`TAKEN`] while the worker runs, otherwise a posted job.
#[repr(align(128))]
struct Mailbox(AtomicPtr<Job<'static>>);

const TAKEN: *mut Job<'static> = std::ptr::dangling_mut();

struct Worker {
    mailbox: Arc<Mailbox>,
    thread: Thread,
}

impl Worker {
    fn spawn(index: usize) -> Option<Self> {
        let mailbox = Arc::new(Mailbox(AtomicPtr::new(null_mut())));
        let theirs = Arc::clone(&mailbox);
        let builder = thread::Builder::new().name(format!("ferrostep-{index}"));
        let handle = builder.spawn(move || serve(&theirs.0, index)).ok()?;
        Some(Self { mailbox, thread: handle.thread().clone() })
    }
}

fn serve(mailbox: &AtomicPtr<Job<'static>>, index: usize) {
    loop {
        wait_until(|| !mailbox.load(Relaxed).is_null(), thread::park);
        let job = mailbox.load(Relaxed);
        if !job.is_null() && mailbox.compare_exchange(job, TAKEN, Acquire, Relaxed).is_ok() {
            // SAFETY: `team` keeps a job alive until every worker that took it has reset its mailbox.
            unsafe { &*job }.run(index);
            mailbox.store(null_mut(), Release);
        }
    }
}

/// Spins for [`SPIN`], then calls `rest` between looks.
fn wait_until(ready: impl Fn() -> bool, rest: impl Fn()) {
    let mut started = None;
    loop {
        for _ in 0..256 {
            if ready() {
                return;
            }
            std::hint::spin_loop();
        }
        if started.get_or_insert_with(Instant::now).elapsed() < SPIN {
            // On a crowded machine the thread that we wait for may need this core.
            thread::yield_now();
        } else {
            rest();
        }
    }
}

fn workers() -> &'static Mutex<Vec<Worker>> {
    if WORKERS.load(Acquire).is_null() {
        watch_for_fork();
        let fresh = Box::into_raw(Box::default());
        let _ = WORKERS.compare_exchange(null_mut(), fresh, Release, Relaxed);
    }
    // SAFETY: the pointer is a leaked box, and only a fork, which this thread is not in, resets it.
    unsafe { &*WORKERS.load(Acquire) }
}

/// Calls `work(0)` here, and `work(i)` for `i < threads` on each worker that arrives before that
/// call returns. So `work(0)` must be able to finish the job alone.
pub fn team(threads: usize, work: &(dyn Fn(usize) + Sync)) {
    if threads <= 1 {
        return work(0);
    }
    let job = Job { work, panic: Mutex::new(None) };
    if let Some(runtime) = HOST.get().and_then(|host| host.openmp).filter(|_| !FORKED.load(Relaxed))
    {
        runtime.run(&|index| {
            if index < threads {
                job.run(index)
            }
        });
    } else if let Ok(mut workers) = workers().try_lock() {
        while workers.len() + 1 < threads {
            let Some(worker) = Worker::spawn(workers.len() + 1) else { break };
            workers.push(worker);
        }
        let crew = &workers[..workers.len().min(threads - 1)];
        let posted = (&raw const job).cast::<Job<'static>>().cast_mut();
        for worker in crew {
            worker.mailbox.0.store(posted, Release);
            worker.thread.unpark();
        }
        job.run(0);
        for Worker { mailbox, .. } in crew {
            if mailbox.0.compare_exchange(posted, null_mut(), Acquire, Acquire).is_err() {
                let nap = || thread::sleep(Duration::from_micros(20));
                wait_until(|| mailbox.0.load(Acquire).is_null(), nap);
            }
        }
    } else {
        // Another caller has the workers.
        job.run(0);
    }
    if let Ok(Some(panic)) = job.panic.into_inner() {
        resume_unwind(panic);
    }
}
