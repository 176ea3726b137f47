//! Ways to spread work over the [`pool`]. None lets the thread count change a result.

use std::mem::MaybeUninit;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{memory, pool};
use crate::{Error, Poll, Result};

/// How long a thread waits before it helps another. Taking a task drags its data to another core and
/// later back, which costs more than waiting for an owner that is only a little behind.
const PATIENCE: Duration = Duration::from_micros(5);

#[repr(align(128))]
struct Cursor(AtomicUsize);

/// Calls `work(task)` once for each task.
///
/// Each thread starts on its own run of tasks, the same on every call so that their data stays in
/// its cache, and then helps the others.
pub fn for_each(tasks: usize, work: impl Fn(usize) + Sync) {
    let threads = if tasks > 1 { pool::num_threads().min(tasks) } else { 1 };
    if threads == 1 {
        return (0..tasks).for_each(work);
    }
    let first_task = |thread: usize| thread * tasks / threads;
    let cursors: SmallVec<[Cursor; 16]> =
        (0..threads).map(|thread| Cursor(first_task(thread).into())).collect();
    pool::team(threads, &|me| {
        let mut idle_since = None;
        for owner in (me..threads).chain(0..me) {
            let (cursor, end) = (&cursors[owner].0, first_task(owner + 1));
            while cursor.load(Relaxed) < end {
                if owner != me && idle_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
                    (0..8).for_each(|_| std::hint::spin_loop());
                    continue;
                }
                let task = cursor.fetch_add(1, Relaxed);
                if task < end {
                    work(task);
                }
            }
        }
    });
}

/// Calls `work(index, chunk)` for each chunk of `values`.
pub fn for_each_chunk<T: Send>(
    values: &mut [T],
    size: usize,
    work: impl Fn(usize, &mut [T]) + Sync,
) {
    let (len, size) = (values.len(), size.max(1));
    let shared = Disjoint::new(values);
    for_each(len.div_ceil(size), |index| {
        let start = index * size;
        // SAFETY: each index runs once, and chunks do not overlap.
        work(index, unsafe { shared.slice(start, size.min(len - start)) });
    });
}

/// A new vector, of which `work(index, chunk)` gets each chunk as zeros. Zeroing a chunk just before
/// its use shares that among the threads, and leaves the chunk in cache.
pub fn build<T: bytemuck::Pod + Send>(
    len: usize,
    size: usize,
    work: impl Fn(usize, &mut [T]) + Sync,
) -> Result<Vec<T>> {
    let mut values = Vec::new();
    memory::reserve(&mut values, len)?;
    for_each_chunk(&mut values.spare_capacity_mut()[..len], size, |index, chunk| {
        chunk.fill(MaybeUninit::zeroed());
        // SAFETY: the chunk has just been zeroed, and zeros are a valid `Pod`.
        work(index, unsafe { &mut *(std::ptr::from_mut(chunk) as *mut [T]) });
    });
    // SAFETY: every chunk has been written; a panic would not get here.
    unsafe { values.set_len(len) };
    Ok(values)
}

/// Calls `work(index, value)` for each of `values`.
pub fn for_each_mut<T: Send>(values: &mut [T], work: impl Fn(usize, &mut T) + Sync) {
    for_each_chunk(values, 1, |index, one| work(index, &mut one[0]));
}

/// `copy_from_slice`, on several threads if it is long.
pub fn copy(target: &mut [u8], source: &[u8]) {
    const CHUNK: usize = 1 << 20;
    assert_eq!(target.len(), source.len());
    for_each_chunk(target, CHUNK, |index, part| {
        part.copy_from_slice(&source[index * CHUNK..][..part.len()]);
    });
}

/// A slice of which each task writes its own part.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: `slice` obliges its callers to keep threads apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    /// Borrows `values` for as long as any part of it is in use.
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: std::marker::PhantomData }
    }

    /// # Safety
    /// No two slices in use at once may overlap.
    pub unsafe fn slice(&self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: in bounds, as `address` checks, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.address(start, len), len) }
    }

    /// Where a span starts, for a task whose own values lie scattered within it.
    pub fn address(&self, start: usize, len: usize) -> *mut T {
        assert!(start + len <= self.len);
        self.start.wrapping_add(start)
    }
}

/// Streams pieces of work through three stages: `load` fills a piece, or returns false at the end;
/// `work` runs on many pieces at once; `store` takes them in order. The earliest error wins.
pub fn pipeline<Piece: Default>(
    poll: Poll,
    load: impl FnMut(&mut Piece) -> Result<bool> + Send,
    work: impl Fn(&mut Piece) -> Result<()> + Sync,
    store: impl FnMut(&mut Piece) -> Result<()> + Send,
) -> Result<()> {
    const POISON: &str = "another stage panicked";
    let source = Mutex::new((Some(load), 0_usize));
    let sink = Mutex::new((store, 0_usize, None::<Error>));
    let turn = Condvar::new();
    pool::team(pool::num_threads(), &|thread| {
        let mut piece = Piece::default();
        loop {
            let polled = if thread == 0 { poll() } else { Ok(()) };
            let mut source = source.lock().expect(POISON);
            let Some(load) = &mut source.0 else { return };
            let loaded = polled.and_then(|()| load(&mut piece));
            let ticket = source.1;
            source.1 += 1;
            if !matches!(loaded, Ok(true)) {
                source.0 = None;
            }
            drop(source);
            if matches!(loaded, Ok(false)) {
                return;
            }
            // A panic must not keep the ticket: later pieces would wait for ever.
            let stage = std::panic::AssertUnwindSafe(|| loaded.and_then(|_| work(&mut piece)));
            let worked = std::panic::catch_unwind(stage)
                .unwrap_or_else(|_| Err(Error::Caller("internal error in a worker".into())));
            let mut sink =
                turn.wait_while(sink.lock().expect(POISON), |sink| sink.1 != ticket).expect(POISON);
            let (store, next_ticket, failure) = &mut *sink;
            *next_ticket += 1;
            turn.notify_all();
            if failure.is_none() {
                *failure = worked.and_then(|()| store(&mut piece)).err();
            }
            if failure.is_some() {
                return;
            }
        }
    });
    sink.into_inner().expect(POISON).2.map_or(Ok(()), Err)
}
