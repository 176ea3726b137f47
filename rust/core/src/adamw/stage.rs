//! Scratch space on the stack, for values on their way to or from the kernel.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;

/// How many values the kernel holds at once, and how many share a scale in a blockwise format.
pub(super) const BLOCK: usize = 256;
/// How many values of a gradient are converted, or have their squares summed, at once.
pub(super) const PIECE: usize = 16 * BLOCK;

/// Cuts `all` into runs of `size` elements.
#[inline(always)]
pub(super) fn blocks(all: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(size).map(move |start| start..all.end.min(start + size))
}

/// Room for `N` values of any element type.
#[repr(align(64))]
pub(super) struct Stage<const N: usize = BLOCK>(MaybeUninit<[f64; N]>);

impl<const N: usize> Stage<N> {
    #[inline(always)]
    pub fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    /// Where `len` values may be written.
    #[inline(always)]
    pub fn room<T>(&mut self, len: usize) -> *mut T {
        assert!(size_of::<T>() <= size_of::<f64>() && len <= N);
        self.0.as_mut_ptr().cast()
    }

    /// Holds `len` zeros.
    #[inline(always)]
    pub fn zeros<T: bytemuck::Pod>(&mut self, len: usize) -> &mut [T] {
        let start = self.room::<T>(len);
        // SAFETY: the stage is aligned and has the room, and zeros are a valid `Pod`.
        unsafe {
            start.write_bytes(0, len);
            slice::from_raw_parts_mut(start, len)
        }
    }
}
