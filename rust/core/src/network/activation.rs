//! What is done to each value between two layers, and its slope.

use super::grid::from_array;
use super::{Transform, math};
use crate::error::choice;
use crate::runtime::lanes::{MAX_LEN, Tiles};

choice! {
    /// A function of one value.
    Activation for "activation" {
        /// x.
        Identity = "identity",
        /// max(x, 0).
        Relu = "relu",
        /// The hyperbolic tangent.
        Tanh = "tanh",
        /// 1 / (1 + e^−x).
        Logistic = "logistic",
        /// x·Φ(x), with the normal distribution Φ itself.
        Gelu = "gelu",
    }
}

/// The rows and the units that a group of values is of.
#[derive(Clone, Copy)]
pub(super) struct Site {
    /// Seeds the dropout of this level. With none there is no dropout.
    pub seed: Option<u64>,
    /// The first row's position in its batch.
    pub row: usize,
    pub unit: usize,
}

/// Replaces each value with the first of `$map`, and multiplies its slope by the second.
macro_rules! apply {
    ($values:ident, $slopes:ident, |$unit:pat_param, $x:ident| $map:expr) => {
        if $slopes.is_empty() {
            for (at, value) in $values.iter_mut().enumerate() {
                let ($unit, $x) = (at, *value);
                *value = $map.0;
            }
        } else {
            for (at, (value, slope)) in $values.iter_mut().zip(&mut *$slopes).enumerate() {
                let ($unit, $x) = (at, *value);
                let (new, factor) = $map;
                (*value, *slope) = (new, *slope * factor);
            }
        }
    };
}

/// Whether the backward pass needs slopes that the values themselves do not tell.
pub(super) fn needs_slopes(transforms: &[Transform]) -> bool {
    !matches!(transforms, [] | [Transform::Activation(Activation::Relu | Activation::Identity)])
}

/// Transforms a group's values, and records their slopes unless `slopes` is empty.
#[inline(always)]
pub(super) fn forward<V: Tiles>(
    transforms: &[Transform],
    site: Site,
    values: &mut [V],
    slopes: &mut [V],
) {
    slopes.fill(V::splat(1.0));
    for (position, transform) in transforms.iter().enumerate() {
        match (transform, site.seed) {
            (Transform::Activation(activation), _) => activation.apply(values, slopes),
            (Transform::Standardize(columns), _) => apply!(values, slopes, |at, x| {
                let [shift, factor] = columns[site.unit + at];
                ((x - V::splat(shift)) * V::splat(factor), V::splat(factor))
            }),
            (&Transform::Dropout(chance), Some(seed)) => {
                let mask = Mask::new(chance, mix(seed, position), site.row);
                apply!(values, slopes, |at, x| {
                    let factors = from_array::<V>(&mask.factors(site.unit + at, V::LEN));
                    (x * factors, factors)
                });
            }
            (Transform::Dropout(_), None) => {}
        }
    }
}

/// Takes a group's errors back through the transforms.
#[inline(always)]
pub(super) fn backward<V: Tiles>(
    transforms: &[Transform],
    errors: &mut [V],
    values: &[V],
    slopes: &[V],
) {
    if transforms == [Transform::Activation(Activation::Relu)] {
        for (error, &value) in errors.iter_mut().zip(values) {
            *error = error.zero_below(value, V::from_bits(1));
        }
    }
    for (error, &slope) in errors.iter_mut().zip(slopes) {
        *error = *error * slope;
    }
}

impl Activation {
    #[inline(always)]
    pub(super) fn apply<V: Tiles>(self, values: &mut [V], slopes: &mut [V]) {
        let one = V::splat(1.0);
        match self {
            Self::Identity => {}
            Self::Relu => apply!(values, slopes, |_, x| {
                (V::splat(0.0).at_least(x), one.zero_below(x, V::from_bits(1)))
            }),
            Self::Tanh => apply!(values, slopes, |_, x| {
                let y = math::tanh(x);
                (y, one - y * y)
            }),
            Self::Logistic => apply!(values, slopes, |_, x| {
                let y = math::logistic(x).0;
                (y, y * (one - y))
            }),
            Self::Gelu => apply!(values, slopes, |_, x| {
                let (below, density) = math::normal(x);
                (x * below, x.mul_add(density, below))
            }),
        }
    }
}

/// Output number `index` of SplitMix64 (Steele, Lea and Flood, 2014), started from `seed`.
pub(super) fn mix(seed: u64, index: usize) -> u64 {
    let x = seed.wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Dropout's choices, as a hash of the row and the unit, so that any thread makes the same ones.
struct Mask {
    keys: [u32; MAX_LEN],
    threshold: u32,
    factor: f32,
}

impl Mask {
    #[inline(always)]
    fn new(chance: f64, seed: u64, first_row: usize) -> Self {
        Self {
            keys: std::array::from_fn(|lane| mix(seed, first_row + lane) as u32),
            threshold: (chance * 4_294_967_296.0) as u32,
            factor: if chance < 1.0 { (1.0 / (1.0 - chance)) as f32 } else { 0.0 },
        }
    }

    /// The hash is MurmurHash3's finalizer.
    #[inline(always)]
    fn factors(&self, unit: usize, lanes: usize) -> [f32; MAX_LEN] {
        let mut factors = [0.0; MAX_LEN];
        for (factor, key) in factors[..lanes].iter_mut().zip(self.keys) {
            let x = key.wrapping_add((unit as u32).wrapping_mul(0x9e37_79b9));
            let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
            let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
            *factor = if x ^ (x >> 16) < self.threshold { 0.0 } else { self.factor };
        }
        factors
    }
}
