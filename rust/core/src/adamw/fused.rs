//! The rule, for a caller that applies it to each part of a gradient while that is still in cache.

use super::optimizer::AdamW;
use super::rule::{Coefficients, Pair, Rule};
use super::settings::Settings;
use super::state::Moments;
use super::view::Dtype;
use crate::Result;
use crate::runtime::lanes::Tiles;

/// Under a penalty, a weight with no gradient fades geometrically. It is set to zero below this,
/// before the square of its penalty becomes subnormal, and slow, at the usual 5e-7 of the weight.
const FADED: f32 = 1e-11;

/// What one step does to each value.
#[derive(Clone, Copy)]
pub struct FusedRule(Coefficients<f32>);

/// An array of parameters with its two moments, all of one length.
pub struct Trained<'a> {
    /// The parameters.
    pub values: &'a mut [f32],
    /// The running means of their gradients, and of those gradients' squares.
    pub moments: [&'a mut [f32]; 2],
}

impl FusedRule {
    /// For the `count`-th update, from 1.
    pub fn new(settings: &Settings, rule: Rule, count: u64) -> Self {
        Self(Coefficients::new::<f32>(settings, rule, count, 1.0).rounded())
    }

    /// The same, with this share of each parameter added to its gradient.
    pub fn with_penalty(mut self, penalty: f64) -> Self {
        self.0.penalty = penalty as f32;
        self
    }

    pub(crate) fn has_penalty(&self) -> bool {
        self.0.penalty != 0.0
    }

    /// The first half of the update. `PENALIZED` must be what `has_penalty` says.
    #[inline(always)]
    pub(crate) fn moments<V: Tiles, const PENALIZED: bool>(
        &self,
        [first, second]: [V; 2],
        gradient: V,
        values: V,
    ) -> [V; 2] {
        let new = self.0.moments(Pair { first, second }, gradient, PENALIZED.then_some(values));
        let Pair { first, second } = new.without_subnormals();
        [first, second]
    }

    /// The second half, from the new moments.
    #[inline(always)]
    pub(crate) fn values<V: Tiles, const PENALIZED: bool>(
        &self,
        values: V,
        [first, second]: [V; 2],
    ) -> V {
        let new = self.0.parameter(values, Pair { first, second });
        if PENALIZED { new.zero_below(new.abs(), V::splat(FADED)) } else { new }
    }
}

impl AdamW {
    /// Whether it has one array of f32 with plain moments, and no guard needs the whole gradient.
    pub fn can_fuse(&self) -> bool {
        let ([parameter], [group]) = (&self.parameters[..], &self.options.groups[..]) else {
            return false;
        };
        (parameter.dtype, group.moments, group.amsgrad) == (Dtype::F32, Moments::Full, false)
            && !self.options.check_finite
            && self.options.max_grad_norm.is_none()
    }

    /// Counts a step, whose rule the caller then applies to `values`.
    ///
    /// # Panics
    /// Unless it [`can_fuse`](Self::can_fuse).
    pub fn fuse<'a>(&'a mut self, values: &'a mut [f32]) -> Result<(FusedRule, Trained<'a>)> {
        assert!(self.can_fuse());
        let mut settings = self.options.groups[0].overrides.apply(&self.options.settings);
        settings.learning_rate *= self.options.schedule.factor(self.steps)?;
        self.skip_step();
        self.counts[0] = self.counts[0].saturating_add(1);
        let places = [0, 1].map(|at| self.arrays[0][at].bytes.clone());
        let moments = self.arena.get_disjoint_mut(places).expect("laid out apart");
        let trained = Trained { values, moments: moments.map(bytemuck::cast_slice_mut) };
        Ok((FusedRule::new(&settings, Rule::AdamW, self.counts[0]), trained))
    }
}
