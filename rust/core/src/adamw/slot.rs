//! One parameter's part in a step: brings any layout and storage to the kernel.

use std::ops::Range;

use super::kernel::{self, Coefficients, Real};
use super::view::{self, BLOCK, Stage};
use super::{Dtype, Moments, Settings, View, compact};
use crate::error::choice;
use crate::runtime::simd;
use crate::{Error, Result};

choice! {
    /// An array of a parameter's state, by its name in a state dict.
    StateField for "state field" {
        First = "exp_avg",
        Second = "exp_avg_sq",
        FirstCodes = "exp_avg_codes",
        SecondCodes = "exp_avg_sq_codes",
        Scales = "block_scales",
        /// AMSGrad's running maximum.
        Peak = "max_exp_avg_sq",
        /// The f32 value of a half-precision parameter.
        Master = "master",
    }
}

impl StateField {
    /// The arrays that a parameter needs. All start as zeros.
    pub fn needed(param: Dtype, moments: Moments, amsgrad: bool) -> impl Iterator<Item = Self> {
        let moments: &[Self] = match moments {
            Moments::Full => &[Self::First, Self::Second],
            Moments::Compact => &[Self::FirstCodes, Self::SecondCodes, Self::Scales],
        };
        moments
            .iter()
            .copied()
            .chain(amsgrad.then_some(Self::Peak))
            .chain(param.is_half().then_some(Self::Master))
    }

    pub fn dtype(self, param: Dtype) -> Dtype {
        match self {
            Self::FirstCodes => Dtype::I8,
            Self::SecondCodes => Dtype::U8,
            Self::Scales => Dtype::F32,
            _ => param.arithmetic(),
        }
    }

    /// The array's shape, where it is not the parameter's.
    pub fn own_shape(self, param_len: usize) -> Option<[usize; 2]> {
        (self == Self::Scales).then(|| [compact::blocks(param_len), 3])
    }
}

/// A parameter, its gradient and its state.
pub struct Slot {
    /// The caller's number for the parameter, for error messages.
    pub(super) id: usize,
    pub(super) param: View,
    pub(super) grad: View,
    first: View,
    second: View,
    scales: Option<View>,
    peak: Option<View>,
    master: Option<View>,
    pub(super) settings: Settings,
    pub(super) step: u64,
}

impl Slot {
    /// `state` is asked for each [`StateField::needed`] array.
    #[inline]
    pub fn new(
        id: usize,
        (param, grad): (View, View),
        (moments, amsgrad): (Moments, bool),
        (settings, step): (Settings, u64),
        mut state: impl FnMut(StateField) -> Result<View>,
    ) -> Result<Self> {
        let (ours, theirs) = (param.dtype, grad.dtype);
        if ours.size() == 1 {
            return Err(Error::Type(format!("cannot optimize {} values", ours.name())));
        }
        if theirs != ours && theirs != ours.arithmetic() {
            let (ours, theirs) = (ours.name(), theirs.name());
            return Err(Error::Type(format!(
                "the gradient is {theirs} but the parameter is {ours}"
            )));
        }
        assert_eq!(param.len, grad.len);
        let mut fetch = |field: StateField| {
            let view = state(field)?;
            let len = field.own_shape(param.len).map_or(param.len, |shape| shape[0] * shape[1]);
            if view.dtype != field.dtype(ours) || view.len != len {
                return Err(Error::Value(format!("{} does not fit the parameter", field.name())));
            }
            Ok(view)
        };
        let (first, second, scales) = match moments {
            Moments::Full => (fetch(StateField::First)?, fetch(StateField::Second)?, None),
            Moments::Compact => (
                fetch(StateField::FirstCodes)?,
                fetch(StateField::SecondCodes)?,
                Some(fetch(StateField::Scales)?),
            ),
        };
        let peak = amsgrad.then(|| fetch(StateField::Peak)).transpose()?;
        let master = ours.is_half().then(|| fetch(StateField::Master)).transpose()?;
        Ok(Self { id, param, grad, first, second, scales, peak, master, settings, step })
    }

    /// The number of this update, from 1.
    pub fn step(&self) -> u64 {
        self.step
    }

    pub(super) fn state(&self) -> impl Iterator<Item = &View> {
        let optional = [&self.scales, &self.peak, &self.master];
        [&self.first, &self.second].into_iter().chain(optional.into_iter().flatten())
    }

    /// When every array has the same dense layout (channels-last, say), walks them in memory order.
    /// The update is elementwise, so its bits do not change; the norm's and 8-bit blocks' would.
    pub(super) fn use_memory_order(&mut self) {
        if self.param.is_dense() || self.scales.is_some() {
            return;
        }
        let agrees = |view: &View| view.is_permuted_dense() && view.is_laid_out_like(&self.param);
        if [&self.param, &self.grad].into_iter().chain(self.state()).all(agrees) {
            let optional = [&mut self.peak, &mut self.master].into_iter().flatten();
            for view in [&mut self.param, &mut self.grad, &mut self.first, &mut self.second]
                .into_iter()
                .chain(optional)
            {
                view.axes = Box::default();
            }
        }
    }

    /// Updates the elements of `range`, which starts on a block boundary. With `saturate`, gradients
    /// whose square would overflow count as the largest whose square does not.
    ///
    /// # Safety
    /// Every view must be live, and nothing else may use those elements of the written ones.
    pub(super) unsafe fn update(&self, range: Range<usize>, c: &Coefficients<f64>, saturate: bool) {
        let is_direct = !saturate
            && self.scales.is_none()
            && [&self.param, &self.grad].into_iter().chain(self.state()).all(View::is_direct);
        let block = if is_direct { range.len() } else { BLOCK };
        // SAFETY: the caller's promise; `new` checked the types and lengths.
        unsafe {
            if self.param.dtype == Dtype::F64 {
                simd::dispatch(
                    #[inline(always)]
                    || self.update_blocks::<f64>(range, block, c.rounded(), saturate),
                );
            } else {
                simd::dispatch(
                    #[inline(always)]
                    || self.update_blocks::<f32>(range, block, c.rounded(), saturate),
                );
            }
        }
    }

    /// # Safety
    /// As for `update`; `R` is the arithmetic type, and only direct views get more than a block.
    #[inline(always)]
    unsafe fn update_blocks<R: Real>(
        &self,
        all: Range<usize>,
        block: usize,
        c: Coefficients<R>,
        saturate: bool,
    ) {
        let mut grad_stages = [Stage::new(), Stage::new()];
        let [s0, s1, s2, s3, s4, s5, s6, s7, s8] = &mut std::array::from_fn(|_| Stage::new());
        for start in all.clone().step_by(block) {
            let range = &(start..all.end.min(start + block));
            let scales_range = &(start / BLOCK * 3..start / BLOCK * 3 + 3);
            if block == BLOCK {
                // Blocks alternate between loading and computing, which leaves memory idle unless told.
                for view in [&self.param, &self.grad, &self.first, &self.second] {
                    view.prefetch_block(start + 2 * BLOCK);
                }
                self.master.iter().for_each(|view| view.prefetch_block(start + 2 * BLOCK));
            }
            // SAFETY: the caller's promise. Each view is opened once, as its own element type.
            unsafe {
                let mut grad = self.grad.read::<R>(range, &mut grad_stages);
                if saturate {
                    let limit =
                        R::max_value().sqrt() / (c.gradient_scale.abs() * R::round_from(2.0));
                    grad = s0.collect(grad.iter().map(|g| g.min(limit).max(-limit)));
                }
                let values = self.master.as_ref().unwrap_or(&self.param);
                let param = values.open::<R>(range, s1);
                let halves = self.master.as_ref().map(|_| self.param.open::<u16>(range, s2));
                if let Some(halves) = &halves {
                    follow_outside_changes(
                        self.param.dtype,
                        halves,
                        bytemuck::cast_slice_mut(param),
                    );
                }
                let mut codes = None;
                let (first, second) = match &self.scales {
                    None => (self.first.open::<R>(range, s3), self.second.open::<R>(range, s4)),
                    Some(scales) => {
                        let (first, second, scales) = codes.insert((
                            self.first.open::<i8>(range, s5),
                            self.second.open::<u8>(range, s6),
                            scales.open::<f32>(scales_range, s7),
                        ));
                        compact::decode(first, second, [scales[0], scales[1], scales[2]], [s3, s4])
                    }
                };

                if let Some(view) = &self.peak {
                    let peak = view.open::<R>(range, s8);
                    kernel::update::<R, true>(c, param, grad, first, second, peak);
                    view.close(range, peak);
                } else {
                    kernel::update::<R, false>(c, param, grad, first, second, &mut []);
                }

                if let (Some(view), Some((first_codes, second_codes, scales))) =
                    (&self.scales, codes)
                {
                    let (codes, eps) =
                        ((&mut *first_codes, &mut *second_codes), c.eps.into() as f32);
                    scales.copy_from_slice(&compact::encode(
                        (first, second),
                        codes,
                        start,
                        self.step,
                        eps,
                    ));
                    self.first.close(range, first_codes);
                    self.second.close(range, second_codes);
                    view.close(scales_range, scales);
                } else {
                    self.first.close(range, first);
                    self.second.close(range, second);
                }
                values.close(range, param);
                if let Some(halves) = halves {
                    view::narrow(self.param.dtype, bytemuck::cast_slice(param), halves);
                    self.param.close(range, halves);
                }
            }
        }
    }
}

/// Where a half parameter is no longer its master rounded, someone else has set it, and it wins.
#[inline(always)]
fn follow_outside_changes(dtype: Dtype, halves: &[u16], master: &mut [f32]) {
    if dtype == Dtype::Bf16 {
        // The same test without rounding: the master is within half a unit in the last place.
        let wide = |half: u16| u32::from(half) << 16;
        let gap =
            |master: f32, half| master.to_bits().wrapping_sub(wide(half)).wrapping_add(0x8000);
        // Looking first avoids masked stores, which are slow on AMD.
        if master.iter().zip(halves).fold(0, |most, (&m, &half)| gap(m, half).max(most)) > 0x1_0000
        {
            for (master, &half) in master.iter_mut().zip(halves) {
                if gap(*master, half) > 0x1_0000 {
                    *master = f32::from_bits(wide(half));
                }
            }
        }
        return;
    }
    let (mut narrow_stage, mut wide_stage) = (Stage::new(), Stage::new());
    let expected = narrow_stage.collect(halves.iter().map(|_| 0));
    view::narrow(dtype, master, expected);
    if expected != halves {
        let actual = view::widen(dtype, halves, &mut wide_stage);
        for i in (0..halves.len()).filter(|&i| expected[i] != halves[i]) {
            master[i] = actual[i];
        }
    }
}
