//! The product of matrices that fit in cache, tile by tile and in place.
//!
//! faer first copies its operands into panels, which pays only when each is used many times. At
//! batch 32 the copies cost about as much as the arithmetic.

use faer::{Accum, MatMut, MatRef};
use pulp::Simd;

use crate::runtime::simd::{self, Level};

/// `out = scale·a·b` or `out += scale·a·b`. Returns false, having done nothing, unless the rows of
/// `out` and `b` are contiguous and at least a vector long.
pub(super) fn multiply(
    out: MatMut<f32>,
    mode: Accum,
    a: MatRef<f32>,
    b: MatRef<f32>,
    scale: f32,
) -> bool {
    assert!(out.nrows() == a.nrows() && out.ncols() == b.ncols() && a.ncols() == b.nrows());
    if out.col_stride() != 1 || b.col_stride() != 1 {
        return false;
    }
    let product = Product { adds: mode == Accum::Add, scale, a, b, out };
    match (simd::level(), b.ncols()) {
        #[cfg(target_arch = "x86_64")]
        (Level::Avx512, 16..) => {
            Simd::vectorize(pulp::x86::V4::try_new().expect("detected"), product)
        }
        #[cfg(target_arch = "x86_64")]
        (Level::Avx512 | Level::Avx2, 8..) => {
            Simd::vectorize(pulp::x86::V3::try_new().expect("detected"), product)
        }
        #[cfg(target_arch = "aarch64")]
        (Level::Neon, 4..) => {
            Simd::vectorize(pulp::aarch64::Neon::try_new().expect("detected"), product)
        }
        _ => return false,
    }
    true
}

struct Product<'a> {
    out: MatMut<'a, f32>,
    a: MatRef<'a, f32>,
    b: MatRef<'a, f32>,
    scale: f32,
    adds: bool,
}

impl pulp::WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let has_room = S::REGISTER_COUNT >= 32;
        let vectors = self.b.ncols().div_ceil(S::F32_LANES);
        let panels = vectors.div_ceil(if has_room { 5 } else { 3 });
        for panel in 0..panels {
            // The last panel is never the narrowest, so it holds the vector that its last overlaps.
            let (first, end) = (panel * vectors / panels, (panel + 1) * vectors / panels);
            let column = first * S::F32_LANES;
            match (end - first, has_room) {
                (1, _) => self.panel::<S, 8, 1>(simd, column),
                (2, true) => self.panel::<S, 8, 2>(simd, column),
                (2, false) => self.panel::<S, 6, 2>(simd, column),
                (3, true) => self.panel::<S, 8, 3>(simd, column),
                (_, false) => self.panel::<S, 4, 3>(simd, column),
                (4, true) => self.panel::<S, 6, 4>(simd, column),
                (_, true) => self.panel::<S, 5, 5>(simd, column),
            }
        }
    }
}

impl Product<'_> {
    /// All rows of `VECTORS` vectors of columns.
    #[inline(always)]
    fn panel<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S, column: usize) {
        let (rows, mut row) = (self.a.nrows(), 0);
        while row + ROWS <= rows {
            self.tile::<S, ROWS, VECTORS>(simd, row, column);
            row += ROWS;
        }
        while row + 2 <= rows {
            self.tile::<S, 2, VECTORS>(simd, row, column);
            row += 2;
        }
        if row < rows {
            self.tile::<S, 1, VECTORS>(simd, row, column);
        }
    }

    /// A last vector that would pass the end of a row is moved back over the one before it. Both
    /// then hold the same values where they overlap, since a row is read before it is written.
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        row: usize,
        column: usize,
    ) {
        let Self { out, a, b, .. } = self;
        let last = (column + (VECTORS - 1) * S::F32_LANES).min(b.ncols() - S::F32_LANES);
        let start =
            |vector| if vector + 1 == VECTORS { last } else { column + vector * S::F32_LANES };
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        // SAFETY: `multiply` has checked that the shapes agree and that rows of `b` and `out` are
        // contiguous and a vector long. `panel` keeps the rows in range, and `start` the columns.
        unsafe {
            let load = |at: *const f32| at.cast::<S::f32s>().read_unaligned();
            let (mut left, mut right) = (a.ptr_at(row, 0), b.as_ptr());
            for _ in 0..a.ncols() {
                let mut parts = sums[0];
                for (vector, part) in parts.iter_mut().enumerate() {
                    *part = load(right.add(start(vector)));
                }
                for (at, sums) in sums.iter_mut().enumerate() {
                    let factor = simd.splat_f32s(*left.offset(at as isize * a.row_stride()));
                    for vector in 0..VECTORS {
                        sums[vector] = simd.mul_add_e_f32s(factor, parts[vector], sums[vector]);
                    }
                }
                left = left.wrapping_offset(a.col_stride());
                right = right.wrapping_offset(b.row_stride());
            }
            let scale = simd.splat_f32s(self.scale);
            for (at, mut sums) in sums.into_iter().enumerate() {
                let target = out.ptr_at_mut(row + at, 0);
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = match self.adds {
                        true => simd.mul_add_e_f32s(scale, *sum, load(target.add(start(vector)))),
                        false => simd.mul_f32s(scale, *sum),
                    };
                }
                for (vector, sum) in sums.into_iter().enumerate() {
                    target.add(start(vector)).cast::<S::f32s>().write_unaligned(sum);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use faer::{Accum, Mat};

    /// Small whole numbers, so that every order of addition gives the same result.
    #[test]
    fn every_shape_of_tile_gives_faers_product() {
        let values = |rows, columns| {
            Mat::from_fn(columns, rows, |i, j| ((i * 7 + j * 13 + rows) % 11) as f32 - 5.0)
        };
        for (rows, columns) in (1..20).flat_map(|rows| (1..180).map(move |width| (rows, width))) {
            let (a, b, before) = (values(9, rows), values(9, columns), values(rows, columns));
            let (product, mut ours) = (&a * b.transpose(), before.clone());
            if super::multiply(ours.transpose_mut(), Accum::Add, a.as_ref(), b.transpose(), -1.0) {
                assert!(ours.transpose() == before.transpose() - product, "{rows} × {columns}");
            }
        }
    }
}
