//! The update rule.

use num_traits::Float;

use super::Settings;

/// A type that the update is computed in.
pub(super) trait Real: Float + bytemuck::Pod + Into<f64> {
    fn round_from(value: f64) -> Self;
}

impl Real for f32 {
    #[inline(always)]
    fn round_from(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    #[inline(always)]
    fn round_from(value: f64) -> Self {
        value
    }
}

/// The scalars of one step, derived in f64 and rounded once.
#[derive(Clone, Copy)]
pub(super) struct Coefficients<R> {
    pub gradient_scale: R,
    gain1: R,
    gain2: R,
    decay: R,
    /// Both bias corrections are folded into this and `eps`.
    step_size: R,
    pub eps: R,
}

impl Coefficients<f64> {
    /// For the `step`-th update, counted from 1.
    pub fn new(settings: &Settings, step: u64, gradient_scale: f64) -> Self {
        let correction1 = 1.0 - settings.beta1.powf(step as f64);
        let root_correction2 = (1.0 - settings.beta2.powf(step as f64)).sqrt();
        Self {
            gradient_scale: if settings.maximize { -gradient_scale } else { gradient_scale },
            gain1: 1.0 - settings.beta1,
            gain2: 1.0 - settings.beta2,
            decay: settings.learning_rate * settings.weight_decay,
            step_size: settings.learning_rate * root_correction2 / correction1,
            eps: settings.eps * root_correction2,
        }
    }

    #[inline(always)]
    pub fn rounded<R: Real>(&self) -> Coefficients<R> {
        Coefficients {
            gradient_scale: R::round_from(self.gradient_scale),
            gain1: R::round_from(self.gain1),
            gain2: R::round_from(self.gain2),
            decay: R::round_from(self.decay),
            step_size: R::round_from(self.step_size),
            // A smaller eps could not make up for a second moment that underflowed.
            eps: R::round_from(self.eps).max(R::min_positive_value().sqrt()),
        }
    }
}

// One instruction each, unlike `min` and `max`, which treat NaN specially.
#[inline(always)]
fn at_most<R: Real>(value: R, limit: R) -> R {
    if value < limit { value } else { limit }
}

#[inline(always)]
fn at_least<R: Real>(value: R, limit: R) -> R {
    if value > limit { value } else { limit }
}

/// One AdamW step on slices of equal length. `peak` is used only with `AMSGRAD`.
///
/// Each decay is a subtraction, because a factor near 1 rounds badly: in f32, 1 − 1e-7 decays 19%
/// too fast.
#[inline(always)]
pub(super) fn update<R: Real, const AMSGRAD: bool>(
    c: Coefficients<R>,
    param: &mut [R],
    grad: &[R],
    first: &mut [R],
    second: &mut [R],
    peak: &mut [R],
) {
    let len = param.len();
    let (grad, first, second) = (&grad[..len], &mut first[..len], &mut second[..len]);
    let peak = if AMSGRAD { &mut peak[..len] } else { peak };
    let (tiny, huge) = (R::min_positive_value(), R::max_value());
    for i in 0..len {
        let g = grad[i] * c.gradient_scale;
        let m = (first[i] - c.gain1 * first[i]) + c.gain1 * g;
        // The two limits keep an infinite moment, or a parameter of −∞ (a mask), from turning NaN.
        let v = (second[i] - at_most(c.gain2 * second[i], huge)) + c.gain2 * g * g;
        let shrink = at_least(c.decay * param[i], -huge);
        let mut scale = v;
        if AMSGRAD {
            scale = if peak[i] > v { peak[i] } else { v };
            peak[i] = scale;
        }
        param[i] = param[i] - (shrink + c.step_size * (m / (scale.sqrt() + c.eps)));
        // Left alone, a fading moment would stay subnormal, and slow, for ever.
        first[i] = if m.abs() < tiny { R::zero() } else { m };
        second[i] = if v < tiny { R::zero() } else { v };
    }
}
