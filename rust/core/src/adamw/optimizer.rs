//! AdamW with state of its own.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{
    Dtype, Guards, Moments, Overrides, Plan, Schedule, Settings, Slot, StateField, View, shape_text,
};
use crate::Result;
use crate::error::ensure;
use crate::runtime::memory::{Aligned, CACHE_LINE};

/// What the optimizer knows of a parameter between steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    pub name: Option<String>,
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    pub group: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub overrides: Overrides,
    pub amsgrad: bool,
    pub moments: Moments,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Options {
    pub settings: Settings,
    pub groups: Vec<Group>,
    pub schedule: Schedule,
    pub max_grad_norm: Option<f64>,
    pub check_finite: bool,
}

impl Options {
    /// One group, full moments, no schedule and no clipping.
    pub fn new(settings: Settings) -> Self {
        let group =
            Group { overrides: Overrides::default(), amsgrad: false, moments: Moments::Full };
        Self {
            settings,
            groups: vec![group],
            schedule: Schedule::default(),
            max_grad_norm: None,
            check_finite: true,
        }
    }

    fn guards(&self) -> Guards {
        Guards {
            check_finite: self.check_finite,
            max_grad_norm: self.max_grad_norm,
            known_norm: None,
        }
    }

    /// Also turns an infinite `max_grad_norm`, which JSON cannot hold, into the largest finite one.
    pub(super) fn validated(mut self) -> Result<Self> {
        self.settings.validate()?;
        self.groups
            .iter()
            .try_for_each(|group| group.overrides.apply(&self.settings).validate())?;
        self.schedule.validate()?;
        self.schedule.factor(0)?;
        self.guards().validate()?;
        self.max_grad_norm = self.max_grad_norm.map(|limit| limit.min(f64::MAX));
        Ok(self)
    }
}

/// Where one array of state lies in the arena.
pub(super) struct StateArray {
    pub field: StateField,
    pub bytes: Range<usize>,
}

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
    plan: Plan,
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
            let (group, len) = (&options.groups[parameter.group], parameter.shape.iter().product());
            let place = |field: StateField| {
                let len = field.own_shape(len).map_or(len, |shape| shape[0] * shape[1]);
                let size = len * field.dtype(parameter.dtype).size();
                // Arrays a power of two apart compete for the same cache sets and memory banks.
                let stagger = match size {
                    ..4096 => 0,
                    4096..0x40_0000 => 5 * CACHE_LINE,
                    _ => 4113 * CACHE_LINE,
                };
                let start = end.next_multiple_of(CACHE_LINE)
                    + if size.is_multiple_of(2048) { stagger } else { 0 };
                end = start + size;
                StateArray { field, bytes: start..end }
            };
            arrays.push(
                StateField::needed(parameter.dtype, group.moments, group.amsgrad)
                    .map(place)
                    .collect(),
            );
        }
        let (counts, arena) = (vec![0; parameters.len()], Aligned::zeroed(end)?);
        Ok(Self { parameters, options, steps: 0, counts, arrays, arena, plan: Plan::default() })
    }

    /// For [`step_slices`](Self::step_slices) on f32 slices of these lengths.
    pub fn for_slices(lengths: &[usize], options: Options) -> Result<Self> {
        let parameter =
            |&len| Parameter { name: None, shape: vec![len], dtype: Dtype::F32, group: 0 };
        Self::new(lengths.iter().map(parameter).collect(), options)
    }

    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// How error messages name a parameter.
    pub fn label(&self, index: usize) -> String {
        label(&self.parameters, index)
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn steps(&self) -> u64 {
        self.steps
    }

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
                format!("moments={}, amsgrad={}", group.moments.name(), group.amsgrad)
            };
            options.groups.iter().map(describe).collect()
        };
        let (ours, theirs) = (layout(&self.options), layout(&options));
        ensure!(ours == theirs, "the groups have {theirs:?}, but this optimizer's have {ours:?}");
        options.validated()
    }

    /// Starts a step. Add each parameter that has a gradient with [`add`](Self::add).
    pub fn begin(&mut self) {
        self.plan.slots.clear();
    }

    /// Adds parameter `index`, after any with a lower number. Each view comes with its shape.
    #[inline]
    pub fn add(
        &mut self,
        index: usize,
        param: (View, &[usize]),
        grad: (View, &[usize]),
    ) -> Result<()> {
        assert!(self.plan.slots.last().is_none_or(|slot| slot.id < index));
        let Parameter { shape, dtype, group, .. } = &self.parameters[index];
        let name = || label(&self.parameters, index);
        ensure!(
            param.1 == shape && param.0.dtype == *dtype,
            "{} has changed shape or type since the optimizer was made",
            name()
        );
        ensure!(
            grad.1 == shape,
            "{} has shape {} but its gradient has shape {}",
            name(),
            shape_text(shape),
            shape_text(grad.1)
        );
        let group = &self.options.groups[*group];
        let mut settings = group.overrides.apply(&self.options.settings);
        settings.learning_rate *= self.options.schedule.factor(self.steps)?;
        let (arena, arrays) = (self.arena.as_mut_ptr(), &self.arrays[index]);
        let state = |field: StateField| {
            let bytes =
                &arrays.iter().find(|array| array.field == field).expect("laid out in new").bytes;
            let dtype = field.dtype(*dtype);
            Ok(View::dense(
                arena.wrapping_add(bytes.start),
                dtype,
                bytes.len() >> dtype.size().ilog2(),
            ))
        };
        let step = self.counts[index].saturating_add(1);
        let slot = Slot::new(
            index,
            (param.0, grad.0),
            (group.moments, group.amsgrad),
            (settings, step),
            state,
        );
        self.plan.slots.push(slot.map_err(|error| error.within(name()))?);
        Ok(())
    }

    /// See [`Plan::is_long`].
    pub fn is_long(&self) -> bool {
        self.plan.is_long()
    }

    /// Updates what was added, or fails having changed nothing. Returns the norm when clipping.
    ///
    /// # Safety
    /// The views added since [`begin`](Self::begin) must be live, and the parameters writable.
    pub unsafe fn finish(&mut self) -> Result<Option<f64>> {
        let name = |index| label(&self.parameters, index);
        self.plan.check_slots(false, &name)?;
        // SAFETY: the caller's promise and the check above; the state's arrays are disjoint and private.
        let norm = unsafe { self.plan.run(self.options.guards(), &name) }?;
        for slot in &self.plan.slots {
            self.counts[slot.id] = slot.step;
        }
        self.steps = self.steps.saturating_add(1);
        Ok(norm)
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
        self.begin();
        for (index, (param, grad)) in params.iter_mut().zip(grads).enumerate() {
            let param_view = View::dense(param.as_mut_ptr().cast(), Dtype::F32, param.len());
            let grad_view = View::dense(grad.as_ptr().cast_mut().cast(), Dtype::F32, grad.len());
            self.add(index, (param_view, &[param.len()]), (grad_view, &[grad.len()]))?;
        }
        // SAFETY: the slices are borrowed for this whole call, the parameters mutably.
        unsafe { self.finish() }
    }
}
