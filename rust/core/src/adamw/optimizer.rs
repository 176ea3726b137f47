//! AdamW with state of its own.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::gradients::Gradient;
use super::options::{Group, Options};
use super::rule::Rule;
use super::slot::Entry;
use super::state::{Array, Layout};
use super::step::Step;
use super::view::{Dtype, Shaped, View, same_shape};
use crate::Result;
use crate::error::ensure;
use crate::runtime::memory::{Aligned, CACHE_LINE};

/// What the optimizer knows of a parameter between steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    /// For matching saved state, and for error messages.
    pub name: Option<String>,
    /// The sizes of its dimensions.
    pub shape: Vec<usize>,
    /// The type of its values.
    pub dtype: Dtype,
    /// The number of its group.
    pub group: usize,
}

/// Where one array of state lies in the arena.
pub(super) struct StateArray {
    pub array: Array,
    pub bytes: Range<usize>,
}

impl StateArray {
    /// `arena` is the arena's start.
    #[inline(always)]
    pub fn view(&self, arena: *mut u8) -> View {
        let dtype = self.array.dtype;
        View::dense(
            arena.wrapping_add(self.bytes.start),
            dtype,
            self.bytes.len() >> dtype.size().ilog2(),
        )
    }
}

/// AdamW over parameters that the caller owns and hands in at each step.
///
/// ```
/// use ferrostep_core::adamw::{AdamW, Options};
/// use ferrostep_core::records::TrainingConfig;
///
/// let mut weights = [1.0_f32; 4];
/// let mut optimizer = AdamW::for_slices(&[4], Options::new((&TrainingConfig::default()).into()))?;
/// optimizer.step_slices(&mut [&mut weights], &[&[0.5; 4]])?;
/// assert!((weights[0] - 0.999).abs() < 1e-6);
/// # Ok::<(), ferrostep_core::Error>(())
/// ```
pub struct AdamW {
    pub(super) parameters: Vec<Parameter>,
    pub(super) options: Options,
    /// Calls of `step`, for the schedule.
    pub(super) steps: u64,
    /// Updates of each parameter, for its bias correction.
    pub(super) counts: Vec<u64>,
    pub(super) arrays: Vec<Vec<StateArray>>,
    /// All state in one allocation, so that small tensors share huge pages too.
    pub(super) arena: Aligned<u8>,
    /// What [`join_masters`](Self::join_masters) has to do, by parameter.
    pub(super) residuals: Vec<(usize, Vec<i16>)>,
    step: Step,
}

impl Parameter {
    /// How error messages name a parameter.
    pub fn label(name: Option<&str>, index: usize) -> String {
        name.map_or_else(|| format!("parameter {index}"), |name| format!("parameter {name:?}"))
    }
}

pub(super) fn label(parameters: &[Parameter], index: usize) -> String {
    Parameter::label(parameters[index].name.as_deref(), index)
}

impl AdamW {
    /// With zero moments.
    pub fn new(parameters: Vec<Parameter>, options: Options) -> Result<Self> {
        crate::runtime::check_environment()?;
        ensure!(!parameters.is_empty(), "there are no parameters to optimize");
        let options = options.validated()?;
        let (mut arrays, mut end) = (Vec::new(), 0_usize);
        for parameter in &parameters {
            ensure!(
                parameter.group < options.groups.len(),
                "there is no group {}",
                parameter.group
            );
            let place = |array: Array| {
                let size =
                    array.shape(&parameter.shape).iter().product::<usize>() * array.dtype.size();
                // Arrays a power of two apart compete for the same cache sets and memory banks.
                let stagger = match size {
                    ..4096 => 0,
                    4096..0x40_0000 => 5 * CACHE_LINE,
                    _ => 4113 * CACHE_LINE,
                };
                let start = end.next_multiple_of(CACHE_LINE)
                    + if size.is_multiple_of(2048) { stagger } else { 0 };
                end = start + size;
                StateArray { array, bytes: start..end }
            };
            let layout = options.groups[parameter.group].layout(parameter.dtype);
            arrays.push(layout.arrays(&parameter.shape).map(place).collect());
        }
        let (counts, arena) = (vec![0; parameters.len()], Aligned::zeroed(end)?);
        let (residuals, step) = Default::default();
        Ok(Self { parameters, options, steps: 0, counts, arrays, arena, residuals, step })
    }

    /// For [`step_slices`](Self::step_slices) on f32 slices of these lengths.
    pub fn for_slices(lengths: &[usize], options: Options) -> Result<Self> {
        let parameter =
            |&len| Parameter { name: None, shape: vec![len], dtype: Dtype::F32, group: 0 };
        Self::new(lengths.iter().map(parameter).collect(), options)
    }

    /// In the order that they were given.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// As they are now.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// How many steps have been taken or skipped.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The memory that the state takes.
    pub fn state_bytes(&self) -> usize {
        self.arrays.iter().flatten().map(|array| array.bytes.len()).sum()
    }

    /// Changes the options from the next step on, in anything that leaves the state's layout alone.
    pub fn set_options(&mut self, options: Options) -> Result<()> {
        self.options = self.compatible(options)?;
        Ok(())
    }

    pub(super) fn compatible(&self, options: Options) -> Result<Options> {
        let layout = |options: &Options| -> Vec<_> {
            let describe = |group: &Group| {
                let Group { moments, amsgrad, lazy, .. } = group;
                format!("moments={}, amsgrad={amsgrad}, lazy={lazy}", moments.name())
            };
            options.groups.iter().map(describe).collect()
        };
        let (ours, theirs) = (layout(&self.options), layout(&options));
        ensure!(ours == theirs, "the groups have {theirs:?}, but this optimizer's have {ours:?}");
        options.validated()
    }

    pub(super) fn layout(&self, parameter: &Parameter) -> Layout {
        self.options.groups[parameter.group].layout(parameter.dtype)
    }

    /// Starts a step, to which each parameter that has a gradient is then added.
    pub fn begin(&mut self, rule: Rule) -> Result<Stepping<'_>> {
        self.step.clear();
        let rate_factor = self.options.schedule.factor(self.steps)?;
        Ok(Stepping { arena: self.arena.as_mut_ptr(), rule, rate_factor, next: 0, optimizer: self })
    }

    /// Moves the schedule on, and nothing else.
    pub fn skip_step(&mut self) {
        self.steps = self.steps.saturating_add(1);
    }

    /// One step on plain slices.
    pub fn step_slices(
        &mut self,
        params: &mut [&mut [f32]],
        grads: &[&[f32]],
    ) -> Result<Option<f64>> {
        let count = self.parameters.len();
        ensure!(
            params.len() == count && grads.len() == count,
            "expected {count} parameters and gradients"
        );
        let mut step = self.begin(Rule::AdamW)?;
        for (index, (param, grad)) in params.iter_mut().zip(grads).enumerate() {
            let shapes = ([param.len()], [grad.len()]);
            let param = View::dense(param.as_mut_ptr().cast(), Dtype::F32, param.len());
            let grad = View::dense(grad.as_ptr().cast_mut().cast(), Dtype::F32, grad.len());
            let grad = Gradient::Dense(Shaped { view: grad, shape: &shapes.1 });
            step.add(index, Shaped { view: param, shape: &shapes.0 }, grad)?;
        }
        // SAFETY: the slices are borrowed for this whole call, the parameters mutably.
        unsafe { step.finish() }
    }
}

/// A step of an [`AdamW`] that is being put together.
pub struct Stepping<'a> {
    optimizer: &'a mut AdamW,
    /// Taken once: borrowing the arena anew would invalidate the views of earlier parameters.
    arena: *mut u8,
    rule: Rule,
    rate_factor: f64,
    next: usize,
}

// SAFETY: the pointer is into the optimizer, which is borrowed exclusively and may be sent.
unsafe impl Send for Stepping<'_> {}

impl Stepping<'_> {
    /// How error messages name a parameter.
    pub fn label(&self, index: usize) -> String {
        label(&self.optimizer.parameters, index)
    }

    /// Adds parameter `index`, after any with a lower number.
    #[inline(always)]
    pub fn add(&mut self, index: usize, param: Shaped, grad: Gradient) -> Result<()> {
        assert!(index >= std::mem::replace(&mut self.next, index + 1));
        let AdamW { parameters, options, counts, arrays, step, .. } = &mut *self.optimizer;
        let Parameter { shape, dtype, group, .. } = &parameters[index];
        ensure!(
            same_shape(param.shape, shape) && param.view.dtype == *dtype,
            "{} has changed shape or type since the optimizer was made",
            label(parameters, index)
        );
        let group = &options.groups[*group];
        let mut settings = group.overrides.apply(&options.settings);
        settings.learning_rate *= self.rate_factor;
        let (layout, count) = (group.layout(*dtype), counts[index].saturating_add(1));
        let entry = Entry { id: index, param, grad, layout, rule: self.rule, settings, count };
        let mut laid_out = arrays[index].iter();
        let state = |_| {
            let next = laid_out.next().expect("laid out in the same order");
            Ok(Shaped { view: next.view(self.arena), shape: next.array.shape(shape) })
        };
        step.add(entry, state).map_err(|error| error.within(label(parameters, index)))
    }

    /// See [`Step::is_long`].
    pub fn is_long(&self) -> bool {
        self.optimizer.step.is_long()
    }

    /// Updates what was added, or fails having changed nothing. Returns the norm when clipping.
    ///
    /// # Safety
    /// The views that were added must be live, and the parameters writable.
    pub unsafe fn finish(self) -> Result<Option<f64>> {
        let AdamW { parameters, options, steps, counts, step, .. } = self.optimizer;
        let name = |index| label(parameters, index);
        step.check_overlap(false, &name)?;
        // SAFETY: the caller's promise and the check above; the state's arrays are disjoint and private.
        let norm = unsafe { step.run(options.guards(), &name) }?;
        step.counts().for_each(|(index, count)| counts[index] = count);
        step.clear();
        *steps = steps.saturating_add(1);
        Ok(norm)
    }
}
