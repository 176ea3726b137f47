//! Scratch space on the stack, for values on their way to or from the kernel.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;

/// How many elements are converted or gathered at once; also the block of 8-bit moments.
pub(super) const BLOCK: usize = 256;

/// Cuts `all` into runs of `size` elements.
#[inline(always)]
pub(super) fn blocks(all: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(size).map(move |start| start..all.end.min(start + size))
}

/// Room for one block of any element type.
#[repr(align(64))]
pub(super) struct Stage(MaybeUninit<[f64; BLOCK]>);

impl Stage {
    #[inline(always)]
    pub fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    /// Where `len` values, at most a block, may be written.
    #[inline(always)]
    pub fn room<T>(&mut self, len: usize) -> *mut T {
        assert!(size_of::<T>() <= size_of::<f64>() && len <= BLOCK);
        self.0.as_mut_ptr().cast()
    }

    /// Holds `values`.
    #[inline(always)]
    pub fn collect<T: Copy>(&mut self, values: impl ExactSizeIterator<Item = T>) -> &mut [T] {
        let (start, mut len) = (self.room::<T>(values.len()), 0);
        for (index, value) in (0..BLOCK).zip(values) {
            // SAFETY: the stage is aligned, and has room for a block.
            unsafe { start.add(index).write(value) };
            len = index + 1;
        }
        // SAFETY: those values have just been written.
        unsafe { slice::from_raw_parts_mut(start, len) }
    }

    /// Holds the halves of `len` pairs, made in one loop so that they can share work.
    #[inline(always)]
    pub fn unzip<'a, A: Copy, B: Copy>(
        left: &'a mut Self,
        right: &'a mut Self,
        len: usize,
        mut pair: impl FnMut(usize) -> (A, B),
    ) -> (&'a mut [A], &'a mut [B]) {
        let (left, right) = (left.room::<A>(len), right.room::<B>(len));
        for index in 0..len {
            let (a, b) = pair(index);
            // SAFETY: both stages are aligned, and have room for `len` values.
            unsafe { (left.add(index).write(a), right.add(index).write(b)) };
        }
        // SAFETY: those values have just been written.
        unsafe { (slice::from_raw_parts_mut(left, len), slice::from_raw_parts_mut(right, len)) }
    }
}
