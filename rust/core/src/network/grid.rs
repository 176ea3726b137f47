//! How a step keeps a matrix: in blocks of as many lines as a vector has lanes.
//!
//! A block of a level's values is a group of rows, with one vector for each unit. Turned, a block
//! is a group of units, with one vector for each row.

use std::ops::Range;
use std::sync::LazyLock;

use super::product::{Factors, Strided};
use crate::Result;
use crate::runtime::lanes::{Lanes, MAX_LEN, OnLanes, Real, Tiles};
use crate::runtime::memory::Aligned;

/// A loop of up to 16 turns. If the compiler leaves one over vectors rolled, they stay in memory.
macro_rules! unrolled {
    ($index:ident < $count:expr => $body:expr) => {
        unrolled!($index < $count, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15, $body)
    };
    ($index:ident < $count:expr, $($turn:literal)*, $body:expr) => {{$(
        if const { $turn < $count } {
            let $index: usize = const { $turn % $count };
            $body
        }
    )*}};
}

pub(super) use unrolled;

/// The number of f32 values in this machine's vectors.
pub(super) fn lane_count() -> usize {
    struct Count;
    impl OnLanes<f32> for Count {
        type Output = usize;

        fn run<V: Lanes<Real = f32>>(self) -> usize {
            V::LEN
        }
    }
    static COUNT: LazyLock<usize> = LazyLock::new(|| f32::on_widest_lanes(Count));
    *COUNT
}

/// Threads share a grid, and each writes its own part.
pub(super) struct Grid {
    _storage: Aligned<f32>,
    start: *mut f32,
    blocks: usize,
    /// The vectors from one block to the next.
    stride: usize,
}

// SAFETY: `start` points into the grid's own storage, and only unsafe code goes through it.
unsafe impl Send for Grid {}
// SAFETY: as above.
unsafe impl Sync for Grid {}

impl Grid {
    /// Zeros for `lines` lines of `len` values, with room for a square to start at any of them.
    pub fn new(lines: usize, len: usize) -> Result<Self> {
        let lanes = lane_count();
        // A further cache line keeps the blocks from competing for the same cache sets.
        let stride = (len + lanes - 1).next_multiple_of(4) + MAX_LEN / lanes;
        let blocks = lines.div_ceil(lanes);
        let mut storage = Aligned::zeroed(blocks.saturating_mul(stride * lanes))?;
        Ok(Self { start: storage.as_mut_ptr(), _storage: storage, blocks, stride })
    }

    pub fn is_empty(&self) -> bool {
        self.blocks == 0
    }

    /// These vectors of a block.
    ///
    /// # Safety
    /// `V` must be this machine's lanes, and nothing may write the vectors while they are in use.
    #[inline(always)]
    pub unsafe fn read<V: Tiles>(&self, block: usize, vectors: Range<usize>) -> &[V] {
        // SAFETY: `locate` checks the range, and the storage is aligned for any lanes.
        unsafe { &*self.locate(block, vectors) }
    }

    /// # Safety
    /// As for `read`, and nothing else may read them either.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn write<V: Tiles>(&self, block: usize, vectors: Range<usize>) -> &mut [V] {
        // SAFETY: as in `read`.
        unsafe { &mut *self.locate(block, vectors) }
    }

    #[inline(always)]
    fn locate<V: Tiles>(&self, block: usize, vectors: Range<usize>) -> *mut [V] {
        assert!(block < self.blocks && vectors.start <= vectors.end && vectors.end <= self.stride);
        let start = self.start.cast::<V>().wrapping_add(block * self.stride + vectors.start);
        std::ptr::slice_from_raw_parts_mut(start, vectors.len())
    }

    /// As a matrix with a column for each line, from this block and this position on.
    pub fn columns(&self, block: usize, position: usize) -> Strided {
        let lanes = lane_count();
        Strided {
            start: self.start.wrapping_add((block * self.stride + position) * lanes),
            row_stride: lanes as isize,
            vector_stride: (self.stride * lanes) as isize,
            is_padded: true,
        }
    }

    /// The same matrix, to be read one value at a time.
    pub fn factors(&self, position: usize) -> Factors {
        let Strided { start, row_stride, vector_stride, .. } = self.columns(0, position);
        Factors { start, row_stride, stride: 1, runs: (row_stride as usize, vector_stride) }
    }
}

/// Fills the start of `out` with the transpose of `square`.
#[inline(always)]
pub(super) fn store_turned<V: Tiles>(mut square: [V; MAX_LEN], out: &mut [V]) {
    V::transpose(&mut square);
    let out = &mut out[..V::LEN];
    unrolled!(at < V::LEN => out[at] = square[at]);
}

/// The square that `vectors` begins with.
#[inline(always)]
pub(super) fn load_square<V: Tiles>(vectors: &[V]) -> [V; MAX_LEN] {
    let (mut square, vectors) = ([V::splat(0.0); MAX_LEN], &vectors[..V::LEN]);
    unrolled!(at < V::LEN => square[at] = vectors[at]);
    square
}

/// The first `V::LEN` of the values.
#[inline(always)]
pub(super) fn from_array<V: Tiles>(values: &[f32; MAX_LEN]) -> V {
    // SAFETY: no lanes are longer than the array.
    unsafe { V::load(values.as_ptr()) }
}

/// The inverse of [`from_array`], with zeros after the lanes.
#[inline(always)]
pub(super) fn to_array<V: Tiles>(vector: V) -> [f32; MAX_LEN] {
    let mut values = [0.0; MAX_LEN];
    // SAFETY: no lanes are longer than the array.
    unsafe { vector.store(values.as_mut_ptr()) };
    values
}

/// The sum of the lanes.
#[inline(always)]
pub(super) fn total<V: Tiles>(vector: V) -> f64 {
    to_array(vector).iter().map(|&value| f64::from(value)).sum()
}
