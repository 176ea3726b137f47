//! The update rule.

use num_traits::Float;

use super::settings::Settings;
use crate::error::choice;
use crate::runtime::lanes::{Lanes, Real};

choice! {
    /// Which member of the Adam family a parameter follows.
    Rule for "rule" {
        /// Weight decay shrinks the parameter directly.
        AdamW = "adamw",
        /// Weight decay is added to the gradient.
        AdamL2 = "adam",
        /// As AdamW, but eps is added before the second moment's bias correction, as torch's
        /// `SparseAdam` adds it.
        SparseAdam = "sparse_adam",
    }
}

/// The scalars of one step, derived in f64 and rounded once.
#[derive(Clone, Copy)]
pub(super) struct Coefficients<R> {
    pub gradient_scale: R,
    /// The share of the parameter that is added to its gradient.
    pub penalty: R,
    gain1: R,
    gain2: R,
    decay: R,
    /// Both bias corrections are folded into this and `eps`.
    step_size: R,
    pub eps: R,
}

impl Coefficients<f64> {
    /// For the `count`-th update, from 1, of a parameter that is computed in `R`.
    pub fn new<R: Real>(settings: &Settings, rule: Rule, count: u64, gradient_scale: f64) -> Self {
        let correction1 = 1.0 - settings.beta1.powf(count as f64);
        let root_correction2 = (1.0 - settings.beta2.powf(count as f64)).sqrt();
        let gain2 = 1.0 - settings.beta2;
        let eps = settings.eps * if rule == Rule::SparseAdam { 1.0 } else { root_correction2 };
        // A smaller eps could not make up for a second moment that underflowed.
        let least_eps = (R::min_positive_value() / R::round_from(gain2)).sqrt();
        let is_l2 = rule == Rule::AdamL2;
        Self {
            gradient_scale: if settings.maximize { -gradient_scale } else { gradient_scale },
            penalty: if is_l2 { settings.weight_decay } else { 0.0 },
            gain1: 1.0 - settings.beta1,
            gain2,
            decay: if is_l2 { 0.0 } else { settings.learning_rate * settings.weight_decay },
            step_size: settings.learning_rate * root_correction2 / correction1,
            eps: eps.max(least_eps.into()),
        }
    }

    #[inline(always)]
    pub fn rounded<R: Real>(&self) -> Coefficients<R> {
        Coefficients {
            gradient_scale: R::round_from(self.gradient_scale),
            penalty: R::round_from(self.penalty),
            gain1: R::round_from(self.gain1),
            gain2: R::round_from(self.gain2),
            decay: R::round_from(self.decay),
            step_size: R::round_from(self.step_size),
            eps: R::round_from(self.eps),
        }
    }
}

/// The running means of a gradient and of its square.
#[derive(Clone, Copy)]
pub(super) struct Pair<V> {
    pub first: V,
    pub second: V,
}

impl<V: Lanes> Pair<V> {
    /// Left alone, a fading moment would stay subnormal, and slow, for ever.
    #[inline(always)]
    pub fn without_subnormals(self) -> Self {
        let (Self { first: m, second: v }, tiny) = (self, V::splat(V::Real::min_positive_value()));
        Self { first: m.zero_below(m.abs(), tiny), second: v.zero_below(v, tiny) }
    }
}

/// Each decay is a subtraction, because a factor near 1 rounds badly: in f32, 1 − 1e-7 decays 19%
/// too fast.
impl<R: Real> Coefficients<R> {
    /// `param` is only needed, and only given, with a penalty.
    #[inline(always)]
    pub fn moments<V: Lanes<Real = R>>(&self, old: Pair<V>, grad: V, param: Option<V>) -> Pair<V> {
        let (gain1, gain2) = (V::splat(self.gain1), V::splat(self.gain2));
        let (Pair { first: m, second: v }, mut g) = (old, grad * V::splat(self.gradient_scale));
        if let Some(param) = param {
            g = g + V::splat(self.penalty) * param;
        }
        let m = (m - gain1 * m) + gain1 * g;
        // The limit keeps an infinite moment from turning NaN.
        let v = (v - (gain2 * v).at_most(V::splat(R::max_value()))) + gain2 * g * g;
        Pair { first: m, second: v }
    }

    #[inline(always)]
    pub fn parameter<V: Lanes<Real = R>>(&self, p: V, moments: Pair<V>) -> V {
        // The limit keeps a parameter of −∞, such as a mask, from turning NaN.
        let shrink = (V::splat(self.decay) * p).at_least(V::splat(-R::max_value()));
        let root = moments.second.sqrt() + V::splat(self.eps);
        p - (shrink + V::splat(self.step_size) * moments.first / root)
    }
}
