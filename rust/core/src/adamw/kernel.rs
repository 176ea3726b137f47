//! The loop: applies the rule to a run of values, whatever their formats.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::slice;

use super::formats::dither::Dither;
use super::formats::format::{MomentFormat, ValueFormat};
use super::rule::{Coefficients, Pair};
use super::stage::BLOCK;
use crate::runtime::lanes::{AtPosition, Lanes, OnLanes, Real, sweep};

/// What one step does to every value of a parameter.
#[derive(Clone, Copy)]
pub(super) struct Update {
    pub coefficients: Coefficients<f64>,
    pub dither: Dither,
}

/// Values that lie side by side in each array, from the start of a block. Absent arrays are null.
pub(super) struct Run {
    pub len: usize,
    pub param: *mut u8,
    pub grad: *const u8,
    pub is_grad_half: bool,
    /// Two arrays for the moments, AMSGrad's running maximum, and the master value.
    pub state: [*mut u8; 4],
}

pub(super) type Kernel = unsafe fn(&Update, &Run);

/// # Safety
/// The run's arrays must be live, aligned, of the types that `P` and `M` take, and `len` values long.
/// Nothing else may use those that are written.
pub(super) unsafe fn update<P: ValueFormat, M: MomentFormat>(update: &Update, run: &Run) {
    if run.len <= BLOCK {
        P::Real::on_widest_lanes(Loop::<P, M, true> { update, run, formats: PhantomData });
    } else {
        P::Real::on_widest_lanes(Loop::<P, M, false> { update, run, formats: PhantomData });
    }
}

/// Only `update` makes one, so its promise holds here. A `SHORT` run, such as a row, is at most a
/// block, and does without the preparations for more.
struct Loop<'a, P, M, const SHORT: bool> {
    update: &'a Update,
    run: &'a Run,
    formats: PhantomData<(P, M)>,
}

/// A block's new moments, before they are stored.
#[repr(C, align(64))]
struct Held<R>([[R; BLOCK]; 2]);

#[derive(Clone, Copy, PartialEq)]
struct Options {
    is_grad_half: bool,
    has_penalty: bool,
    has_peak: bool,
}

/// One block's part of the work. Positions count from `start`.
#[derive(Clone, Copy)]
struct Block<P: ValueFormat, M: MomentFormat> {
    c: Coefficients<P::Real>,
    values: P,
    moments: M,
    scale: M::Scale,
    start: usize,
    held: Pair<*mut P::Real>,
    grad: *const u8,
    peak: *mut P::Real,
    options: Options,
}

/// The first half of the work: from the old moments and the gradient to the new moments.
struct Advance<P: ValueFormat, M: MomentFormat>(Block<P, M>);

/// The second half: from the new moments to the parameter, and both back to memory.
struct Finish<P: ValueFormat, M: MomentFormat>(Block<P, M>);

impl<P: ValueFormat, M: MomentFormat> AtPosition<P::Real> for Advance<P, M> {
    #[inline(always)]
    unsafe fn at<V: Lanes<Real = P::Real>>(&self, position: usize) {
        let Block { c, values, moments, scale, start, held, grad, peak, options } = &self.0;
        let at = start + position;
        // SAFETY: the position lies within the run, and within the held block.
        unsafe {
            let grad = P::gradient::<V>(*grad, options.is_grad_half, at);
            let param = if options.has_penalty { Some(values.load(at)) } else { None };
            let mut old = moments.load(scale, at);
            if options.has_peak {
                old.second = moments.joined(scale, old.second, V::load(peak.add(at)));
            }
            let new = c.moments(old, grad, param);
            let new = if M::HAS_SUBNORMALS { new.without_subnormals() } else { new };
            new.first.store(held.first.add(position));
            new.second.store(held.second.add(position));
        }
    }
}

impl<P: ValueFormat, M: MomentFormat> AtPosition<P::Real> for Finish<P, M> {
    #[inline(always)]
    unsafe fn at<V: Lanes<Real = P::Real>>(&self, position: usize) {
        let Block { c, values, moments, scale, start, held, peak, options, .. } = &self.0;
        let at = start + position;
        // SAFETY: the position lies within the run, and `Advance` has filled the held block there.
        unsafe {
            let (first, second) = (held.first.add(position), held.second.add(position));
            let mut new = Pair { first: V::load(first), second: V::load(second) };
            let mut stored = new;
            if options.has_peak {
                new.second = V::load(peak.add(at)).at_least(new.second);
                let (second, largest) = moments.split(scale, at, stored.second, new.second);
                stored.second = second;
                largest.store(peak.add(at));
            }
            if moments.in_place::<P::Real>().is_none() {
                moments.store(scale, at, stored);
            }
            values.store(at, c.parameter(values.load(at), new));
        }
    }
}

impl<P: ValueFormat, M: MomentFormat, const SHORT: bool> OnLanes<P::Real>
    for Loop<'_, P, M, SHORT>
{
    type Output = ();

    /// The moments run one block ahead of the parameters. Done in one go, a value's chain of
    /// operations is too long for the CPU to keep its divider busy, and a format could not see a
    /// whole block before it stores any of it.
    #[inline(always)]
    fn run<V: Lanes<Real = P::Real>>(self) {
        let &Run { len, param, grad, is_grad_half, state: [first, second, peak, master] } =
            self.run;
        let c = self.update.coefficients.rounded::<P::Real>();
        let values = P::new(param, master);
        let moments = M::new([first, second], self.update.dither, c.eps.into() as f32);
        let options = Options {
            is_grad_half,
            has_penalty: c.penalty.into() != 0.0,
            has_peak: !peak.is_null(),
        };
        let mut ring = MaybeUninit::<[Held<P::Real>; 2]>::uninit();
        let ring = ring.as_mut_ptr().cast::<P::Real>();
        let block = |index: usize, scale, options| {
            let (start, own) = (index * BLOCK, ring.wrapping_add(index % 2 * 2 * BLOCK));
            let held = match moments.in_place::<P::Real>() {
                Some(Pair { first, second }) => {
                    Pair { first: first.wrapping_add(start), second: second.wrapping_add(start) }
                }
                None => Pair { first: own, second: own.wrapping_add(BLOCK) },
            };
            Block { c, values, moments, scale, start, held, grad, peak: peak.cast(), options }
        };

        let mut is_advanced = false;
        for index in 0..if SHORT { 1 } else { len.div_ceil(BLOCK) } {
            let size = BLOCK.min(len - index * BLOCK);
            // SAFETY: `update`'s promise covers each block of the run. A held block is read only
            // after `Advance` has filled it, and the slices end before it is used again.
            unsafe {
                if !is_advanced {
                    sweep::<V>(size, &Advance(block(index, moments.scale(index), options)));
                }
                let held = block(index, M::Scale::default(), options).held;
                let first = slice::from_raw_parts_mut(held.first, size);
                let second = slice::from_raw_parts_mut(held.second, size);
                let scale = moments.rescale(index, Pair { first, second });
                is_advanced = !SHORT && (index + 2) * BLOCK <= len;
                if !is_advanced {
                    sweep::<V>(size, &Finish(block(index, scale, options)));
                    continue;
                }
                let next_scale = moments.scale(index + 1);
                macro_rules! overlap {
                    ($options:expr) => {{
                        let finish = Finish(block(index, scale, $options));
                        let advance = Advance(block(index + 1, next_scale, $options));
                        for lanes in 0..BLOCK / V::LEN {
                            finish.at::<V>(lanes * V::LEN);
                            advance.at::<V>(lanes * V::LEN);
                        }
                    }};
                }
                // The usual options each get a loop with no tests in it.
                let plain =
                    Options { is_grad_half: P::IS_HALF, has_penalty: false, has_peak: false };
                let with_penalty = Options { has_penalty: true, ..plain };
                let with_peak = Options { has_peak: true, ..plain };
                if options == plain {
                    overlap!(plain);
                } else if options == with_penalty {
                    overlap!(with_penalty);
                } else if options == with_peak {
                    overlap!(with_peak);
                } else {
                    overlap!(options);
                }
            }
        }
    }
}
