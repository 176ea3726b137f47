//! Moments in bfloat16, rounded with dither.
//!
//! All elements get the same dither. Each is unbiased over time by itself, and the arrays can then
//! be walked in any order, or sharded, with no change in the bits.

use super::dither::Dither;
use super::format::MomentFormat;
use crate::adamw::rule::Pair;
use crate::runtime::lanes::{Lanes, Singles};

#[derive(Clone, Copy)]
pub struct Bf16Moments {
    first: *mut u16,
    second: *mut u16,
    dither: Dither,
}

impl MomentFormat for Bf16Moments {
    type Scale = ();

    #[inline(always)]
    fn new([first, second]: [*mut u8; 2], dither: Dither, _: f32) -> Self {
        Self { first: first.cast(), second: second.cast(), dither }
    }

    #[inline(always)]
    unsafe fn load<V: Lanes>(&self, (): &(), at: usize) -> Pair<V> {
        // SAFETY: the caller's promise.
        unsafe {
            Pair {
                first: V::from_singles(Singles::load_high(self.first.add(at))),
                second: V::from_singles(Singles::load_high(self.second.add(at))),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<V: Lanes>(&self, (): &(), at: usize, moments: Pair<V>) {
        let first =
            moments.first.to_singles().add_bits(Singles::from_bits(self.dither.first >> 16));
        let second =
            moments.second.to_singles().add_bits(Singles::from_bits(self.dither.second >> 16));
        // SAFETY: the caller's promise.
        unsafe {
            first.store_high(self.first.add(at));
            second.store_high(self.second.add(at));
        }
    }
}
