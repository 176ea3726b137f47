//! A vector times a matrix. For one row faer takes about twice as long as this.

use pulp::{Simd, WithSimd};

const AT_ONCE: usize = 8;

/// `out = x·weights`, where `weights` is row-major.
pub(crate) fn multiply(out: &mut [f32], x: &[f32], weights: &[f32]) {
    pulp::Arch::new().dispatch(Product { is_transposed: out.len() == 1, out, x, weights });
}

/// The same, where `weights` has a row for each output.
pub(super) fn multiply_transposed(out: &mut [f32], x: &[f32], weights: &[f32]) {
    pulp::Arch::new().dispatch(Product { is_transposed: true, out, x, weights });
}

struct Product<'a> {
    is_transposed: bool,
    out: &'a mut [f32],
    x: &'a [f32],
    weights: &'a [f32],
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { is_transposed, out, x, weights } = self;
        let width = out.len();
        if is_transposed {
            for (at, out) in out.iter_mut().enumerate() {
                *out = dot(simd, x, &weights[at * x.len()..]);
            }
            return;
        }
        out.fill(0.0);
        let (groups, rest) = x.as_chunks::<AT_ONCE>();
        let (grouped, last_rows) = weights.split_at(groups.len() * AT_ONCE * width);
        for (x, rows) in groups.iter().zip(grouped.chunks_exact(AT_ONCE * width)) {
            add_rows(simd, out, x, std::array::from_fn(|i| &rows[i * width..]));
        }
        for (&x, row) in rest.iter().zip(last_rows.chunks_exact(width)) {
            add_rows(simd, out, &[x], [row]);
        }
    }
}

#[inline(always)]
fn add_rows<S: Simd, const N: usize>(simd: S, out: &mut [f32], x: &[f32; N], rows: [&[f32]; N]) {
    let (width, mut factors) = (out.len(), [simd.splat_f32s(0.0); N]);
    let (whole, rest) = S::as_mut_simd_f32s(out);
    let mut parts = [S::as_simd_f32s(&rows[0][..width]); N];
    for i in 0..N {
        (factors[i], parts[i]) = (simd.splat_f32s(x[i]), S::as_simd_f32s(&rows[i][..width]));
    }
    for (at, sum) in whole.iter_mut().enumerate() {
        let mut total = *sum;
        for i in 0..N {
            total = simd.mul_add_e_f32s(factors[i], parts[i].0[at], total);
        }
        *sum = total;
    }
    if !rest.is_empty() {
        let mut total = simd.splat_f32s(0.0);
        for i in 0..N {
            total = simd.mul_add_e_f32s(factors[i], simd.partial_load_f32s(parts[i].1), total);
        }
        let totals: &[f32] = bytemuck::cast_slice(std::slice::from_ref(&total));
        rest.iter_mut().zip(totals).for_each(|(sum, total)| *sum += total);
    }
}

#[inline(always)]
fn dot<S: Simd>(simd: S, x: &[f32], column: &[f32]) -> f32 {
    let ((x, x_rest), (column, column_rest)) =
        (S::as_simd_f32s(x), S::as_simd_f32s(&column[..x.len()]));
    let ((x, odd_x), (column, odd_column)) = (x.as_chunks::<2>(), column.as_chunks::<2>());
    let mut sums = [simd.splat_f32s(0.0); 2];
    for (x, weights) in x.iter().zip(column) {
        sums = [
            simd.mul_add_e_f32s(x[0], weights[0], sums[0]),
            simd.mul_add_e_f32s(x[1], weights[1], sums[1]),
        ];
    }
    if let ([x], [weights]) = (odd_x, odd_column) {
        sums[0] = simd.mul_add_e_f32s(*x, *weights, sums[0]);
    }
    if !x_rest.is_empty() {
        sums[1] = simd.mul_add_e_f32s(
            simd.partial_load_f32s(x_rest),
            simd.partial_load_f32s(column_rest),
            sums[1],
        );
    }
    simd.reduce_sum_f32s(simd.add_f32s(sums[0], sums[1]))
}
