//! The matrix product, tile by tile and in place.
//!
//! faer first copies its operands into panels, which pays only when each is used many times. At
//! batch 32 the copies cost about as much as the arithmetic. Each sum is taken in the order of its
//! terms, so cutting a product by rows or by columns changes no bit.

use std::array::from_fn;
use std::hint::black_box;

use super::grid::{lane_count, unrolled};
use crate::runtime::lanes::{Lanes, OnLanes, Real, Tiles};
use crate::runtime::memory;

/// The bytes by which factors are prefetched. A tile that runs down a column of weights in memory
/// defeats the hardware's prefetcher, and this saves a fifth of a pass through 3,000 × 3,000 weights.
const AHEAD: usize = 128;

/// The left matrix, whose values are read one at a time.
#[derive(Clone, Copy)]
pub(super) struct Factors {
    pub start: *const f32,
    pub row_stride: isize,
    /// The distance between the terms of a run.
    pub stride: isize,
    /// The number of terms in a run, and the distance between the starts of runs.
    pub runs: (usize, isize),
}

/// A matrix whose rows are whole vectors, apart from the last.
#[derive(Clone, Copy)]
pub(super) struct Strided {
    pub start: *mut f32,
    pub row_stride: isize,
    pub vector_stride: isize,
    /// Whether the last vector is whole too.
    pub is_padded: bool,
}

/// What the product is added to.
#[derive(Clone, Copy)]
pub(super) enum Base {
    Zero,
    Out,
    /// One value for each row.
    Bias(*const f32),
}

/// `out = base + scale·left·right`.
#[derive(Clone, Copy)]
pub(super) struct Product {
    /// The rows of `out`, the terms in each sum, and the columns of `out`.
    pub shape: [usize; 3],
    pub left: Factors,
    pub right: Strided,
    pub out: Strided,
    pub base: Base,
    pub scale: f32,
}

impl Factors {
    pub fn plain(start: *const f32, row_stride: isize, stride: isize) -> Self {
        Self { start, row_stride, stride, runs: (usize::MAX, 0) }
    }
}

impl Strided {
    pub fn plain(start: *mut f32, row_stride: isize) -> Self {
        Self { start, row_stride, vector_stride: lane_count() as isize, is_padded: false }
    }

    #[inline(always)]
    pub fn at(&self, row: usize, vector: usize) -> *mut f32 {
        self.start
            .wrapping_offset(row as isize * self.row_stride + vector as isize * self.vector_stride)
    }
}

impl Product {
    /// # Safety
    /// The matrices must be live and have this shape. Nothing else may use `out` meanwhile.
    #[inline(never)]
    pub unsafe fn run(&self) {
        f32::on_widest_lanes(Running(self));
    }
}

/// Only [`Product::run`] makes one, so its conditions hold.
struct Running<'a>(&'a Product);

impl OnLanes<f32> for Running<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes<Real = f32>>(self) {
        let (product, vectors) = (self.0, self.0.shape[2].div_ceil(V::LEN));
        let panels = vectors.div_ceil(match V::Singles::REGISTERS {
            32.. => 4,
            16.. => 2,
            _ => 1,
        });
        // Knowing these, the compiler would reach each row from the last, in a chain of additions.
        let offsets = black_box(from_fn(|row| 4 * row as isize * product.left.row_stride));
        let mut first = 0;
        for panel in 0..panels {
            let count = (vectors - first).div_ceil(panels - panel);
            let tail = V::LEN.min(product.shape[2] - (first + count - 1) * V::LEN);
            let panel = Panel { product, first, tail, offsets };
            if tail < V::LEN && !product.right.is_padded {
                panel.fill::<V::Singles, true>(count);
            } else {
                panel.fill::<V::Singles, false>(count);
            }
            first += count;
        }
    }
}

/// A few vectors of columns, of which the last has `tail` values.
struct Panel<'a> {
    product: &'a Product,
    first: usize,
    tail: usize,
    /// The bytes from a tile's first row of factors to each other one.
    offsets: [isize; 8],
}

impl Panel<'_> {
    #[inline(always)]
    fn fill<V: Tiles, const RAGGED: bool>(&self, vectors: usize) {
        match (vectors, V::REGISTERS) {
            (4, 32..) => self.rows::<V, 6, 4, RAGGED>(),
            (3, 32..) => self.rows::<V, 6, 3, RAGGED>(),
            (2, 16..) => self.rows::<V, 6, 2, RAGGED>(),
            (_, 16..) => self.rows::<V, 8, 1, RAGGED>(),
            _ => self.rows::<V, 6, 1, RAGGED>(),
        }
    }

    #[inline(always)]
    fn rows<V: Tiles, const ROWS: usize, const VECTORS: usize, const RAGGED: bool>(&self) {
        let (rows, mut row) = (self.product.shape[0], 0);
        // Two tiles of four rows are faster than one of six and one of two.
        while rows - row >= ROWS && (ROWS, rows - row) != (6, 8) {
            row += self.tile::<V, ROWS, VECTORS, RAGGED>(row);
        }
        while rows - row >= 4 {
            row += self.tile::<V, 4, VECTORS, RAGGED>(row);
        }
        if rows - row >= 2 {
            row += self.tile::<V, 2, VECTORS, RAGGED>(row);
        }
        if row < rows {
            self.tile::<V, 1, VECTORS, RAGGED>(row);
        }
    }

    /// Returns `ROWS`.
    #[inline(always)]
    fn tile<V: Tiles, const ROWS: usize, const VECTORS: usize, const RAGGED: bool>(
        &self,
        row: usize,
    ) -> usize {
        let &Product { shape, left, right, out, base, scale } = self.product;
        let (mut sums, offsets) = ([[V::splat(0.0); VECTORS]; ROWS], self.offsets);
        let mut run = left.start.wrapping_offset(row as isize * left.row_stride);
        let (mut terms, mut remaining) = (right.at(0, self.first), shape[1]);
        // SAFETY: `rows` keeps the tile's rows within the shape, and `Running` its vectors. Only
        // `tail` values of a last vector are touched, unless the matrix is padded.
        unsafe {
            while remaining > 0 {
                let (count, mut factors) = (remaining.min(left.runs.0), run);
                for _ in 0..count {
                    let mut parts = sums[0];
                    for (vector, part) in parts.iter_mut().enumerate() {
                        let from = terms.offset(vector as isize * right.vector_stride);
                        *part = match RAGGED && vector + 1 == VECTORS {
                            true => V::load_first(from, self.tail),
                            false => V::load(from),
                        };
                    }
                    for (at, sums) in sums.iter_mut().enumerate() {
                        let factor = V::splat(*factors.byte_offset(offsets[at]));
                        for vector in 0..VECTORS {
                            sums[vector] = factor.mul_add(parts[vector], sums[vector]);
                        }
                    }
                    memory::prefetch(factors.wrapping_byte_add(AHEAD));
                    factors = factors.wrapping_offset(left.stride);
                    terms = terms.wrapping_offset(right.row_stride);
                }
                (run, remaining) = (run.wrapping_offset(left.runs.1), remaining - count);
            }
            macro_rules! store {
                (|$at:ident, $to:ident, $is_cut:ident| $base:expr) => {
                    unrolled!($at < ROWS, 0 1 2 3 4 5 6 7, for vector in 0..VECTORS {
                        let $to = out.at(row + $at, self.first + vector);
                        let $is_cut = vector + 1 == VECTORS && self.tail < V::LEN;
                        let value = V::splat(scale).mul_add(sums[$at][vector], $base);
                        if $is_cut { value.store_first($to, self.tail) } else { value.store($to) }
                    })
                };
            }
            match base {
                Base::Zero => store!(|at, to, is_cut| V::splat(0.0)),
                Base::Bias(bias) => store!(|at, to, is_cut| V::splat(*bias.add(row + at))),
                Base::Out => store!(|at, to, is_cut| match is_cut {
                    true => V::load_first(to, self.tail),
                    false => V::load(to),
                }),
            }
        }
        ROWS
    }
}
