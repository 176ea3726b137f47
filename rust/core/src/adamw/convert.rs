//! Fills a parameter's state from saved arrays of any format or version.

use std::ops::Range;

use super::elements::{get, put};
use super::formats::bytes::ByteMoments;
use super::formats::bytes_v1;
use super::formats::dither::Dither;
use super::formats::format::{MomentFormat, ValueFormat};
use super::formats::master::{Bf16, F16, Mastered, residual};
use super::rule::Pair;
use super::stage::{BLOCK, PIECE, Stage, blocks};
use super::state::{Array, Blocks, Field, Layout, Moments};
use super::view::{Dtype, Shaped, View};
use crate::Result;
use crate::error::invalid;
use crate::runtime::lanes::Portable;
use crate::runtime::parallel;

/// Where the values of one array come from.
#[derive(Clone)]
enum Source {
    Zeros,
    Plain(View),
    /// The first or the second moment.
    Coded {
        codes: View,
        grids: View,
        blocks: Blocks,
        is_first: bool,
    },
    CodedV1 {
        arrays: [View; 3],
        is_first: bool,
    },
    /// The residuals of these master values.
    Residuals(View, Dtype),
}

/// Saved arrays that have been checked against a parameter, ready to be written in its layout.
///
/// `exp_avg` and `exp_avg_sq` win over coded moments beside them, and a residual wins over a master
/// value. It takes the parameter to make a residual whole, which is for [`join_master`] to do.
pub struct Conversion {
    /// Each array of the layout that is filled value by value.
    plain: Vec<(Field, Source)>,
    /// Moments to code, where the saved ones cannot be copied.
    to_code: Option<(Pair<Source>, Blocks)>,
    lacking: Option<Field>,
    residual: Option<View>,
}

impl Conversion {
    /// For a state that starts now.
    pub fn zeros(layout: Layout, shape: &[usize]) -> Self {
        let plain = layout.arrays(shape).map(|array| (array.field, Source::Zeros)).collect();
        Self { plain, to_code: None, lacking: None, residual: None }
    }

    /// Refuses arrays that are not the state of a parameter of this shape.
    pub fn new<'a>(
        layout: Layout,
        shape: &[usize],
        saved: impl Fn(Field) -> Result<Option<Shaped<'a>>>,
    ) -> Result<Self> {
        let find = |field, dtype, own_shape| {
            let Some(given) = saved(field)? else { return Ok(None) };
            Array { field, dtype, own_shape }.check_saved(&given, shape).map(|()| Some(given.view))
        };
        let missing = |field: Field| invalid!("{} is missing", field.name());
        let need =
            |field, dtype, own_shape| find(field, dtype, own_shape)?.ok_or_else(|| missing(field));
        let moment = |field: Field| -> Result<Source> {
            let is_first = field == Field::First;
            if let Some(view) = find(field, Dtype::F32, None)? {
                Ok(Source::Plain(view))
            } else if let Some(codes) = find(Field::Codes, Dtype::I16, None)? {
                let whole = Blocks::new(shape, false);
                let is_by_row =
                    saved(Field::Grids)?.is_some_and(|grids| grids.shape != whole.shape());
                let blocks = Blocks::new(shape, is_by_row);
                let grids = need(Field::Grids, Dtype::I32, Some(blocks.shape()))?;
                Ok(Source::Coded { codes, grids, blocks, is_first })
            } else if let Some(first) = find(Field::FirstCodesV1, Dtype::I8, None)? {
                let second = need(Field::SecondCodesV1, Dtype::U8, None)?;
                let scales =
                    need(Field::ScalesV1, Dtype::F32, Some([first.len.div_ceil(BLOCK), 3]))?;
                Ok(Source::CodedV1 { arrays: [first, second, scales], is_first })
            } else {
                Err(missing(field))
            }
        };
        let (first, second) = (moment(Field::First)?, moment(Field::Second)?);
        let ours = Blocks::new(shape, layout.lazy);
        let (mut plain, to_code) = match (layout.moments, first, second) {
            (Moments::Bytes, Source::Coded { codes, grids, blocks, .. }, Source::Coded { .. })
                if blocks == ours =>
            {
                (
                    vec![
                        (Field::Codes, Source::Plain(codes)),
                        (Field::Grids, Source::Plain(grids)),
                    ],
                    None,
                )
            }
            (Moments::Bytes, first, second) => (Vec::new(), Some((Pair { first, second }, ours))),
            (_, first, second) => (vec![(Field::First, first), (Field::Second, second)], None),
        };

        let find_intact = |field, dtype: Dtype| match saved(field)? {
            // torch's own optimizers cast all that they load to the parameter's type.
            Some(given) if given.view.dtype.is_float() && !dtype.is_float() => Ok(None),
            _ => find(field, dtype, None),
        };
        let (mut lacking, mut residual) = (None, None);
        for Array { field, dtype, .. } in layout.arrays(shape).skip(2) {
            if field == Field::Master {
                residual = find_intact(Field::Residual, Dtype::I16)?;
            }
            let source = match (field, find_intact(field, dtype)?) {
                (_, Some(view)) => Some(Source::Plain(view)),
                (Field::Residual, None) => find(Field::Master, Dtype::F32, None)?
                    .map(|master| Source::Residuals(master, layout.dtype)),
                (Field::Master, None) => saved(Field::Residual)?.map(|_| Source::Zeros),
                _ => None,
            };
            lacking = lacking.or(source.is_none().then_some(field));
            plain.push((field, source.unwrap_or(Source::Zeros)));
        }
        Ok(Self { plain, to_code, lacking, residual })
    }

    /// The saved residual, if the layout keeps a whole master value in its place.
    pub fn residual(&self) -> Option<&View> {
        self.residual.as_ref()
    }

    /// An array besides the moments that the saved state lacks, and that will start from zero.
    pub fn lacking(&self) -> Option<Field> {
        self.lacking
    }

    /// Writes every array of the layout.
    ///
    /// # Safety
    /// The saved views must be live. `target` must give each array as a live view that the layout
    /// [admits](Array::admits), which may be uninitialized and shares no memory with another.
    pub unsafe fn write(&self, target: impl Fn(Field) -> View) {
        // SAFETY: the caller's promise.
        unsafe {
            for (field, source) in &self.plain {
                fill(&target(*field), source);
            }
            if let Some((moments, blocks)) = &self.to_code {
                code(moments, *blocks, &target(Field::Codes), &target(Field::Grids));
            }
        }
    }
}

impl Source {
    /// # Safety
    /// The views must be live, and `range`, at most a block, must lie within the parameter.
    unsafe fn get(&self, range: &Range<usize>) -> [f64; BLOCK] {
        let pick =
            |pair: Pair<f32>, is_first| f64::from(if is_first { pair.first } else { pair.second });
        let each = |value: &dyn Fn(usize) -> f64| {
            std::array::from_fn(|i| if i < range.len() { value(i) } else { 0.0 })
        };
        // SAFETY: the caller's promise; `Conversion::new` checked each array's type and shape.
        unsafe {
            match self {
                Self::Zeros => [0.0; BLOCK],
                Self::Plain(view) => get(view, range),
                Self::Coded { codes, grids, blocks, is_first } => {
                    let (mut values, stages) = ([0.0; BLOCK], &mut [<Stage>::new(), Stage::new()]);
                    let mut at = range.start;
                    while at < range.end {
                        let (block, within) = (blocks.of(at), at % blocks.run);
                        let len =
                            (BLOCK - within % BLOCK).min(blocks.run - within).min(range.end - at);
                        let arrays = [
                            codes.open(&(at..at + len), &mut stages[0]),
                            grids.open(&(block..block + 1), &mut stages[1]),
                        ];
                        let format = ByteMoments::new(arrays, Dither::HALF, 0.0);
                        let grid = format.scale(0);
                        for i in 0..len {
                            let Pair { first, second } = format.load::<Portable<f32, 1>>(&grid, i);
                            let pair = Pair { first: first.0[0], second: second.0[0] };
                            values[at - range.start + i] = pick(pair, *is_first);
                        }
                        at += len;
                    }
                    values
                }
                Self::CodedV1 { arrays: [first, second, scales], is_first } => {
                    let (first, second) = (get(first, range), get(second, range));
                    let from = range.start / BLOCK;
                    let scales = get(scales, &(3 * from..3 * range.end.div_ceil(BLOCK)));
                    each(&|i| {
                        let at = 3 * ((range.start + i) / BLOCK - from);
                        let scales = std::array::from_fn(|part| scales[at + part] as f32);
                        pick(bytes_v1::decode(first[i] as i8, second[i] as u8, scales), *is_first)
                    })
                }
                Self::Residuals(masters, dtype) => get(masters, range).map(|master| {
                    let master = Portable([master as f32]);
                    let steps = match dtype {
                        Dtype::F16 => residual::<F16, _>(master),
                        _ => residual::<Bf16, _>(master),
                    };
                    f64::from(steps.0[0].to_bits() as i32)
                }),
            }
        }
    }
}

/// Writes a half-precision parameter's master values, from the parameter and its residuals.
///
/// # Safety
/// The views must be live, and nothing else may use `master` meanwhile.
pub unsafe fn join_master(param: &View, residual: &View, master: &View) {
    assert!(param.dtype.is_half() && residual.dtype == Dtype::I16);
    assert!(param.len == master.len && residual.len == master.len);
    in_parts(master.len, 4 * PIECE, |part| {
        for range in blocks(part, BLOCK) {
            let (mut values, [own, steps]) = ([0.0; BLOCK], &mut [<Stage>::new(), Stage::new()]);
            // SAFETY: the range lies within all three views, and the parts share no element.
            unsafe {
                let (own, steps) = (param.open(&range, own), residual.open(&range, steps));
                for (at, value) in values[..range.len()].iter_mut().enumerate() {
                    let whole: Portable<f32, 1> = match param.dtype {
                        Dtype::F16 => Mastered::<F16, true>::new(own, steps).load(at),
                        _ => Mastered::<Bf16, true>::new(own, steps).load(at),
                    };
                    *value = whole.0[0].into();
                }
                put(master, range, &values);
            }
        }
    });
}

/// Calls `work` on parts of `0..len` in parallel.
fn in_parts(len: usize, part: usize, work: impl Fn(Range<usize>) + Sync) {
    parallel::for_each(len.div_ceil(part), |task| work(task * part..len.min((task + 1) * part)));
}

/// # Safety
/// As for `Conversion::write`.
unsafe fn fill(target: &View, source: &Source) {
    let (size, is_packed) = (target.dtype.size(), target.is_permuted_dense());
    in_parts(target.len, 4 * PIECE, |part| {
        let (offset, bytes) = (part.start * size, part.len() * size);
        // SAFETY: the caller's promise; the parts share no element.
        unsafe {
            match source {
                Source::Zeros if is_packed => target.start.add(offset).write_bytes(0, bytes),
                Source::Plain(view)
                    if is_packed && view.dtype == target.dtype && view.axes == target.axes =>
                {
                    target.start.add(offset).copy_from(view.start.add(offset), bytes);
                }
                _ => blocks(part, BLOCK)
                    .for_each(|range| put(target, range.clone(), &source.get(&range))),
            }
        }
    });
}

/// # Safety
/// As for `Conversion::write`.
unsafe fn code(moments: &Pair<Source>, cut: Blocks, codes: &View, grids: &View) {
    let per_run = cut.shape()[1];
    in_parts(grids.len, BLOCK, |part| {
        for block in part {
            let (run, start) = (block / per_run * cut.run, block % per_run * BLOCK);
            let (range, stage) =
                (run + start..run + cut.run.min(start + BLOCK), &mut <Stage>::new());
            let staged = stage.room::<u8>(range.len());
            // SAFETY: the caller's promise; grids are dense, and no two tasks share a block.
            unsafe {
                let (mut first, mut second) =
                    (moments.first.get(&range), moments.second.get(&range));
                let word = grids.address(block);
                word.cast::<u32>().write(ByteMoments::ANY_SIZE);
                let format = ByteMoments::new([staged, word], Dither::HALF, 0.0);
                let len = range.len();
                let grid = format
                    .rescale(0, Pair { first: &mut first[..len], second: &mut second[..len] });
                for i in 0..len {
                    let pair = Pair { first: Portable([first[i]]), second: Portable([second[i]]) };
                    format.store(&grid, i, pair);
                }
                codes.scatter(&range, staged);
            }
        }
    });
}
