//! serde_json's compact output, with the numbers that embeddings are made of spelt several times
//! faster. At their size the shortest digits come from exact 64-bit arithmetic, with no branch.

use std::io::{Result, Write};
use std::ops::Range;

use serde_json::ser::{CompactFormatter, Formatter};

use crate::runtime::simd;

/// The biased exponents of 2^−16 to 2^2.
const EXPONENTS: Range<u32> = 111..130;
const AT_ONCE: usize = 64;
/// More than a comma and the longest text of an f32.
const ROOM: usize = 24;

/// Whether `shortest` holds. Below a power of two, f32 values lie closer together than above it.
#[inline(always)]
fn is_common(bits: u32) -> bool {
    EXPONENTS.contains(&(bits >> 23 & 0xff)) & (bits << 9 != 0)
}

/// The fewest decimals that are finer than the f32's last place, and that place's distance in bits
/// from the point.
#[inline(always)]
fn precision(bits: u32) -> (u32, u32) {
    let place = 150 - (bits >> 23 & 0xff).clamp(EXPONENTS.start, EXPONENTS.end - 1);
    // 77 / 256 is close to the logarithm of 2.
    (((place * 77) >> 8) + 1, place)
}

/// The number with the fewest digits that reads back as these bits, in units of its last decimal.
#[inline(always)]
fn shortest(bits: u32) -> u32 {
    let (decimals, place) = precision(bits);
    // 5 to the power of `decimals`, which is from 7 to 12.
    let factor = |bit: u32, power: u32| if (decimals - 7) & bit != 0 { power } else { 1 };
    let (unit, shift) =
        (u64::from(78_125 * factor(1, 5) * factor(2, 25) * factor(4, 625)), place - decimals);
    let exact = u64::from(bits & 0x7f_ffff | 1 << 23) * unit;
    // What reads back as this value spans fewer than ten units, so at most one multiple of ten.
    let (low, high) = ((2 * exact - unit) >> (shift + 1), (2 * exact + unit) >> (shift + 1));
    let nearest = (exact + (1 << (shift - 1)) - 1 + (exact >> shift & 1)) >> shift;
    let shorter = high as u32 / 10 * 10;
    if shorter > low as u32 { shorter } else { nearest as u32 }
}

/// A number's four digits, the first in the lowest byte.
#[inline(always)]
fn digits(number: u32) -> u32 {
    let hundreds = (number * 5243) >> 19;
    let pairs = hundreds | (number - hundreds * 100) << 16;
    let tens = (pairs * 103) >> 10 & 0x000f_000f;
    tens | (pairs - tens * 10) << 8
}

/// Writes finite values with commas between them. Each stage takes many values, so that it vectorizes.
#[inline(always)]
fn write_all<W: ?Sized + Write>(values: &[f32], writer: &mut W) -> Result<()> {
    let [mut numbers, mut highs, mut lows] = [[0; AT_ONCE]; 3];
    let mut text = [0; AT_ONCE * ROOM];
    for (chunk, values) in values.chunks(AT_ONCE).enumerate() {
        for (number, value) in numbers.iter_mut().zip(values) {
            *number = shortest(value.to_bits());
        }
        for at in 0..values.len() {
            let last_eight = numbers[at] % 100_000_000;
            (highs[at], lows[at]) = (digits(last_eight / 10_000), digits(last_eight % 10_000));
        }
        let mut end = 0;
        for (at, &value) in values.iter().enumerate() {
            let mut room = &mut text[end..][..ROOM];
            room[..2].copy_from_slice(b",-");
            if !is_common(value.to_bits()) {
                room = &mut room[1..];
                CompactFormatter.write_f32(&mut room, value)?;
                end += ROOM - room.len();
                continue;
            }
            let (decimals, start) = (precision(value.to_bits()).0, 1 + usize::from(value < 0.0));
            let last_eight = u64::from(highs[at]) | u64::from(lows[at]) << 32;
            let sixteen =
                u128::from(last_eight) << 64 | u128::from(numbers[at] >= 100_000_000) << 56;
            let spelt = sixteen >> (8 * (15 - decimals)) | u128::from_le_bytes([b'0'; 16]);
            room[start + 1..][..16].copy_from_slice(&spelt.to_le_bytes());
            room[start..][..2].copy_from_slice(&[spelt as u8, b'.']);
            end +=
                start + 2 + decimals.saturating_sub(last_eight.leading_zeros() / 8).max(1) as usize;
        }
        writer.write_all(&text[usize::from(chunk == 0)..end])?;
    }
    Ok(())
}

/// Collects an array's floats and writes them together. Arrays must be flat, and not mix types.
#[derive(Default)]
pub(super) struct FloatArrays {
    is_in_array: bool,
    values: Vec<f32>,
}

impl Formatter for &mut FloatArrays {
    fn begin_array<W: ?Sized + Write>(&mut self, writer: &mut W) -> Result<()> {
        self.is_in_array = true;
        writer.write_all(b"[")
    }

    #[inline]
    fn begin_array_value<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> Result<()> {
        CompactFormatter.begin_array_value(writer, first || !self.values.is_empty())
    }

    #[inline]
    fn write_f32<W: ?Sized + Write>(&mut self, writer: &mut W, value: f32) -> Result<()> {
        if !self.is_in_array {
            return CompactFormatter.write_f32(writer, value);
        }
        self.values.push(value);
        Ok(())
    }

    fn end_array<W: ?Sized + Write>(&mut self, writer: &mut W) -> Result<()> {
        if !self.values.is_empty() {
            simd::dispatch(
                #[inline(always)]
                || write_all(&self.values, writer),
            )?;
        }
        self.values.clear();
        self.is_in_array = false;
        writer.write_all(b"]")
    }
}

/// Finite values as one JSON array, each in the shortest form that reads back as the same f32.
pub fn floats_to_json(values: &[f32]) -> String {
    let (mut json, mut floats) = (Vec::new(), FloatArrays::default());
    let mut writer = serde_json::Serializer::with_formatter(&mut json, &mut floats);
    serde::Serialize::serialize(values, &mut writer).expect("plain data serializes");
    String::from_utf8(json).expect("numbers are ASCII")
}

#[cfg(test)]
mod tests {
    fn check(bits: impl Iterator<Item = u32>) {
        let mut values = bits.map(f32::from_bits).filter(|value| value.is_finite()).peekable();
        while values.peek().is_some() {
            let (some, mut ours) = (Vec::from_iter(values.by_ref().take(1000)), b"[".to_vec());
            super::simd::dispatch(
                #[inline(always)]
                || super::write_all(&some, &mut ours),
            )
            .unwrap();
            ours.push(b']');
            assert_eq!(String::from_utf8(ours).unwrap(), serde_json::to_string(&some).unwrap());
        }
    }

    #[test]
    fn every_number_on_the_fast_path_is_spelt_as_serde_json_does() {
        check(super::EXPONENTS.start << 23..super::EXPONENTS.end << 23);
    }

    #[test]
    fn so_are_those_of_any_sign_and_size() {
        check((0..=u32::MAX).step_by(1021).chain((0..512).map(|top| top << 23)));
    }
}
