//! The losses, and their slopes in the outputs.

use serde::{Deserialize, Serialize};

use super::math::{exp, ln, logistic};
use crate::error::choice;
use crate::runtime::lanes::Tiles;

choice! {
    /// A row's loss, from its outputs z and its targets t. All but the first add up over the outputs.
    Objective for "loss" {
        /// The cross-entropy of softmax(z).
        Softmax = "softmax",
        /// The cross-entropy of logistic(z), for one label or many.
        Logistic = "logistic",
        /// (z − t)² / 2.
        Squared = "squared",
        /// Half the Poisson deviance of the mean e^z.
        Poisson = "poisson",
        /// t·z, for a caller who has worked out the slopes t of a loss of its own.
        Linear = "linear",
    }
}

/// A sum of weighted losses, and of their weights.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Loss {
    /// Each loss times its weight.
    pub sum: f64,
    /// The weights alone.
    pub weight: f64,
}

impl std::ops::AddAssign for Loss {
    fn add_assign(&mut self, other: Self) {
        self.sum += other.sum;
        self.weight += other.weight;
    }
}

impl Objective {
    /// Returns the loss of each of a group's rows, and replaces its `targets` with `factor` × the
    /// slopes. A cross-entropy counts as at most `ceiling`, which leaves its slope alone.
    #[inline(always)]
    pub(super) fn apply<V: Tiles>(
        self,
        outputs: &[V],
        targets: &mut [V],
        factor: V,
        ceiling: V,
    ) -> V {
        let (zero, one) = (V::splat(0.0), V::splat(1.0));
        macro_rules! each {
            (|$z:ident, $t:ident| $loss_and_slope:expr) => {{
                let mut total = zero;
                for (&$z, target) in outputs.iter().zip(targets) {
                    let $t = *target;
                    let (loss, slope) = $loss_and_slope;
                    (total, *target) = (total + loss, (factor * slope).zero_with(factor));
                }
                total
            }};
        }
        match self {
            Self::Softmax => ceiling.at_most(softmax(outputs, targets, factor)),
            Self::Logistic => each!(|z, t| {
                let (chance, small) = logistic(z);
                (ceiling.at_most((zero.at_least(z) - t * z) + ln(one + small)), chance - t)
            }),
            Self::Squared => each!(|z, t| (V::splat(0.5) * (z - t) * (z - t), z - t)),
            Self::Poisson => each!(|z, t| {
                let (slope, log) = (exp(z) - t, ln(V::splat(f32::MIN_POSITIVE).at_least(t)));
                (t.mul_add(log - z, slope), slope)
            }),
            Self::Linear => each!(|z, t| (t * z, t)),
        }
    }
}

#[inline(always)]
fn softmax<V: Tiles>(logits: &[V], targets: &mut [V], factor: V) -> V {
    let mut largest = logits[0];
    for &logit in logits {
        largest = largest.at_least(logit);
    }
    let [mut sum, mut mass, mut behind] = [V::splat(0.0); 3];
    for (&logit, &target) in logits.iter().zip(&*targets) {
        sum = sum + exp(logit - largest);
        mass = mass + target;
        behind = behind + (target * (largest - logit)).zero_with(target);
    }
    let share = mass / sum;
    for (&logit, target) in logits.iter().zip(targets) {
        *target = (factor * (share * exp(logit - largest) - *target)).zero_with(factor);
    }
    mass.mul_add(ln(sum), behind)
}
