//! Lanes in AVX2 and AVX-512 registers.
//!
//! The types are named only by `on_widest_lanes`, after it has seen that the CPU has the features.
//! That is what makes each intrinsic below safe to call.

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use bytemuck::cast;

use super::{Lanes, MAX_LEN, OnLanes, Portable, Singles, Tiles};

#[target_feature(enable = "avx2,f16c,fma")]
pub(super) fn with_avx2<V: Lanes, W: OnLanes<V::Real>>(work: W) -> W::Output {
    work.run::<V>()
}

#[target_feature(enable = "avx2,f16c,fma,avx512f,avx512bw,avx512dq,avx512vl")]
pub(super) fn with_avx512<V: Lanes, W: OnLanes<V::Real>>(work: W) -> W::Output {
    work.run::<V>()
}

/// Methods that are each one expression of intrinsics.
macro_rules! methods {
    ($($($word:ident)+ ($($argument:tt)*) $(-> $result:ty)? { $body:expr })*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        $($word)+ ($($argument)*) $(-> $result)? {
            // SAFETY: the CPU has the features (see above), and pointers are the caller's promise.
            unsafe { $body }
        }
    )*};
}

macro_rules! lanes {
    ($name:ident($register:ty) = [$real:ty; $len:literal], $singles:ty,
     [$add:ident $sub:ident $mul:ident $div:ident $sqrt:ident $min:ident $max:ident $and_not:ident],
     $($rest:tt)*) => {
        #[derive(Clone, Copy)]
        pub struct $name($register);

        lanes!(@operators $name, Add add $add, Sub sub $sub, Mul mul $mul, Div div $div);

        impl Lanes for $name {
            type Real = $real;
            type Singles = $singles;
            const LEN: usize = $len;

            methods! {
                fn splat(value: $real) -> Self { Self(cast([value; $len])) }
                unsafe fn load(from: *const $real) -> Self {
                    Self(from.cast::<$register>().read_unaligned())
                }
                unsafe fn store(self, to: *mut $real) {
                    to.cast::<$register>().write_unaligned(self.0)
                }
                fn sqrt(self) -> Self { Self($sqrt(self.0)) }
                fn abs(self) -> Self { Self($and_not(Self::splat(-0.0).0, self.0)) }
                fn at_most(self, limit: Self) -> Self { Self($min(self.0, limit.0)) }
                fn at_least(self, limit: Self) -> Self { Self($max(self.0, limit.0)) }
                $($rest)*
            }
        }
    };
    (@operators $name:ident, $($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl $operator for $name {
            type Output = Self;

            methods! { fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) } }
        }
    )*};
}

lanes! {
    F32x8(__m256) = [f32; 8], Self,
    [_mm256_add_ps _mm256_sub_ps _mm256_mul_ps _mm256_div_ps _mm256_sqrt_ps
     _mm256_min_ps _mm256_max_ps _mm256_andnot_ps],
    fn zero_below(self, key: Self, limit: Self) -> Self {
        Self(_mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(key.0, limit.0), self.0))
    }
    fn if_equal(self, a: Self, b: Self, otherwise: Self) -> Self {
        Self(_mm256_blendv_ps(otherwise.0, self.0, _mm256_cmp_ps::<_CMP_EQ_OQ>(a.0, b.0)))
    }
    fn to_singles(self) -> Self { self }
    fn from_singles(singles: Self) -> Self { singles }
}

lanes! {
    F64x4(__m256d) = [f64; 4], Portable<f32, 4>,
    [_mm256_add_pd _mm256_sub_pd _mm256_mul_pd _mm256_div_pd _mm256_sqrt_pd
     _mm256_min_pd _mm256_max_pd _mm256_andnot_pd],
    fn zero_below(self, key: Self, limit: Self) -> Self {
        Self(_mm256_andnot_pd(_mm256_cmp_pd::<_CMP_LT_OQ>(key.0, limit.0), self.0))
    }
    fn if_equal(self, a: Self, b: Self, otherwise: Self) -> Self {
        Self(_mm256_blendv_pd(otherwise.0, self.0, _mm256_cmp_pd::<_CMP_EQ_OQ>(a.0, b.0)))
    }
    fn to_singles(self) -> Self::Singles { Portable(cast(_mm256_cvtpd_ps(self.0))) }
    fn from_singles(singles: Self::Singles) -> Self { Self(_mm256_cvtps_pd(cast(singles.0))) }
}

lanes! {
    F32x16(__m512) = [f32; 16], Self,
    [_mm512_add_ps _mm512_sub_ps _mm512_mul_ps _mm512_div_ps _mm512_sqrt_ps
     _mm512_min_ps _mm512_max_ps _mm512_andnot_ps],
    fn zero_below(self, key: Self, limit: Self) -> Self {
        Self(_mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(key.0, limit.0), self.0))
    }
    fn if_equal(self, a: Self, b: Self, otherwise: Self) -> Self {
        Self(_mm512_mask_mov_ps(otherwise.0, _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a.0, b.0), self.0))
    }
    fn to_singles(self) -> Self { self }
    fn from_singles(singles: Self) -> Self { singles }
}

lanes! {
    F64x8(__m512d) = [f64; 8], F32x8,
    [_mm512_add_pd _mm512_sub_pd _mm512_mul_pd _mm512_div_pd _mm512_sqrt_pd
     _mm512_min_pd _mm512_max_pd _mm512_andnot_pd],
    fn zero_below(self, key: Self, limit: Self) -> Self {
        Self(_mm512_maskz_mov_pd(_mm512_cmp_pd_mask::<_CMP_NLT_UQ>(key.0, limit.0), self.0))
    }
    fn if_equal(self, a: Self, b: Self, otherwise: Self) -> Self {
        Self(_mm512_mask_mov_pd(otherwise.0, _mm512_cmp_pd_mask::<_CMP_EQ_OQ>(a.0, b.0), self.0))
    }
    fn to_singles(self) -> F32x8 { F32x8(_mm512_cvtpd_ps(self.0)) }
    fn from_singles(singles: F32x8) -> Self { Self(_mm512_cvtps_pd(singles.0)) }
}

/// `$halves` is the register that holds as many 16-bit values.
macro_rules! singles {
    ($name:ident, $halves:ty, [$to_f16:ident $from_f16:ident $from_i16:ident],
     [$($method:ident $intrinsic:ident),*], [$($shift:ident $by_lane:ident),*], $($rest:tt)*) => {
        impl Singles for $name {
            methods! {
                fn from_bits(bits: u32) -> Self { Self::splat(f32::from_bits(bits)) }
                $(fn $method(self, other: Self) -> Self {
                    Self(cast($intrinsic(cast(self.0), cast(other.0))))
                })*
                $(fn $shift(self, count: u32) -> Self {
                    Self(cast($by_lane(cast(self.0), cast(Self::from_bits(count % 32).0))))
                })*
                unsafe fn load_i16(from: *const i16) -> Self {
                    Self(cast($from_i16(from.cast::<$halves>().read_unaligned())))
                }
                unsafe fn load_f16(from: *const u16) -> Self {
                    Self($from_f16(from.cast::<$halves>().read_unaligned()))
                }
                unsafe fn store_f16(self, to: *mut u16) {
                    to.cast::<$halves>().write_unaligned($to_f16::<_MM_FROUND_TO_NEAREST_INT>(self.0))
                }
                fn nearest_f16(self) -> Self {
                    Self($from_f16($to_f16::<_MM_FROUND_TO_NEAREST_INT>(self.0)))
                }
                $($rest)*
            }
        }
    };
}

/// Byte shuffles within each half of a register, where −1 gives zero.
#[rustfmt::skip]
const TO_HIGH_HALVES: [i8; 32] = [
    -1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,
    -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15,
];
const FROM_HIGH_HALVES: [[i8; 8]; 4] = [[2, 3, 6, 7, 10, 11, 14, 15]; 4];

singles! {
    F32x8, __m128i, [_mm256_cvtps_ph _mm256_cvtph_ps _mm256_cvtepi16_epi32],
    [and _mm256_and_si256, or _mm256_or_si256, add_bits _mm256_add_epi32, sub_bits _mm256_sub_epi32,
     min_bits _mm256_min_epu32, max_bits _mm256_max_epu32, max_signed _mm256_max_epi32],
    [shift_left _mm256_sllv_epi32, shift_right _mm256_srlv_epi32],
    fn zero_with(self, key: Self) -> Self {
        Self(_mm256_andnot_ps(cast(_mm256_cmpeq_epi32(cast(key.0), _mm256_setzero_si256())), self.0))
    }
    fn if_bits_at_most(self, key: Self, limit: Self, otherwise: Self) -> Self {{
        let is_within = _mm256_cmpeq_epi32(cast(key.min_bits(limit).0), cast(key.0));
        Self(_mm256_blendv_ps(otherwise.0, self.0, cast(is_within)))
    }}
    unsafe fn load_high(from: *const u16) -> Self {{
        let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast()));
        Self(cast(_mm256_shuffle_epi8(twice, cast(TO_HIGH_HALVES))))
    }}
    unsafe fn store_high(self, to: *mut u16) {{
        let packed = _mm256_shuffle_epi8(cast(self.0), cast(FROM_HIGH_HALVES));
        _mm_storeu_si128(to.cast(), _mm256_castsi256_si128(_mm256_permute4x64_epi64::<8>(packed)))
    }}
    unsafe fn store_i16(self, to: *mut i16) {{
        let [low, high]: [__m128i; 2] = cast(self.0);
        _mm_storeu_si128(to.cast(), _mm_packs_epi32(low, high))
    }}
}

singles! {
    F32x16, __m256i, [_mm512_cvtps_ph _mm512_cvtph_ps _mm512_cvtepi16_epi32],
    [and _mm512_and_si512, or _mm512_or_si512, add_bits _mm512_add_epi32, sub_bits _mm512_sub_epi32,
     min_bits _mm512_min_epu32, max_bits _mm512_max_epu32, max_signed _mm512_max_epi32],
    [shift_left _mm512_sllv_epi32, shift_right _mm512_srlv_epi32],
    fn zero_with(self, key: Self) -> Self {
        Self(_mm512_maskz_mov_ps(_mm512_test_epi32_mask(cast(key.0), cast(key.0)), self.0))
    }
    fn if_bits_at_most(self, key: Self, limit: Self, otherwise: Self) -> Self {{
        let is_within = _mm512_cmple_epu32_mask(cast(key.0), cast(limit.0));
        Self(_mm512_mask_mov_ps(otherwise.0, is_within, self.0))
    }}
    unsafe fn load_high(from: *const u16) -> Self {
        Self(cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())))))
    }
    unsafe fn store_high(self, to: *mut u16) {
        _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(cast(self.0))))
    }
    unsafe fn store_i16(self, to: *mut i16) {
        _mm256_storeu_si256(to.cast(), _mm512_cvtsepi32_epi16(cast(self.0)))
    }
}

/// Transposes each 4 × 4 block that four rows have within 128 bits.
macro_rules! transpose_fours {
    ($square:ident, $low:ident, $high:ident, $shuffle:ident) => {
        for at in 0..Self::LEN / 4 {
            let rows = &mut $square[4 * at..4 * at + 4];
            let (a, b) = ($low(rows[0].0, rows[1].0), $low(rows[2].0, rows[3].0));
            let (c, d) = ($high(rows[0].0, rows[1].0), $high(rows[2].0, rows[3].0));
            (rows[0].0, rows[1].0) = ($shuffle::<0x44>(a, b), $shuffle::<0xee>(a, b));
            (rows[2].0, rows[3].0) = ($shuffle::<0x44>(c, d), $shuffle::<0xee>(c, d));
        }
    };
}

impl F32x8 {
    methods! {
        fn first_lanes(count: usize) -> __m256i {
            _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), cast([0, 1, 2, 3, 4, 5, 6, 7_i32]))
        }
    }
}

impl Tiles for F32x8 {
    const REGISTERS: usize = 16;

    methods! {
        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(_mm256_fmadd_ps(self.0, factor.0, term.0))
        }
        unsafe fn load_first(from: *const f32, count: usize) -> Self {
            Self(_mm256_maskload_ps(from, Self::first_lanes(count)))
        }
        unsafe fn store_first(self, to: *mut f32, count: usize) {
            _mm256_maskstore_ps(to, Self::first_lanes(count), self.0)
        }
        unsafe fn load_f64(from: *const f64, count: usize) -> Self {{
            let [low, high]: [__m128i; 2] = cast(Self::first_lanes(count));
            let low = _mm256_maskload_pd(from, _mm256_cvtepi32_epi64(low));
            let high = _mm256_maskload_pd(from.wrapping_add(4), _mm256_cvtepi32_epi64(high));
            Self(_mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low)))
        }}
        fn transpose(square: &mut [Self; MAX_LEN]) {{
            transpose_fours!(square, _mm256_unpacklo_ps, _mm256_unpackhi_ps, _mm256_shuffle_ps);
            for at in 0..4 {
                let (a, b) = (square[at].0, square[at + 4].0);
                square[at].0 = _mm256_permute2f128_ps::<0x20>(a, b);
                square[at + 4].0 = _mm256_permute2f128_ps::<0x31>(a, b);
            }
        }}
    }
}

impl Tiles for F32x16 {
    const REGISTERS: usize = 32;

    methods! {
        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(_mm512_fmadd_ps(self.0, factor.0, term.0))
        }
        unsafe fn load_first(from: *const f32, count: usize) -> Self {
            Self(_mm512_maskz_loadu_ps(((1_u32 << count) - 1) as u16, from))
        }
        unsafe fn store_first(self, to: *mut f32, count: usize) {
            _mm512_mask_storeu_ps(to, ((1_u32 << count) - 1) as u16, self.0)
        }
        unsafe fn load_f64(from: *const f64, count: usize) -> Self {{
            let [low, high, ..] = ((1_u32 << count) - 1).to_le_bytes();
            let low = _mm512_cvtpd_ps(_mm512_maskz_loadu_pd(low, from));
            let high = _mm512_cvtpd_ps(_mm512_maskz_loadu_pd(high, from.wrapping_add(8)));
            Self(_mm512_insertf32x8::<1>(_mm512_castps256_ps512(low), high))
        }}
        fn transpose(square: &mut [Self; MAX_LEN]) {{
            transpose_fours!(square, _mm512_unpacklo_ps, _mm512_unpackhi_ps, _mm512_shuffle_ps);
            for at in 0..4 {
                let (a, b) = (square[at].0, square[at + 4].0);
                let (c, d) = (square[at + 8].0, square[at + 12].0);
                let (even, odd) = (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xdd>(a, b));
                let (later_even, later_odd) = (_mm512_shuffle_f32x4::<0x88>(c, d), _mm512_shuffle_f32x4::<0xdd>(c, d));
                square[at].0 = _mm512_shuffle_f32x4::<0x88>(even, later_even);
                square[at + 4].0 = _mm512_shuffle_f32x4::<0x88>(odd, later_odd);
                square[at + 8].0 = _mm512_shuffle_f32x4::<0xdd>(even, later_even);
                square[at + 12].0 = _mm512_shuffle_f32x4::<0xdd>(odd, later_odd);
            }
        }}
    }
}
