//! Moments and parameters in the type of the arithmetic.

use super::dither::Dither;
use super::format::{MomentFormat, ValueFormat};
use crate::adamw::rule::Pair;
use crate::runtime::lanes::{Lanes, Real};

#[derive(Clone, Copy)]
pub struct FullMoments([*mut u8; 2]);

impl MomentFormat for FullMoments {
    type Scale = ();

    #[inline(always)]
    fn new(arrays: [*mut u8; 2], _: Dither, _: f32) -> Self {
        Self(arrays)
    }

    #[inline(always)]
    fn in_place<R: Real>(&self) -> Option<Pair<*mut R>> {
        Some(Pair { first: self.0[0].cast(), second: self.0[1].cast() })
    }

    #[inline(always)]
    unsafe fn load<V: Lanes>(&self, (): &(), at: usize) -> Pair<V> {
        let [first, second] = self.0.map(<*mut u8>::cast::<V::Real>);
        // SAFETY: the caller's promise.
        unsafe { Pair { first: V::load(first.add(at)), second: V::load(second.add(at)) } }
    }

    #[inline(always)]
    unsafe fn store<V: Lanes>(&self, (): &(), at: usize, moments: Pair<V>) {
        let [first, second] = self.0.map(<*mut u8>::cast::<V::Real>);
        // SAFETY: the caller's promise.
        unsafe {
            moments.first.store(first.add(at));
            moments.second.store(second.add(at));
        }
    }
}

#[derive(Clone, Copy)]
pub struct FullValues<R>(*mut R);

impl<R: Real> ValueFormat for FullValues<R> {
    type Real = R;
    const IS_HALF: bool = false;

    #[inline(always)]
    fn new(param: *mut u8, _: *mut u8) -> Self {
        Self(param.cast())
    }

    #[inline(always)]
    unsafe fn gradient<V: Lanes<Real = R>>(from: *const u8, _: bool, at: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::load(from.cast::<R>().add(at)) }
    }

    #[inline(always)]
    unsafe fn load<V: Lanes<Real = R>>(&self, at: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::load(self.0.add(at)) }
    }

    #[inline(always)]
    unsafe fn store<V: Lanes<Real = R>>(&self, at: usize, values: V) {
        // SAFETY: the caller's promise.
        unsafe { values.store(self.0.add(at)) }
    }
}
