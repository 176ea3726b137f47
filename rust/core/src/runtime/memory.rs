//! Large allocations: fallible, aligned, and on huge pages where the system offers them.

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use crate::{Error, Result};

/// The size of a cache line, in bytes.
pub const CACHE_LINE: usize = 64;

/// Zeroed values that start on a cache line.
pub struct Aligned<T> {
    storage: Vec<T>,
    start: usize,
    len: usize,
}

impl<T: Pod> Aligned<T> {
    /// `len` zeros, unless the system refuses the memory.
    pub fn zeroed(len: usize) -> Result<Self> {
        let storage: Vec<T> = zeroed(len.saturating_add(CACHE_LINE / size_of::<T>()))?;
        let start = first_on_a_line(&storage);
        Ok(Self { storage, start, len })
    }

    /// For another form of data that is already in memory. Fails as `Vec::clone` does.
    pub fn zeroed_or_abort(len: usize) -> Self {
        let layout = std::alloc::Layout::array::<T>(len).expect("the size of existing data");
        Self::zeroed(len).unwrap_or_else(|_| std::alloc::handle_alloc_error(layout))
    }
}

fn first_on_a_line<T>(storage: &[T]) -> usize {
    storage.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>()
}

impl<T> Deref for Aligned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.storage[self.start..][..self.len]
    }
}

impl<T> DerefMut for Aligned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.storage[self.start..][..self.len]
    }
}

/// `len` zeros, unless the system refuses the memory.
pub fn zeroed<T: Pod>(len: usize) -> Result<Vec<T>> {
    let values = bytemuck::try_zeroed_vec(len).map_err(|()| refused::<T>(len))?;
    prefer_huge_pages(&values);
    Ok(values)
}

/// A copy, or an error if there is no memory for one.
pub fn copied(values: &[f32]) -> Result<Aligned<f32>> {
    let mut copy = Aligned::zeroed(values.len())?;
    copy.copy_from_slice(values);
    Ok(copy)
}

/// Makes room for `more` values.
pub fn reserve<T>(values: &mut Vec<T>, more: usize) -> Result<()> {
    if values.capacity() - values.len() < more {
        values.try_reserve(more).map_err(|_| refused::<T>(values.len().saturating_add(more)))?;
        prefer_huge_pages(values);
    }
    Ok(())
}

/// Makes room for `more` values and no further.
pub fn reserve_exact<T>(values: &mut Vec<T>, more: usize) -> Result<()> {
    values.try_reserve_exact(more).map_err(|_| refused::<T>(values.len().saturating_add(more)))?;
    prefer_huge_pages(values);
    Ok(())
}

/// Copies `parts` into one allocation, which can have huge pages where each alone could not. Also
/// gives the start and end of each, which begins on a cache line.
pub fn joined<'a>(
    parts: impl Iterator<Item = &'a [u8]> + Clone,
) -> Result<(Vec<u8>, Vec<[usize; 2]>)> {
    let (mut bytes, mut places) = (Vec::new(), Vec::new());
    reserve(&mut bytes, parts.clone().map(|part| part.len() + CACHE_LINE).sum())?;
    for part in parts {
        let start = bytes.len() + first_on_a_line(&bytes[bytes.len()..]);
        bytes.resize(start, 0);
        bytes.extend_from_slice(part);
        places.push([start, bytes.len()]);
    }
    Ok((bytes, places))
}

fn refused<T>(len: usize) -> Error {
    Error::Memory(format!("cannot allocate {} bytes", len as u128 * size_of::<T>() as u128))
}

fn prefer_huge_pages<T>(values: &Vec<T>) {
    prefer_huge_pages_at(values.as_ptr().addr(), values.capacity() * size_of::<T>());
}

/// Asks for huge pages for a large allocation that has not yet been written.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn prefer_huge_pages_at(address: usize, bytes: usize) {
    #[cfg(target_os = "linux")]
    if bytes >= 4 << 20 {
        // Rounding outward keeps the allocator's mapping in one piece, so it can grow in place.
        // SAFETY: neither call touches memory, and the advice changes no content.
        unsafe {
            let lead = address % libc::sysconf(libc::_SC_PAGESIZE) as usize;
            libc::madvise((address - lead) as *mut _, lead + bytes + 16, libc::MADV_HUGEPAGE);
        }
    }
}

/// Starts loading the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of the x86-64 baseline.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    let _ = address;
}

impl<T: Pod> From<&[T]> for Aligned<T> {
    /// Aborts, as `Vec::from` does, if memory has run out.
    fn from(values: &[T]) -> Self {
        let mut storage = Vec::with_capacity(values.len() + CACHE_LINE / size_of::<T>());
        prefer_huge_pages(&storage);
        let start = first_on_a_line(&storage);
        storage.resize(start, T::zeroed());
        storage.extend_from_slice(values);
        Self { storage, start, len: values.len() }
    }
}

impl<T: Pod> Clone for Aligned<T> {
    fn clone(&self) -> Self {
        Self::from(&**self)
    }
}
