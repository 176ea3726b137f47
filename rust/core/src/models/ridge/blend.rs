//! Decides how far to fit: a blend of ridge solutions, each weighted by how well it would predict.
//!
//! Two estimates of that need no rows to be held out. Generalized cross-validation assumes little,
//! but is erratic where the fit nearly passes through every row. The marginal likelihood is steady,
//! but assumes that the true weights favour no direction. A first fit uses both. A later one, which
//! must above all do no harm, uses the likelihood. Blending is steadier than taking the best.
//!
//! Weights that `k` times as many rows have shaped, under a penalty `p`, resist change as if the
//! penalty on moving them were `p·I + k·G`, where G is what their Gram matrix would be for as many
//! rows as these. These rows' own, shrunk toward a multiple of I, stands in for it. The result is a
//! plain ridge solution for another penalty, scaled down, so the old rows need not be kept.

use super::tridiagonal::{Tridiagonal, add_scaled, dot};

/// Penalties run from 100 times the Gram matrix's trace down to 10⁻¹² of it.
const DECADES: std::ops::Range<i32> = -2..12;
const STEPS_PER_DECADE: i32 = 6;
/// In nats: how much better each fit that ignores the old rows must be to count as much.
const DOUBT_OF_CHANGE: f64 = 9.0;
/// The old rows' noise counts as much as this many new rows'.
const NOISE_ROWS: f64 = 50.0;
/// Cross-validation's share in the score of a first fit.
const VALIDATION_SHARE: f64 = 0.6;

/// What stands behind a solution, in the Gram matrix's units.
#[derive(Clone, Copy)]
pub(super) struct Belief {
    pub rows: f64,
    /// 0 if unknown.
    pub penalty: f64,
    /// The variance of the errors; 0 if unknown.
    pub noise: f64,
}

impl Belief {
    /// A sum of squares and its degrees of freedom, with what is known of the noise added in. A few
    /// rows can look free of noise by chance, as when every one of them was a success.
    pub fn pooled(&self, squares: f64, free: f64) -> (f64, f64) {
        let known = if self.noise > 0.0 { self.rows.min(NOISE_ROWS) } else { 0.0 };
        (squares + known * self.noise, free + known)
    }
}

/// A reduced Gram matrix, of the features or, if it `is_dual`, of the rows.
pub(super) struct System {
    matrix: Tridiagonal,
    is_dual: bool,
    width: f64,
    /// The number of rows, lowered as far as their weights are uneven.
    rows: f64,
    /// How many independent errors there are.
    free: f64,
    /// The least penalty at which rounding in the matrix does not decide the solution.
    floor: f64,
}

struct Candidate {
    penalty: f64,
    scale: f64,
    log_prior: f64,
    /// That of the penalty's matrix, times `scale`.
    log_determinant: f64,
    belief: Belief,
}

impl System {
    /// `copied` is the share of the rows that repeat another's input.
    pub fn new(matrix: Tridiagonal, is_dual: bool, width: usize, rows: f64, copied: f64) -> Self {
        // A few times the most negative eigenvalue, which only rounding can have made.
        let mut shifts = (0..22).rev().map(|power| matrix.trace() * 0.25_f64.powi(power));
        let floor = 4.0 * shifts.find(|&shift| matrix.shifted(shift).is_some()).unwrap_or(f64::MAX);
        // A prompt that was logged twice with one reward would pass for proof that there is no noise.
        // But if most rows are repeats, so will most of those to come be, and fitting them is right.
        let free = rows * if copied <= 0.5 { 1.0 - copied } else { 1.0 } - 1.0;
        Self { matrix, is_dual, width: width as f64, rows, free, floor }
    }

    fn candidates(&self, before: Belief) -> Vec<Candidate> {
        let (trace, rows, size) = (self.matrix.trace(), self.rows, self.matrix.size() as f64);
        let doubt = if before.rows > 0.0 { -DOUBT_OF_CHANGE } else { 0.0 };
        let plain = |penalty: f64, log_prior, belief| Candidate {
            penalty,
            scale: 1.0,
            log_prior,
            log_determinant: size * penalty.ln(),
            belief,
        };
        let mut all = Vec::new();
        for step in DECADES.start * STEPS_PER_DECADE..DECADES.end * STEPS_PER_DECADE {
            let penalty = trace * 10_f64.powf(f64::from(-step) / f64::from(STEPS_PER_DECADE));
            // Few rows may show no signal at all, which must not close the model to later ones.
            all.push(plain(
                penalty,
                doubt,
                Belief { rows, penalty: penalty.min(trace / 8.0), ..before },
            ));
        }
        if before.rows == 0.0 {
            return all;
        }
        // No change at all.
        all.push(plain(1e9 * trace, 0.0, Belief { rows: before.rows + rows, ..before }));
        // Chen, Wiesel, Eldar and Hero's oracle approximating shrinkage.
        let (square, level) = (self.matrix.square_trace(), trace / self.width);
        let shrinkage =
            ((square + trace * trace) / ((rows + 1.0) * (square - trace * level))).abs().min(0.99);
        let ratio = before.rows / rows;
        let known = if before.penalty > 0.0 { before.penalty } else { ratio * level };
        let (base, ratio) = (known + ratio * shrinkage * level, ratio * (1.0 - shrinkage));
        let base = base.max(ratio * self.floor);
        if let Some(prior) = self.matrix.shifted(base / ratio) {
            // The old rows may deserve less trust than their number says, or be these rows again.
            all.extend((-6..=3).map(|power: i32| {
                let trust = 2_f64.powi(power);
                let scale = 1.0 / (1.0 + trust * ratio);
                Candidate {
                    penalty: trust * scale * base,
                    scale,
                    log_prior: -f64::from(power.abs()) * if power < 0 { 1.5 } else { 0.7 },
                    log_determinant: size * (trust * ratio * scale).ln() + prior.log_determinant(),
                    belief: Belief { rows: trust.min(1.0) * before.rows + rows, ..before },
                }
            }));
        }
        all
    }

    /// Replaces `target`, which is Zᵀ·y or in the dual y, with the blended solution. `energy` is y·y.
    pub fn solve(&self, target: &mut [f64], energy: f64, before: Belief) -> Belief {
        let (size, free) = (target.len(), self.free);
        self.matrix.enter(target);
        let (mut solution, mut blend) = (vec![0.0; size], vec![0.0; size]);
        // Weights are kept relative to the best so far, since their logarithms can be huge.
        let (mut top, mut total) = (f64::NEG_INFINITY, 0.0);
        let mut chosen = Belief { rows: before.rows + self.rows, ..before };
        for Candidate { penalty, scale, log_prior, log_determinant, belief } in
            self.candidates(before)
        {
            let factors = (penalty >= self.floor).then(|| self.matrix.shifted(penalty));
            let Some(Some(factors)) = factors else { continue };
            let left = free - scale * (size as f64 - penalty * factors.trace);
            if left < 0.5 {
                continue;
            }
            factors.solve(target, &mut solution);
            let (along, length) = (dot(target, &solution), penalty * dot(&solution, &solution));
            // The squared error with and without the penalty's term; the second for a scale of 1.
            let (penalized, error) = match self.is_dual {
                true => (penalty * along, penalty * length),
                false => (energy - along, energy - along - length),
            };
            // Errors below this are lost in f32's rounding of the Gram matrix.
            let least = 1e-7 * energy + f64::MIN_POSITIVE;
            let (squares, count) =
                before.pooled(least.max((1.0 - scale) * energy + scale * penalized), free);
            let likelihood =
                -(count * squares.ln() + factors.log_determinant() - log_determinant) / 2.0;
            let validation = -free / 2.0 * (error.max(least) / (left * left)).ln();
            let share = if before.rows > 0.0 { 0.0 } else { VALIDATION_SHARE };
            let score = log_prior + share * validation + (1.0 - share) * likelihood;
            if score > top {
                let fading = (top - score).exp();
                blend.iter_mut().for_each(|value| *value *= fading);
                let noise = squares / count;
                (top, total, chosen) = (score, total * fading, Belief { noise, ..belief });
            }
            total += (score - top).exp();
            add_scaled(&mut blend, scale * (score - top).exp(), &solution);
        }
        target.iter_mut().zip(blend).for_each(|(value, sum)| *value = sum / f64::max(total, 1.0));
        self.matrix.leave(target);
        chosen
    }
}
