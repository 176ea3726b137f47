//! A symmetric matrix as Q·T·Qᵀ with T tridiagonal. Any shift of it then solves in linear time.
//!
//! faer has this reduction too, but as one call that Ctrl-C cannot interrupt, which at the largest
//! sizes takes seconds.

use crate::runtime::simd;
use crate::{Poll, Result};

const LANES: usize = 8;

pub(super) struct Tridiagonal {
    /// Row `k` starts with the vector v of the reflection I − v·vᵀ that cleared it.
    reflections: Vec<f64>,
    diagonal: Vec<f64>,
    /// Value `k` joins row `k` to the one before.
    beside: Vec<f64>,
}

/// The factors L·D·Lᵀ of T + shift·I.
pub(super) struct Shifted {
    inverse_pivots: Vec<f64>,
    multipliers: Vec<f64>,
    /// The trace of the inverse.
    pub trace: f64,
}

#[inline(always)]
pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b[..a.len()].as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|at| sums[at] + a[at] * b[at]);
    }
    sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
}

/// `values += factor·terms`.
#[inline(always)]
pub(super) fn add_scaled(values: &mut [f64], factor: f64, terms: &[f64]) {
    values.iter_mut().zip(terms).for_each(|(value, term)| *value += factor * term);
}

/// A symmetric change, −v·wᵀ − w·vᵀ, that has yet to be made to the matrix.
struct Change {
    v: Vec<f64>,
    w: Vec<f64>,
}

/// Makes the change to the first `rows` rows of the lower triangle, and multiplies them by `next`
/// on the way, so that the matrix is read once a step.
#[inline(always)]
fn sweep(matrix: &mut [f64], size: usize, change: &Change, next: &[f64], product: &mut [f64]) {
    product.fill(0.0);
    for (at, row) in matrix.chunks_exact_mut(size).enumerate() {
        let (v, w, own) = (change.v[at], change.w[at], next[at]);
        let whole = at / LANES;
        let (vs, ws) =
            (&change.v.as_chunks::<LANES>().0[..whole], &change.w.as_chunks::<LANES>().0[..whole]);
        let nexts = &next.as_chunks::<LANES>().0[..whole];
        let values = &mut row.as_chunks_mut::<LANES>().0[..whole];
        let products = &mut product.as_chunks_mut::<LANES>().0[..whole];
        let mut sums = [0.0; LANES];
        for chunk in 0..whole {
            let (old, vs, ws, nexts, before) =
                (values[chunk], vs[chunk], ws[chunk], nexts[chunk], products[chunk]);
            let new: [f64; LANES] = std::array::from_fn(|i| old[i] - (v * ws[i] + w * vs[i]));
            sums = std::array::from_fn(|i| sums[i] + new[i] * nexts[i]);
            (values[chunk], products[chunk]) =
                (new, std::array::from_fn(|i| before[i] + own * new[i]));
        }
        let mut sum = sums.iter().sum::<f64>();
        for column in whole * LANES..at {
            row[column] -= v * change.w[column] + w * change.v[column];
            sum += row[column] * next[column];
            product[column] += own * row[column];
        }
        row[at] -= 2.0 * v * w;
        product[at] += sum + own * row[at];
    }
}

impl Tridiagonal {
    /// Reduces the lower triangle of a row-major `size × size` matrix, by Householder's method.
    pub fn new(mut matrix: Vec<f64>, size: usize, poll: Poll) -> Result<Self> {
        let zeros = || vec![0.0; size];
        let (mut diagonal, mut beside, mut product) = (zeros(), zeros(), zeros());
        let mut change = Change { v: zeros(), w: zeros() };
        for at in (0..size).rev() {
            poll()?;
            let (above, row) = matrix[..at * size + at + 1].split_at_mut(at * size);
            simd::dispatch(
                #[inline(always)]
                || {
                    add_scaled(row, -change.v[at], &change.w);
                    add_scaled(row, -change.w[at], &change.v);
                    diagonal[at] = row[at];
                    let v = &mut row[..at];
                    let length = dot(v, v).sqrt();
                    if length > 1e-100 {
                        beside[at] = -length.copysign(v[at - 1]);
                        v[at - 1] -= beside[at];
                        let scale = 1.0 / (length * v[at - 1].abs()).sqrt();
                        v.iter_mut().for_each(|value| *value *= scale);
                    } else {
                        v.fill(0.0);
                    }
                    sweep(above, size, &change, v, &mut product);
                    let half = dot(v, &product) / 2.0;
                    add_scaled(&mut product, -half, v);
                    change.v[..at].copy_from_slice(v);
                    std::mem::swap(&mut change.w, &mut product);
                },
            );
        }
        Ok(Self { reflections: matrix, diagonal, beside })
    }

    pub fn size(&self) -> usize {
        self.diagonal.len()
    }

    pub fn trace(&self) -> f64 {
        self.diagonal.iter().sum()
    }

    /// The trace of the matrix's square.
    pub fn square_trace(&self) -> f64 {
        dot(&self.diagonal, &self.diagonal) + 2.0 * dot(&self.beside, &self.beside)
    }

    fn reflect(&self, values: &mut [f64], order: impl Iterator<Item = usize>) {
        simd::dispatch(
            #[inline(always)]
            || {
                for at in order {
                    let v = &self.reflections[at * values.len()..][..at];
                    add_scaled(values, -dot(v, values), v);
                }
            },
        );
    }

    /// Multiplies by Qᵀ.
    pub fn enter(&self, values: &mut [f64]) {
        self.reflect(values, (0..self.diagonal.len()).rev());
    }

    /// Multiplies by Q.
    pub fn leave(&self, values: &mut [f64]) {
        self.reflect(values, 0..self.diagonal.len());
    }

    /// None unless T + shift·I is positive definite.
    pub fn shifted(&self, shift: f64) -> Option<Shifted> {
        let size = self.diagonal.len();
        let (mut inverse_pivots, mut multipliers) = (vec![0.0; size], vec![0.0; size]);
        // The trace of the inverse is the slope, in the shift, of the determinant's logarithm.
        let (mut inverse, mut slope, mut trace) = (0.0, 0.0, 0.0);
        for at in 0..size {
            let multiplier = self.beside[at] * inverse;
            let pivot = self.diagonal[at] + shift - multiplier * self.beside[at];
            if pivot <= 0.0 {
                return None;
            }
            (inverse, slope) = (1.0 / pivot, 1.0 + multiplier * multiplier * slope);
            trace += slope * inverse;
            (inverse_pivots[at], multipliers[at]) = (inverse, multiplier);
        }
        Some(Shifted { inverse_pivots, multipliers, trace })
    }
}

impl Shifted {
    pub fn log_determinant(&self) -> f64 {
        // Eight pivots cannot overflow, and a logarithm is slow.
        -self.inverse_pivots.chunks(8).map(|some| some.iter().product::<f64>().ln()).sum::<f64>()
    }

    /// Sets `solution` to (T + shift·I)⁻¹·`target`.
    pub fn solve(&self, target: &[f64], solution: &mut [f64]) {
        let mut carried = 0.0;
        for ((value, target), multiplier) in solution.iter_mut().zip(target).zip(&self.multipliers)
        {
            carried = target - multiplier * carried;
            *value = carried;
        }
        carried = 0.0;
        for (at, value) in solution.iter_mut().enumerate().rev() {
            *value = *value * self.inverse_pivots[at] - carried;
            carried = *value * self.multipliers[at];
        }
    }
}

#[cfg(test)]
mod tests {
    use faer::Mat;
    use faer::linalg::solvers::DenseSolveCore;

    #[test]
    fn a_shifted_system_solves_as_faer_does() {
        for size in 1..40 {
            let root = Mat::from_fn(size, 9, |i, j| ((i * i + 3 * j * i + j) % 7) as f64 - 3.0);
            let matrix = &root * root.transpose();
            let inverse = (&matrix + Mat::<f64>::identity(size, size)).partial_piv_lu().inverse();
            let values = (0..size * size).map(|at| matrix[(at / size, at % size)]).collect();
            let reduced = super::Tridiagonal::new(values, size, &|| Ok(())).unwrap();
            let (shifted, mut first) = (reduced.shifted(1.0).unwrap(), vec![0.0; size]);
            let mut solution = first.clone();
            first[0] = 1.0;
            reduced.enter(&mut first);
            shifted.solve(&first, &mut solution);
            reduced.leave(&mut solution);
            assert!((0..size).all(|at| (solution[at] - inverse[(at, 0)]).abs() < 1e-10));
            assert!(
                (shifted.trace - (0..size).map(|at| inverse[(at, at)]).sum::<f64>()).abs() < 1e-9
            );
        }
    }
}
