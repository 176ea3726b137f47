//! Which arrays a parameter's state has. Nothing else knows.

use super::formats::bf16::Bf16Moments;
use super::formats::bytes::ByteMoments;
use super::formats::format::MomentFormat;
use super::formats::full::{FullMoments, FullValues};
use super::formats::master::{Bf16, F16, Mastered};
use super::kernel::{Kernel, update};
use super::stage::BLOCK;
use super::view::{Dtype, Shaped, same_shape, shape_text};
use crate::Result;
use crate::error::{choice, ensure};

choice! {
    /// How the two moments are stored.
    Moments for "moments" {
        /// In the precision of the arithmetic.
        Full = "full",
        /// In bfloat16.
        Bf16 = "bf16",
        /// In 8 bits each.
        Bytes = "8bit",
    }
}

choice! {
    /// An array of a parameter's state, by its name in a state dict.
    Field for "state field" {
        /// The first moment, in any floating-point type.
        First = "exp_avg",
        /// The second moment, likewise.
        Second = "exp_avg_sq",
        /// Both 8-bit moments.
        Codes = "moment_codes",
        /// What each block of 8-bit moments shares.
        Grids = "block_grids",
        /// AMSGrad's running maximum.
        Peak = "max_exp_avg_sq",
        /// The f32 value of a half-precision parameter.
        Master = "master",
        /// What a half-precision parameter lacks of its f32 value.
        Residual = "master_residual",
        /// Format version 1's 8-bit first moment.
        FirstCodesV1 = "exp_avg_codes",
        /// Format version 1's 8-bit second moment.
        SecondCodesV1 = "exp_avg_sq_codes",
        /// Format version 1's scales of each block.
        ScalesV1 = "block_scales",
    }
}

/// How a parameter is cut into blocks: `runs` runs of `run` values, each cut from its own start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Blocks {
    pub runs: usize,
    pub run: usize,
}

impl Blocks {
    /// A lazy parameter's rows share no block, so that a step on one leaves the others as they are.
    pub fn new(shape: &[usize], lazy: bool) -> Self {
        match shape {
            [rows, row @ ..] if lazy => Self { runs: *rows, run: row.iter().product() },
            _ => Self { runs: 1, run: shape.iter().product() },
        }
    }

    pub fn shape(self) -> [usize; 2] {
        [self.runs, self.run.div_ceil(BLOCK)]
    }

    /// The number of the block that holds element `at`.
    pub fn of(self, at: usize) -> usize {
        at / self.run * self.run.div_ceil(BLOCK) + at % self.run / BLOCK
    }
}

/// One array that a parameter needs. All start as zeros.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Array {
    /// Its name.
    pub field: Field,
    /// The type of its elements.
    pub dtype: Dtype,
    /// For an array with one element for each block. The others have the parameter's shape.
    pub own_shape: Option<[usize; 2]>,
}

impl Array {
    /// Its shape, given the parameter's.
    #[inline(always)]
    pub fn shape<'a>(&'a self, param: &'a [usize]) -> &'a [usize] {
        self.own_shape.as_ref().map_or(param, |shape| shape)
    }

    /// Whether a step can use `given` as this array, for a parameter of this shape.
    #[inline(always)]
    pub fn admits(&self, given: &Shaped, param: &[usize]) -> bool {
        given.view.dtype == self.dtype
            && same_shape(given.shape, self.shape(param))
            && (self.own_shape.is_none() || given.view.is_dense())
    }

    /// Refuses `given` unless it has this array's shape and holds the same kind of number.
    pub(super) fn check_saved(&self, given: &Shaped, param: &[usize]) -> Result<()> {
        let (name, dtype) = (self.field.name(), given.view.dtype);
        ensure!(
            given.shape == self.shape(param),
            "the parameter has shape {} but its {name} has shape {}",
            shape_text(param),
            shape_text(given.shape)
        );
        ensure!(
            dtype == self.dtype || dtype.is_float() && self.dtype.is_float(),
            "{name} is {}, not {}",
            dtype.name(),
            self.dtype.name()
        );
        Ok(())
    }
}

/// Everything that decides which arrays a parameter's state has, apart from its shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    /// The parameter's type.
    pub dtype: Dtype,
    /// The moments' format.
    pub moments: Moments,
    /// Whether the largest second moment is kept too.
    pub amsgrad: bool,
    /// Whether a sparse gradient changes only the rows that it names.
    pub lazy: bool,
}

/// A state's arrays: two for the moments, then AMSGrad's, then the master value's.
pub(super) type Places<T> = [Option<T>; 4];

/// Gives the kernel for a type of parameter.
type Kernels = fn(Dtype) -> Kernel;

/// With `RESIDUAL`, half-precision parameters keep 16 bits of their master value and not all 32.
fn kernel_for<M: MomentFormat, const RESIDUAL: bool>(dtype: Dtype) -> Kernel {
    match dtype {
        Dtype::F64 => update::<FullValues<f64>, M>,
        Dtype::Bf16 => update::<Mastered<Bf16, RESIDUAL>, M>,
        Dtype::F16 => update::<Mastered<F16, RESIDUAL>, M>,
        _ => update::<FullValues<f32>, M>,
    }
}

impl Layout {
    /// The arrays that a parameter of this shape needs.
    pub fn arrays(self, shape: &[usize]) -> impl Iterator<Item = Array> + use<> {
        self.describe(shape).0.into_iter().flatten()
    }

    /// Whether an array of this name, put beside the layout's own, is meant to take their place.
    pub fn yields_to(self, field: Field) -> bool {
        match field {
            Field::First | Field::Second => self.moments == Moments::Bytes,
            Field::Residual => self.moments == Moments::Full,
            _ => false,
        }
    }

    #[inline(always)]
    pub(super) fn describe(self, shape: &[usize]) -> (Places<Array>, Kernel) {
        let (real, each) =
            (self.dtype.arithmetic(), |field, dtype| Array { field, dtype, own_shape: None });
        let plain = |dtype| [each(Field::First, dtype), each(Field::Second, dtype)];
        let coded = || {
            let own_shape = Some(Blocks::new(shape, self.lazy).shape());
            [each(Field::Codes, Dtype::I16), Array { own_shape, ..each(Field::Grids, Dtype::I32) }]
        };
        let (whole, residual) = (each(Field::Master, real), each(Field::Residual, Dtype::I16));
        let ([first, second], master, kernels): (_, _, Kernels) = match self.moments {
            Moments::Full => (plain(real), whole, kernel_for::<FullMoments, false>),
            Moments::Bf16 => (plain(Dtype::Bf16), residual, kernel_for::<Bf16Moments, true>),
            Moments::Bytes => (coded(), residual, kernel_for::<ByteMoments, true>),
        };
        let peak = self.amsgrad.then_some(each(Field::Peak, real));
        let places = [Some(first), Some(second), peak, self.dtype.is_half().then_some(master)];
        (places, kernels(self.dtype))
    }
}
