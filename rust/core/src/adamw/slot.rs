//! One parameter's part in a step: brings any layout and storage to the kernel.

use std::ops::Range;

use super::halves::Bf16;
use super::kernel::{self, Coefficients, Input, Real};
use super::stage::{BLOCK, Stage, blocks};
use super::{Dtype, Moments, Settings, View, compact, halves};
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
            && self.param.dtype != Dtype::F16
            && [&self.param, &self.grad].into_iter().chain(self.state()).all(View::is_dense);
        let block = if is_direct { range.len() } else { BLOCK };
        // SAFETY: the caller's promise; `new` checked the types and lengths.
        unsafe {
            match self.grad.dtype {
                Dtype::F64 => self.update_as::<f64>(range, block, c.rounded(), saturate),
                Dtype::Bf16 if !saturate => simd::dispatch(
                    #[inline(always)]
                    || {
                        let stage = &mut Stage::new();
                        for range in blocks(range, block) {
                            let grad = &*self.grad.locate::<Bf16>(&range, stage);
                            self.update_block::<f32>(&range, grad, c.rounded());
                        }
                    },
                ),
                _ => self.update_as::<f32>(range, block, c.rounded(), saturate),
            }
        }
    }

    /// Brings the gradient to `R`, the arithmetic type, before the kernel sees it.
    ///
    /// # Safety
    /// As for `update`; only direct views get more than a block.
    #[inline(always)]
    unsafe fn update_as<R: Real>(
        &self,
        all: Range<usize>,
        block: usize,
        c: Coefficients<R>,
        saturate: bool,
    ) {
        simd::dispatch(
            #[inline(always)]
            || {
                let (stages, limited) = (&mut [Stage::new(), Stage::new()], &mut Stage::new());
                for range in blocks(all, block) {
                    // SAFETY: the caller's promise.
                    let mut grad = unsafe { self.grad.read::<R>(&range, stages) };
                    if saturate {
                        let limit =
                            R::max_value().sqrt() / (c.gradient_scale.abs() * R::round_from(2.0));
                        grad = limited.collect(grad.iter().map(|g| g.min(limit).max(-limit)));
                    }
                    // SAFETY: as above.
                    unsafe { self.update_block(&range, grad, c) };
                }
            },
        )
    }

    /// # Safety
    /// As for `update_as`.
    #[inline(always)]
    unsafe fn update_block<R: Real>(
        &self,
        range: &Range<usize>,
        grad: &[impl Input<R>],
        c: Coefficients<R>,
    ) {
        let [s1, s2, s3, s4, s5, s6, s7, s8] = &mut std::array::from_fn(|_| Stage::new());
        let scales_range = &(range.start / BLOCK * 3..range.start / BLOCK * 3 + 3);
        // SAFETY: the caller's promise. Each view is opened once, as its own element type.
        unsafe {
            let values = self.master.as_ref().unwrap_or(&self.param);
            let param = values.open::<R>(range, s1);
            let mut rounded = self.master.as_ref().map(|_| self.param.open::<u16>(range, s2));
            let is_f16 = self.param.dtype == Dtype::F16;
            if let Some(rounded) = rounded.as_deref().filter(|_| is_f16) {
                halves::follow_f16(rounded, bytemuck::cast_slice_mut(param));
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
            let mut peak = self.peak.as_ref().map(|view| view.open::<R>(range, s8));

            let as_bf16 = rounded.as_deref_mut().filter(|_| !is_f16).map(bytemuck::cast_slice_mut);
            kernel::update(c, (param, as_bf16), grad, (first, second, peak.as_deref_mut()));

            if let (Some(view), Some(peak)) = (&self.peak, peak) {
                view.close(range, peak);
            }
            if let (Some(view), Some((first_codes, second_codes, scales))) = (&self.scales, codes) {
                let (codes, eps) = ((&mut *first_codes, &mut *second_codes), c.eps.into() as f32);
                scales.copy_from_slice(&compact::encode(
                    (first, second),
                    codes,
                    range.start,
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
            if let Some(rounded) = rounded {
                if is_f16 {
                    halves::narrow_f16(bytemuck::cast_slice(param), rounded);
                }
                self.param.close(range, rounded);
            }
        }
    }
}
