//! Elementary functions on lanes, to a few units in the last place. NaN stays NaN.

use super::matrix::largest;
use crate::runtime::lanes::{Portable, Tiles};
use crate::runtime::simd;

/// Horner's rule, with the highest power's coefficient first.
#[inline(always)]
fn polynomial<V: Tiles, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = V::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, V::splat(coefficient));
    }
    sum
}

/// A power of two `p` and a small `q` such that e^x = p·(1 + q), by Cody and Waite's reduction.
#[inline(always)]
fn split_exp<V: Tiles>(x: V) -> (V, V) {
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts, the first short enough for its multiples to be exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let shifted = x.mul_add(V::splat(std::f32::consts::LOG2_E), V::splat(ROUNDER));
    let power = shifted - V::splat(ROUNDER);
    let rest = power.mul_add(V::splat(-LN_2[1]), power.mul_add(V::splat(-LN_2[0]), x));
    let series = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0];
    (shifted.add_bits(V::from_bits(127)).shift_left(23), rest * polynomial(rest, series))
}

/// e^x. It is 0 below e^−50, so that no gradient is subnormal, and stops growing at e^88.
#[inline(always)]
pub(super) fn exp<V: Tiles>(x: V) -> V {
    let least = V::splat(-50.0);
    let (power, rest) = split_exp(V::splat(88.0).at_most(least.at_least(x)));
    power.mul_add(rest, power).zero_below(x, least)
}

/// The logarithm of a normal, positive number, by the series of 2·artanh((m − 1) / (m + 1)).
#[inline(always)]
pub(super) fn ln<V: Tiles>(x: V) -> V {
    let (one, root_half) = (V::splat(1.0), V::splat(std::f32::consts::FRAC_1_SQRT_2));
    let moved = x.add_bits(one.sub_bits(root_half));
    let power = moved.shift_right(23).or(V::splat(8_388_608.0)) - V::splat(8_388_608.0 + 127.0);
    let mantissa = moved.and(V::from_bits(0x7f_ffff)).add_bits(root_half);
    let ratio = (mantissa - one) / (mantissa + one);
    let series = polynomial(ratio * ratio, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]);
    let logarithm = power.mul_add(V::splat(std::f32::consts::LN_2), ratio * series);
    x.mul_add(V::splat(0.0), logarithm)
}

/// `otherwise` where `x` is negative, and `value` elsewhere.
#[inline(always)]
fn unless_negative<V: Tiles>(x: V, value: V, otherwise: V) -> V {
    value.if_bits_at_most(x, V::from_bits(i32::MAX as u32), otherwise)
}

#[inline(always)]
pub(super) fn tanh<V: Tiles>(x: V) -> V {
    let (power, rest) = split_exp(V::splat(20.0).at_most(V::splat(-20.0).at_least(x + x)));
    let less_one = power.mul_add(rest, power - V::splat(1.0));
    less_one / (less_one + V::splat(2.0))
}

/// The logistic function, and the e^−|x| that it is made from.
#[inline(always)]
pub(super) fn logistic<V: Tiles>(x: V) -> (V, V) {
    let (one, small) = (V::splat(1.0), exp(x.or(V::splat(-0.0))));
    (unless_negative(x, one, small) / (one + small), small)
}

/// The standard normal distribution and its density, by Abramowitz and Stegun's formula 26.2.17.
#[inline(always)]
pub(super) fn normal<V: Tiles>(x: V) -> (V, V) {
    const SERIES: [f32; 5] = [1.330_274_4, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53];
    let (one, density) = (V::splat(1.0), V::splat(0.398_942_3) * exp(V::splat(-0.5) * x * x));
    let t = one / x.abs().mul_add(V::splat(0.231_641_9), one);
    let tail = density * t * polynomial(t, SERIES);
    (unless_negative(x, one - tail, tail), density)
}

/// Replaces one row's logits with their probabilities. Returns the largest logit, and the log of
/// the sum of the exponentials relative to it.
pub(crate) fn softmax(logits: &mut [f32]) -> (f32, f32) {
    simd::dispatch(
        #[inline(always)]
        || {
            let largest = largest(logits);
            logits.iter_mut().for_each(|logit| [*logit] = exp(Portable([*logit - largest])).0);
            let sum = simd::sum_by(logits, |x| x);
            let factor = 1.0 / sum;
            logits.iter_mut().for_each(|value| *value *= factor);
            (largest, sum.ln())
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_function_is_close_to_the_librarys() {
        let is_close = |ours: Portable<f32, 1>, exact: f64| {
            (f64::from(ours.0[0]) - exact).abs() <= 3e-7 * exact.abs()
        };
        for x in (-49_999..88_000).map(|step| step as f32 / 1000.0) {
            let (lanes, exact) = (Portable([x]), f64::from(x));
            assert!(is_close(exp(lanes), exact.exp()), "exp({x})");
            assert!(is_close(tanh(lanes), exact.tanh()), "tanh({x})");
            assert!(is_close(logistic(lanes).0, 1.0 / (1.0 + (-exact).exp())), "logistic({x})");
            assert!(is_close(ln(Portable([x.exp()])), f64::from(x.exp()).ln()), "ln({})", x.exp());
        }
        assert_eq!(exp(Portable([-1e30])).0, [0.0]);
        let nan = Portable([f32::NAN]);
        for result in [exp(nan), ln(nan), tanh(nan), logistic(nan).0, normal(nan).0] {
            assert!(result.0[0].is_nan());
        }
    }
}
