//! Reads the numbers that embeddings are made of, such as `-0.04371925`, with no branch on their
//! sign or length. A general parser spends most of its time mispredicting those.

const ONES: u64 = 0x0101_0101_0101_0101;
/// The low bits of an f64 that an f32 lacks, and their value halfway between two f32.
const EXTRA_BITS: u64 = (1 << 29) - 1;
const HALFWAY: u64 = 1 << 28;
/// Bounds the error of the f64, in its last place: three roundings, and 1e-11 for ignored digits.
const MARGIN: u64 = 1 << 17;

/// How many of the eight bytes at the start of `text` are digits, and those digits with zeros after.
#[inline(always)]
fn digits(text: &[u8]) -> (usize, u64) {
    let values = bytemuck::pod_read_unaligned::<u64>(&text[..8]) ^ (ONES * u64::from(b'0'));
    let others = (values | values.wrapping_add(ONES * 0x76)) & (ONES * 0x80);
    let first_other = others & others.wrapping_neg();
    (others.trailing_zeros() as usize / 8, values & (first_other >> 7).wrapping_sub(1))
}

/// The number that eight digits spell: pairs are joined, then fours, then the halves.
#[inline(always)]
fn join(digits: u64) -> u64 {
    let pairs = (digits * 10 + (digits >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    (fours * 10_000 + (fours >> 32)) & 0xffff_ffff
}

/// The correctly rounded value and the length of a number with one digit before its point and no
/// exponent. None for any other text, or if the rounding is too close to call.
#[inline(always)]
pub(super) fn parse(text: &[u8]) -> Option<(f32, usize)> {
    let text: &[u8; 28] = text.first_chunk()?;
    let sign = usize::from(text[0] == b'-');
    let (whole, fraction) = (text[sign].wrapping_sub(b'0'), &text[sign + 2..]);
    let [(first, high), (second, low), (third, _)] = [0, 8, 16].map(|at| digits(&fraction[at..]));
    // All ones if the digits go on into that word.
    let (into_second, into_third) =
        ((first / 8).wrapping_neg(), ((first + second) / 16).wrapping_neg());
    let count = first + (second & into_second) + (third & into_third);
    let scaled = (u64::from(whole) * 100_000_000 + join(high)) * 100_000_000
        + join(low & into_second as u64);
    let wide = scaled as i64 as f64 * 1e-16;
    let is_plain = (whole < 10)
        & (text[sign + 1] == b'.')
        & (1..24).contains(&count)
        & (fraction[count] | 0x20 != b'e');
    let is_certain = ((wide.to_bits() & EXTRA_BITS).abs_diff(HALFWAY) > MARGIN)
        & ((count <= 16) | (scaled >= 100_000_000_000));
    (is_plain & is_certain)
        .then(|| (f32::from_bits((wide as f32).to_bits() | (sign as u32) << 31), sign + 2 + count))
}
