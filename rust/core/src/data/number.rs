//! The types that an extra's numbers can have.

use std::fmt;

use bytemuck::pod_read_unaligned as read;
use half::{bf16, f16};

use crate::error::{choice, invalid};
use crate::{Error, Result};

choice! {
    /// A family of number types, by NumPy's name for it.
    Family for "the number type" {
        /// True or false.
        Bool = "bool",
        /// Signed integers.
        Int = "int",
        /// Unsigned integers.
        Uint = "uint",
        /// IEEE floats, and the platform's long double.
        Float = "float",
        /// The upper half of a float32.
        Bfloat = "bfloat",
        /// Pairs of floats.
        Complex = "complex",
    }
}

/// A number type. It parses from, and displays as, NumPy's name for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Number {
    /// What kind of number it is.
    pub family: Family,
    /// The size of one.
    pub bytes: usize,
}

/// One real number, in a form that holds every type's exactly.
#[derive(Clone, Copy)]
pub(super) enum Real {
    Integer(i128),
    Float(f64),
}

impl fmt::Display for Real {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Integer(value) => value.fmt(f),
            Self::Float(value) => value.fmt(f),
        }
    }
}

impl Number {
    /// float32.
    pub const F32: Self = Self { family: Family::Float, bytes: 4 };
    pub(super) const BOOL: Self = Self { family: Family::Bool, bytes: 1 };
    /// int64.
    pub const I64: Self = Self { family: Family::Int, bytes: 8 };
    pub(super) const U64: Self = Self { family: Family::Uint, bytes: 8 };
    pub(super) const F64: Self = Self { family: Family::Float, bytes: 8 };

    /// Whether [`read`](Self::read) takes this type.
    pub(super) fn is_real(self) -> bool {
        !matches!(self.family, Family::Bool | Family::Complex) && self.bytes <= 8
    }

    /// The bytes of NaN, if the type is real and has one.
    pub(super) fn nan(self) -> Option<Vec<u8>> {
        match (self.family, self.bytes) {
            (Family::Bfloat, _) => Some(bf16::NAN.to_ne_bytes().into()),
            (Family::Float, 2) => Some(f16::NAN.to_ne_bytes().into()),
            (Family::Float, 4) => Some(f32::NAN.to_ne_bytes().into()),
            (Family::Float, 8) => Some(f64::NAN.to_ne_bytes().into()),
            _ => None,
        }
    }

    pub(super) fn read(self, bytes: &[u8]) -> Real {
        match (self.family, self.bytes) {
            (Family::Bfloat, _) => Real::Float(read::<bf16>(bytes).into()),
            (Family::Float, 2) => Real::Float(read::<f16>(bytes).into()),
            (Family::Float, 4) => Real::Float(read::<f32>(bytes).into()),
            (Family::Float, _) => Real::Float(read(bytes)),
            (Family::Int, 1) => Real::Integer(read::<i8>(bytes).into()),
            (Family::Int, 2) => Real::Integer(read::<i16>(bytes).into()),
            (Family::Int, 4) => Real::Integer(read::<i32>(bytes).into()),
            (Family::Int, _) => Real::Integer(read::<i64>(bytes).into()),
            (_, 1) => Real::Integer(read::<u8>(bytes).into()),
            (_, 2) => Real::Integer(read::<u16>(bytes).into()),
            (_, 4) => Real::Integer(read::<u32>(bytes).into()),
            _ => Real::Integer(read::<u64>(bytes).into()),
        }
    }

    /// The 64-bit type for values of several real types.
    pub(super) fn widest(types: impl Iterator<Item = Self> + Clone) -> Self {
        if types.clone().any(|each| matches!(each.family, Family::Float | Family::Bfloat)) {
            Self::F64
        } else if types.into_iter().any(|each| each == Self::U64) {
            Self::U64
        } else {
            Self::I64
        }
    }

    /// `value` in this type, which is one that [`widest`](Self::widest) gives, if it loses nothing.
    pub(super) fn exactly(self, value: Real) -> Result<[u8; 8]> {
        let bytes = match (value, self.family) {
            (Real::Float(value), _) => Some(value.to_ne_bytes()),
            (Real::Integer(value), Family::Float) => {
                (value as f64 as i128 == value).then(|| (value as f64).to_ne_bytes())
            }
            (Real::Integer(value), Family::Uint) => value.try_into().ok().map(u64::to_ne_bytes),
            (Real::Integer(value), _) => value.try_into().ok().map(i64::to_ne_bytes),
        };
        bytes.ok_or_else(|| invalid!("the values need {self}, which cannot hold {value} exactly"))
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.family {
            Family::Bool => f.write_str("bool"),
            family => write!(f, "{}{}", family.name(), 8 * self.bytes),
        }
    }
}

impl std::str::FromStr for Number {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let (family, bits) = name.split_at(name.trim_end_matches(char::is_numeric).len());
        let bytes = match (family.parse(), bits.parse::<usize>()) {
            (Ok(Family::Bool), _) => Some(1),
            (Ok(Family::Int | Family::Uint), Ok(bits @ (8 | 16 | 32 | 64)))
            | (Ok(Family::Float), Ok(bits @ (16 | 32 | 64 | 128)))
            | (Ok(Family::Bfloat), Ok(bits @ 16))
            | (Ok(Family::Complex), Ok(bits @ (64 | 128 | 256))) => Some(bits / 8),
            _ => None,
        };
        let bytes = bytes
            .ok_or_else(|| Error::Type(format!("it must hold numbers or text, not {name}")))?;
        Ok(Self { family: family.parse()?, bytes })
    }
}
