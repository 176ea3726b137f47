//! Where a set's values live: in memory, in a private file, or in a host's own buffer.

use std::mem::MaybeUninit;
use std::ops::Deref;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;

use super::headroom::headroom;
use super::scratch::Scratch;
use crate::Result;
use crate::error::choice;
use crate::runtime::{memory, parallel};

/// A buffer on disk gathers this much before it writes.
const WRITE_BYTES: usize = 1 << 20;
/// Up to here, asking the system about its limits would take longer than the copy.
const ALWAYS_FITS: usize = 4 << 20;
/// What one thread copies at a time.
const COPY_BYTES: usize = 256 << 10;

choice! {
    /// Where a set keeps its values.
    Storage for "storage" {
        /// In memory while they take at most half of what is left, and otherwise on disk.
        Auto = "auto",
        /// In memory.
        Memory = "memory",
        /// In a private mapped file.
        Disk = "disk",
        /// In the host's own buffers where it has some, and otherwise as for `Auto`.
        Shared = "shared",
    }
}

/// Keeps some values alive.
pub(super) type Owner = Arc<dyn Send + Sync>;

/// Values that never change, ours or a host's (a NumPy array, a mapped file).
#[derive(Clone)]
pub struct Values<T> {
    values: *const [T],
    pub(super) owner: Owner,
}

// SAFETY: the values are only read, and their owner may be used from any thread.
unsafe impl<T: Sync> Send for Values<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for Values<T> {}

impl<T> Values<T> {
    /// Values that `owner` keeps alive.
    ///
    /// # Safety
    /// `values` must be aligned and stay readable for as long as `owner` lives.
    pub unsafe fn borrowed(values: *const [T], owner: impl Send + Sync + 'static) -> Self {
        Self { values, owner: Arc::new(owner) }
    }
}

impl<T> Deref for Values<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `owner` keeps the values alive.
        unsafe { &*self.values }
    }
}

impl<T: Send + Sync + 'static> From<Vec<T>> for Values<T> {
    fn from(values: Vec<T>) -> Self {
        // SAFETY: moving a vector does not move its elements.
        unsafe { Self::borrowed(values.as_slice(), values) }
    }
}

impl<T: Send + Sync + 'static> Default for Values<T> {
    fn default() -> Self {
        Vec::new().into()
    }
}

/// The memory that the buffers of one set may take between them.
pub(super) struct Space {
    storage: Storage,
    held: AtomicUsize,
    budget: OnceLock<u64>,
}

impl Space {
    pub fn new(storage: Storage) -> Arc<Self> {
        Arc::new(Self { storage, held: AtomicUsize::new(0), budget: OnceLock::new() })
    }

    /// Whether a buffer may grow in memory from one size in bytes to another.
    fn admits(&self, from: usize, to: usize) -> bool {
        let total = (self.held.load(Relaxed) - from).saturating_add(to);
        match self.storage {
            Storage::Memory => true,
            Storage::Disk => to <= WRITE_BYTES,
            Storage::Auto | Storage::Shared => {
                total <= ALWAYS_FITS || total as u64 <= *self.budget.get_or_init(|| headroom() / 2)
            }
        }
    }
}

/// Values that grow at their end, and move to disk when their [`Space`] says so.
pub(super) struct Buffer<T> {
    space: Arc<Space>,
    /// What is not in the file.
    tail: Vec<T>,
    file: Option<Scratch>,
    written: usize,
}

impl<T: Pod + Send + Sync> Buffer<T> {
    pub fn new(space: &Arc<Space>) -> Self {
        Self { space: Arc::clone(space), tail: Vec::new(), file: None, written: 0 }
    }

    pub fn len(&self) -> usize {
        self.written + self.tail.len()
    }

    #[inline]
    pub fn extend(&mut self, values: &[T]) -> Result<()> {
        if values.len() > self.room() || size_of_val(values) > COPY_BYTES {
            return self.extend_slowly(values);
        }
        self.tail.extend_from_slice(values);
        Ok(())
    }

    fn room(&self) -> usize {
        self.tail.capacity() - self.tail.len()
    }

    fn extend_slowly(&mut self, values: &[T]) -> Result<()> {
        if values.len() > self.room() {
            // Small steps, since unused capacity counts against a process's limit too.
            let step = self.tail.len() / if self.tail.len() < WRITE_BYTES { 1 } else { 4 };
            self.grow_to(self.tail.len() + values.len().max(step))?;
        }
        if values.len() > self.room() {
            self.flush()?;
        }
        if values.len() > self.room() {
            return self.write(values);
        }
        let (len, chunk) = (self.tail.len(), COPY_BYTES / size_of::<T>());
        let spare = &mut self.tail.spare_capacity_mut()[..values.len()];
        parallel::for_each_chunk(spare, chunk, |index, out: &mut [MaybeUninit<T>]| {
            let part = &values[index * chunk..][..out.len()];
            // SAFETY: both hold `out.len()` values, and `out` is ours alone.
            unsafe {
                out.as_mut_ptr().cast::<T>().copy_from_nonoverlapping(part.as_ptr(), part.len())
            }
        });
        // SAFETY: the chunks have filled that many values.
        unsafe { self.tail.set_len(len + values.len()) };
        Ok(())
    }

    /// A hint that the buffer will grow to this many times its size.
    pub fn expect_growth(&mut self, factor: f64) {
        // If the hint is right, the same error comes again when the values do.
        let _ = self.grow_to((self.len() as f64 * factor).ceil() as usize);
    }

    /// Makes room in memory, or else moves to disk.
    fn grow_to(&mut self, capacity: usize) -> Result<()> {
        let [from, to] =
            [self.tail.capacity(), capacity].map(|len| len.saturating_mul(size_of::<T>()));
        if self.file.is_some() || to <= from {
            return Ok(());
        }
        if self.space.admits(from, to) {
            let more = capacity - self.tail.len();
            match memory::reserve_exact(&mut self.tail, more) {
                Ok(()) => {
                    self.space
                        .held
                        .fetch_add(self.tail.capacity() * size_of::<T>() - from, Relaxed);
                    return Ok(());
                }
                Err(error) if self.space.storage == Storage::Memory => return Err(error),
                Err(_) => {}
            }
        }
        self.flush()?;
        self.space.held.fetch_sub(from, Relaxed);
        self.tail = Vec::new();
        memory::reserve_exact(&mut self.tail, WRITE_BYTES / size_of::<T>())
    }

    fn flush(&mut self) -> Result<()> {
        let tail = std::mem::take(&mut self.tail);
        let outcome = self.write(&tail);
        self.tail = tail;
        outcome.map(|()| self.tail.clear())
    }

    fn write(&mut self, values: &[T]) -> Result<()> {
        let mut file = self.file.take().map_or_else(Scratch::new, Ok)?;
        // A failure drops the file. The first write then leaves the buffer whole, in memory, and a
        // later one ends the reading.
        file.append(bytemuck::cast_slice(values))?;
        (self.file, self.written) = (Some(file), self.written + values.len());
        Ok(())
    }

    pub fn finish(mut self) -> Result<Values<T>> {
        if self.len() == 0 || (self.file.is_none() && self.space.storage != Storage::Disk) {
            self.tail.shrink_to_fit();
            return Ok(self.tail.into());
        }
        self.flush()?;
        let map = self.file.expect("just written").map()?;
        // SAFETY: the map starts on a page, and moving it does not move its content.
        Ok(unsafe { Values::borrowed(bytemuck::cast_slice(&map), map) })
    }
}
