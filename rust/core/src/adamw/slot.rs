//! One parameter's part in a step: brings any memory layout and any gradient to the kernel.

use std::ops::Range;
use std::ptr::null_mut;

use super::gradients::{self, Gradient, Rows};
use super::kernel::{Kernel, Run, Update};
use super::norm;
use super::rule::Rule;
use super::settings::Settings;
use super::stage::{BLOCK, PIECE, Stage, blocks};
use super::state::{Array, Blocks, Layout, Places};
use super::view::{Dtype, Shaped, View};
use crate::error::ensure;
use crate::runtime::lanes::Real;
use crate::runtime::memory::{self, CACHE_LINE};
use crate::{Error, Result};

/// A parameter that takes part in a step.
pub struct Entry<'a> {
    /// The caller's number for it, for error messages.
    pub id: usize,
    /// Its values, which the step changes.
    pub param: Shaped<'a>,
    /// Its gradient, which is only read.
    pub grad: Gradient<'a>,
    /// What its state is made of.
    pub layout: Layout,
    /// The rule that it follows.
    pub rule: Rule,
    /// The hyperparameters, with any schedule applied.
    pub settings: Settings,
    /// The number of this update, from 1.
    pub count: u64,
}

/// An entry that has been checked, with its state.
pub(super) struct Slot {
    pub id: usize,
    pub param: View,
    /// With `rows`, the values for those.
    pub grad: View,
    rows: Option<Box<Rows>>,
    lazy: bool,
    pub state: Places<View>,
    /// For a format whose second array has one element for each block.
    blocks: Option<Blocks>,
    kernel: Kernel,
    pub rule: Rule,
    pub settings: Settings,
    pub count: u64,
}

/// How many rows ahead a lazy step asks for memory, and for how many values of each.
const PREFETCH: (usize, usize) = (4, 128);

#[inline(always)]
fn fetch<'a>(
    array: Option<Array>,
    shape: &[usize],
    state: &mut impl FnMut(Array) -> Result<Shaped<'a>>,
) -> Result<Option<View>> {
    let Some(array) = array else { return Ok(None) };
    let given = state(array)?;
    ensure!(array.admits(&given, shape), "its {} does not fit it", array.field.name());
    Ok(Some(given.view))
}

impl Slot {
    #[inline(always)]
    pub fn new<'a>(
        entry: Entry,
        mut state: impl FnMut(Array) -> Result<Shaped<'a>>,
    ) -> Result<Self> {
        let Entry {
            id, param: Shaped { view: param, shape }, layout, rule, settings, count, ..
        } = entry;
        assert_eq!((param.len, param.dtype), (shape.iter().product(), layout.dtype));
        let (grad, rows) = entry.grad.checked(shape)?;
        let (ours, theirs) = (param.dtype, grad.dtype);
        if !ours.is_float() {
            return Err(Error::Type(format!("cannot optimize {} values", ours.name())));
        }
        if theirs != ours && theirs != ours.arithmetic() {
            let (ours, theirs) = (ours.name(), theirs.name());
            return Err(Error::Type(format!(
                "the gradient is {theirs} but the parameter is {ours}"
            )));
        }
        let ([first, second, peak, master], kernel) = layout.describe(shape);
        let blocks =
            second.and_then(|array| array.own_shape).map(|_| Blocks::new(shape, layout.lazy));
        // Spelt out, so that the views stay in registers: this runs for each tensor of each step.
        let views = [
            fetch(first, shape, &mut state)?,
            fetch(second, shape, &mut state)?,
            fetch(peak, shape, &mut state)?,
            fetch(master, shape, &mut state)?,
        ];
        if let (Some(blocks), Some(rows), true) = (blocks, &rows, layout.lazy) {
            ensure!(rows.width == blocks.run, "these moments need a gradient of whole rows");
        }
        let lazy = layout.lazy;
        Ok(Self {
            id,
            param,
            grad,
            rows,
            lazy,
            state: views,
            blocks,
            kernel,
            rule,
            settings,
            count,
        })
    }

    fn state(&self) -> impl Iterator<Item = &View> {
        self.state.iter().flatten()
    }

    /// Sorts out a sparse gradient's rows. It must come before anything reads the gradient.
    ///
    /// Unless a norm is to be taken, a lazy update adds up each short row as it comes to it, in the
    /// time that it would otherwise spend waiting for memory.
    ///
    /// # Safety
    /// The gradient must be live. Call it once.
    pub unsafe fn prepare_rows(&mut self, for_norm: bool) -> Result<()> {
        if let Some(rows) = &mut self.rows {
            // SAFETY: the caller's promise.
            unsafe {
                rows.sort()?;
                if for_norm || !self.lazy || rows.width > BLOCK {
                    self.grad = rows.add_up(&self.grad)?;
                }
            }
        }
        Ok(())
    }

    /// The rows of a sparse gradient that stands for its dense form.
    fn rows_to_spread(&self) -> Option<&Rows> {
        self.rows.as_deref().filter(|_| !self.lazy)
    }

    /// How many values the step changes. The ranges below count those.
    pub fn len(&self) -> usize {
        let named = self.rows.as_deref().filter(|_| self.lazy);
        named.map_or(self.param.len, |rows| rows.named.len() * rows.width)
    }

    /// When every array has the same dense layout (channels-last, say), walks them in memory order.
    /// The update is elementwise, so its bits do not change; the norm's and a block's would.
    pub fn use_memory_order(&mut self) {
        if self.param.is_dense() || self.blocks.is_some() || self.rows.is_some() {
            return;
        }
        let agrees = |view: &View| view.is_permuted_dense() && view.is_laid_out_like(&self.param);
        if [&self.param, &self.grad].into_iter().chain(self.state()).all(agrees) {
            let state = self.state.iter_mut().flatten();
            for view in [&mut self.param, &mut self.grad].into_iter().chain(state) {
                view.axes = Box::default();
            }
        }
    }

    /// For at most a piece of the gradient.
    ///
    /// # Safety
    /// The gradient must be live, with its rows prepared for a norm.
    pub unsafe fn sum_of_squares(&self, range: &Range<usize>) -> f64 {
        // SAFETY: the caller's promise; `new` checked the type.
        unsafe {
            match self.rows_to_spread() {
                None => norm::sum_of_squares(&self.grad, range),
                Some(rows) => rows.with_piece(&self.grad, range, |piece| {
                    piece.map_or(0.0, |piece| norm::sum_of_squares(piece, &(0..piece.len)))
                }),
            }
        }
    }

    /// The first element whose gradient is NaN or infinite, and that gradient.
    ///
    /// # Safety
    /// As for `sum_of_squares`.
    pub unsafe fn first_not_finite(&self) -> Option<(usize, f64)> {
        // SAFETY: the caller's promise.
        let (at, value) = unsafe { norm::first_not_finite(&self.grad) }?;
        let place = |rows: &Rows| rows.named[at / rows.width] * rows.width + at % rows.width;
        Some((self.rows.as_deref().map_or(at, place), value))
    }

    /// Updates the values of `range`, which starts on a block. With `saturate`, gradients whose square
    /// would overflow count as the largest whose square does not.
    ///
    /// # Safety
    /// Every view must be live, with the gradient's rows prepared. Calls at the same time must have
    /// ranges that do not meet.
    pub unsafe fn update(&self, range: Range<usize>, update: &Update, saturate: bool) {
        let mut arrays = [&self.param, &self.grad].into_iter().chain(self.state());
        let is_direct = !saturate && arrays.all(View::is_dense);
        // SAFETY: the caller's promise. Below, each stretch lies within the parameter and starts on
        // a block, and its gradient is as long.
        let stretch = |range: Range<usize>, grad: &View, grad_start: usize| unsafe {
            if is_direct {
                (self.kernel)(update, &self.run_in_place(&range, grad, grad_start));
            } else {
                self.update_staged(range, grad, grad_start, update, saturate);
            }
        };
        // A row belongs to the range that holds its first value.
        let rows_of = |width: usize| range.start.div_ceil(width)..range.end.div_ceil(width);
        match (self.rows.as_deref(), self.blocks) {
            (Some(rows @ Rows { named, width, .. }), _) if self.lazy => {
                for number in rows_of(*width) {
                    if let Some(row) = named.get(number + PREFETCH.0).filter(|_| is_direct) {
                        self.prefetch(row * width, PREFETCH.1.min(*width));
                    }
                    let start = named[number] * width;
                    let work = |grad: &View, from| stretch(start..start + width, grad, from);
                    if rows.is_added_up() {
                        work(&self.grad, number * width);
                    } else {
                        // SAFETY: the caller's promise.
                        unsafe { rows.with_sum(&self.grad, number, work) };
                    }
                }
            }
            (Some(rows), _) => {
                let zeros = gradients::zeros(self.grad.dtype);
                for piece in blocks(range, PIECE) {
                    let work =
                        |grad: Option<&View>| stretch(piece.clone(), grad.unwrap_or(&zeros), 0);
                    // SAFETY: the caller's promise.
                    unsafe { rows.with_piece(&self.grad, &piece, work) };
                }
            }
            (None, Some(Blocks { run, .. })) if self.lazy => {
                rows_of(run)
                    .for_each(|row| stretch(row * run..(row + 1) * run, &self.grad, row * run));
            }
            (None, _) => stretch(range.clone(), &self.grad, range.start),
        }
    }

    /// The elements of a place's array that the values of `range` use.
    #[inline(always)]
    fn part(&self, place: usize, range: &Range<usize>) -> Range<usize> {
        match self.blocks {
            Some(blocks) if place == 1 => blocks.of(range.start)..blocks.of(range.end - 1) + 1,
            _ => range.clone(),
        }
    }

    #[inline(always)]
    fn prefetch(&self, start: usize, len: usize) {
        for view in [&self.param].into_iter().chain(self.state()) {
            if view.len == self.param.len {
                let (first, bytes) = (view.address(start), len * view.dtype.size());
                let lead = first.addr() % CACHE_LINE;
                for line in (0..lead + bytes).step_by(CACHE_LINE) {
                    memory::prefetch(first.wrapping_add(line).wrapping_sub(lead));
                }
            }
        }
    }

    /// For dense views.
    #[inline(always)]
    fn run_in_place(&self, range: &Range<usize>, grad: &View, grad_start: usize) -> Run {
        let state = std::array::from_fn(|place| {
            let address = |view: &View| view.address(self.part(place, range).start);
            self.state[place].as_ref().map_or(null_mut(), address)
        });
        let (param, is_grad_half) = (self.param.address(range.start), grad.dtype.is_half());
        Run { len: range.len(), param, grad: grad.address(grad_start), is_grad_half, state }
    }

    /// Gathers one block at a time, updates it and writes it back.
    ///
    /// # Safety
    /// As for `update`.
    #[inline(never)]
    unsafe fn update_staged(
        &self,
        all: Range<usize>,
        grad: &View,
        grad_start: usize,
        update: &Update,
        saturate: bool,
    ) {
        let [param_stage, grad_stage] = &mut [<Stage>::new(), Stage::new()];
        let state_stages: &mut [Stage; 4] = &mut std::array::from_fn(|_| Stage::new());
        for range in blocks(all.clone(), BLOCK) {
            let (len, from) = (range.len(), grad_start + (range.start - all.start));
            let (grad_range, scale) = (&(from..from + len), update.coefficients.gradient_scale);
            // SAFETY: the caller's promise; `new` checked the types and lengths.
            unsafe {
                let values = match grad.dtype {
                    _ if !saturate => grad.open(grad_range, grad_stage),
                    Dtype::F64 => saturated::<f64>(grad, grad_range, scale, grad_stage),
                    _ => saturated::<f32>(grad, grad_range, scale, grad_stage),
                };
                let state = std::array::from_fn(|place| {
                    let open = |view: &View| {
                        view.open(&self.part(place, &range), &mut state_stages[place])
                    };
                    self.state[place].as_ref().map_or(null_mut(), open)
                });
                let (param, is_grad_half) =
                    (self.param.open(&range, param_stage), grad.dtype.is_half() && !saturate);
                (self.kernel)(update, &Run { len, param, grad: values, is_grad_half, state });
                self.param.close(&range, param);
                for (view, staged) in self.state.iter().zip(state) {
                    // An array of blocks is dense, so there is nothing to write back to it.
                    view.iter().for_each(|view| view.close(&range, staged));
                }
            }
        }
    }
}

/// A block of the gradient as `R`, limited so that its square is finite after scaling.
///
/// # Safety
/// As for [`View::read`].
#[cold]
unsafe fn saturated<R: Real>(
    grad: &View,
    range: &Range<usize>,
    scale: f64,
    stage: &mut Stage,
) -> *mut u8 {
    let limit = R::max_value().sqrt() / (R::round_from(scale).abs() * R::round_from(2.0));
    let limited = stage.zeros::<R>(range.len());
    // SAFETY: the caller's promise.
    unsafe { grad.read(range, |values| limited.copy_from_slice(values)) };
    limited.iter_mut().for_each(|value| *value = value.min(limit).max(-limit));
    limited.as_mut_ptr().cast()
}
