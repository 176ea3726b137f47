//! The update rule.

use num_traits::Float;

use super::Settings;
use super::halves::Bf16;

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

/// A type that gradients are read from.
pub(super) trait Input<R>: Copy {
    fn get(self) -> R;
}

impl<R: Real> Input<R> for R {
    #[inline(always)]
    fn get(self) -> R {
        self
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
            eps: R::round_from(self.eps)
                .max((R::min_positive_value() / R::round_from(self.gain2)).sqrt()),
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

/// Each decay is a subtraction, because a factor near 1 rounds badly: in f32, 1 − 1e-7 decays 19%
/// too fast.
impl<R: Real> Coefficients<R> {
    #[inline(always)]
    fn moments(&self, grad: R, m: R, v: R) -> (R, R) {
        let g = grad * self.gradient_scale;
        let m = (m - self.gain1 * m) + self.gain1 * g;
        // The limit keeps an infinite moment from turning NaN.
        let v = (v - at_most(self.gain2 * v, R::max_value())) + self.gain2 * g * g;
        // Left alone, a fading moment would stay subnormal, and slow, for ever.
        let tiny = R::min_positive_value();
        (if m.abs() < tiny { R::zero() } else { m }, if v < tiny { R::zero() } else { v })
    }

    #[inline(always)]
    fn parameter(&self, p: R, m: R, v: R) -> R {
        // The limit keeps a parameter of −∞, such as a mask, from turning NaN.
        let shrink = at_least(self.decay * p, -R::max_value());
        p - (shrink + self.step_size * m / (v.sqrt() + self.eps))
    }
}

/// How far the moments run ahead of the parameters, and those ahead of their rounding. Done in one go,
/// an element's chain of operations is too long for the CPU to keep its divider busy, which costs 20%.
const LEAD: usize = 64;

/// One AdamW step on slices of equal length. With `rounded`, `param` is that parameter's master.
#[inline(always)]
pub(super) fn update<R: Real>(
    c: Coefficients<R>,
    (param, rounded): (&mut [R], Option<&mut [Bf16]>),
    grad: &[impl Input<R>],
    (first, second, peak): (&mut [R], &mut [R], Option<&mut [R]>),
) {
    match (peak, rounded.filter(|_| size_of::<R>() == size_of::<f32>())) {
        (None, None) => run::<R, false, false>(c, param, &mut [], grad, first, second, &mut []),
        (Some(peak), None) => run::<R, true, false>(c, param, &mut [], grad, first, second, peak),
        (None, Some(rounded)) => {
            run::<R, false, true>(c, param, rounded, grad, first, second, &mut [])
        }
        (Some(peak), Some(rounded)) => {
            run::<R, true, true>(c, param, rounded, grad, first, second, peak)
        }
    }
}

/// The slices are separate arguments so that the compiler knows that they do not overlap.
#[inline(always)]
fn run<R: Real, const AMSGRAD: bool, const BF16: bool>(
    c: Coefficients<R>,
    param: &mut [R],
    rounded: &mut [Bf16],
    grad: &[impl Input<R>],
    first: &mut [R],
    second: &mut [R],
    peak: &mut [R],
) {
    let len = param.len();
    let (grad, first, second) = (&grad[..len], &mut first[..len], &mut second[..len]);
    let peak = if AMSGRAD { &mut peak[..len] } else { peak };
    let rounded = if BF16 { &mut rounded[..len] } else { rounded };
    macro_rules! moments {
        ($i:expr) => {
            (first[$i], second[$i]) = c.moments(grad[$i].get(), first[$i], second[$i]);
            if AMSGRAD {
                peak[$i] = at_least(peak[$i], second[$i]);
            }
        };
    }
    macro_rules! parameter {
        ($i:expr) => {
            let mut p = param[$i];
            if BF16 {
                p = R::round_from(rounded[$i].or_master(p.into() as f32).into());
            }
            param[$i] = c.parameter(p, first[$i], if AMSGRAD { peak[$i] } else { second[$i] });
        };
    }
    macro_rules! round {
        ($i:expr) => {
            if BF16 {
                rounded[$i] = Bf16::nearest(param[$i].into() as f32);
            }
        };
    }
    let lag = if BF16 { LEAD } else { 0 };
    let steady = len.saturating_sub(lag + LEAD);
    for i in 0..len - steady {
        moments!(i);
    }
    for i in 0..lag.min(len) {
        parameter!(i);
    }
    for i in 0..steady {
        // SAFETY: by the definition of `steady`. A bounds check would force a scalar tail.
        unsafe { std::hint::assert_unchecked(i < len && i + lag < len && i + lag + LEAD < len) };
        round!(i);
        parameter!(i + lag);
        moments!(i + lag + LEAD);
    }
    for i in steady + lag..len {
        parameter!(i);
    }
    for i in steady..len {
        round!(i);
    }
}
