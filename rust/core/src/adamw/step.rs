//! One step over many tensors: check everything, then update everything.

use super::formats::dither::Dither;
use super::kernel::Update;
use super::norm;
use super::overlap::Span;
use super::rule::Coefficients;
use super::slot::{Entry, Slot};
use super::state::Array;
use super::tasks::{PARALLEL_FROM, Tasks};
use super::view::{Dtype, Shaped, View};
use crate::error::{ensure, invalid};
use crate::{Error, Result};

/// Gives the name by which errors call the parameter with this id.
type Name<'a> = &'a dyn Fn(usize) -> String;

/// What a step does about its gradients before it writes.
#[derive(Clone, Copy, Debug)]
pub struct Guards {
    /// Refuse NaN and infinity.
    pub check_finite: bool,
    /// Scale the gradients down to this joint norm.
    pub max_grad_norm: Option<f64>,
    /// The norm to clip by, when this step sees only some of the gradients.
    pub known_norm: Option<f64>,
    /// The factor by which the gradients, and `known_norm`, are too large.
    pub loss_scale: f64,
}

impl Guards {
    /// Refuses a limit that makes no sense.
    pub fn validate(&self) -> Result<()> {
        if let Some(limit) = self.max_grad_norm {
            ensure!(limit > 0.0, "max_grad_norm must be above 0, got {limit}");
        }
        Ok(())
    }

    fn need_norm(&self) -> bool {
        self.known_norm.is_none() && (self.check_finite || self.max_grad_norm.is_some())
    }

    /// The factor that clips gradients of this joint norm.
    pub fn scale(&self, norm: Option<f64>) -> f64 {
        match (self.max_grad_norm, norm) {
            (Some(limit), Some(norm)) if norm > limit || norm.is_nan() => limit / norm,
            _ => 1.0,
        }
    }
}

/// The tensors of one step. Reusing it reuses its memory.
#[derive(Default)]
pub struct Step {
    slots: Vec<Slot>,
    tasks: Tasks,
    spans: Vec<Span<(u32, u8)>>,
    updates: Vec<Update>,
}

impl Step {
    /// Forgets what was added.
    pub fn clear(&mut self) {
        self.slots.clear();
    }

    /// Adds a parameter. `state` is asked for each of its layout's arrays, in order.
    #[inline(always)]
    pub fn add<'a>(
        &mut self,
        entry: Entry,
        state: impl FnMut(Array) -> Result<Shaped<'a>>,
    ) -> Result<()> {
        self.slots.push(Slot::new(entry, state)?);
        Ok(())
    }

    /// The id of each entry, and its count.
    pub fn counts(&self) -> impl Iterator<Item = (usize, u64)> {
        self.slots.iter().map(|slot| (slot.id, slot.count))
    }

    /// Whether the step is long enough to be shared among threads.
    pub fn is_long(&self) -> bool {
        self.slots.iter().map(|slot| slot.len().max(slot.grad.len)).sum::<usize>() >= PARALLEL_FROM
    }

    /// The sum of the squares of all the elements.
    ///
    /// # Safety
    /// The views must be live.
    pub unsafe fn sum_of_squares(views: &[View]) -> Result<f64> {
        ensure!(views.iter().all(|view| view.dtype.is_float()), "gradients must be floating-point");
        let mut tasks = Tasks::default();
        tasks.cut(views.iter().map(|view| view.len));
        // SAFETY: the caller's promise, and the check above.
        Ok(tasks.sum(|index, range| unsafe { norm::sum_of_squares(&views[index], range) }))
    }

    /// Refuses parameters that share memory.
    pub fn check_apart(params: &[View], name: Name) -> Result<()> {
        let mut spans =
            params.iter().enumerate().map(|(id, view)| Span::of(view, true, id)).collect();
        match Span::find_clash(&mut spans, |id| &params[id]) {
            Some((a, b)) => Err(clash(name(a), name(b))),
            None => Ok(()),
        }
    }

    /// Refuses written arrays that share memory with any other. `with_state` includes the state.
    pub fn check_overlap(&mut self, with_state: bool, name: Name) -> Result<()> {
        const GRADIENT: u8 = 1;
        let slots = &self.slots;
        let find = |(index, role): (u32, u8)| match (&slots[index as usize], role) {
            (slot, 0) => Some(&slot.param),
            (slot, GRADIENT) => Some(&slot.grad),
            (slot, _) => slot.state[usize::from(role - 2)].as_ref(),
        };
        self.spans.clear();
        // One role at a time, since arrays that were made together tend to lie in order.
        for role in 0..if with_state { 6 } else { 2 } {
            let span =
                |index| Some(Span::of(find((index, role))?, role != GRADIENT, (index, role)));
            self.spans.extend((0..slots.len() as u32).filter_map(span));
        }
        let view = |key| find(key).expect("listed above");
        let describe = |(index, role): (u32, u8)| {
            let part = ["", "the gradient of ", "the state of "][usize::from(role).min(2)];
            format!("{part}{}", name(slots[index as usize].id))
        };
        match Span::find_clash(&mut self.spans, view) {
            Some((a, b)) => Err(clash(describe(a), describe(b))),
            None => Ok(()),
        }
    }

    /// Takes the step, or fails having written nothing. Returns the gradients' norm when clipping.
    ///
    /// # Safety
    /// Every view must be live, and pass [`check_overlap`](Self::check_overlap) with its state.
    /// What was added can be run once.
    pub unsafe fn run(&mut self, guards: Guards, name: Name) -> Result<Option<f64>> {
        for slot in &mut self.slots {
            // SAFETY: the caller's promise.
            unsafe { slot.prepare_rows(guards.need_norm()) }
                .map_err(|error| error.within(name(slot.id)))?;
        }
        self.tasks.cut(self.slots.iter().map(Slot::len));
        // SAFETY: the caller's promise, and the rows have been prepared.
        let norm = unsafe { self.checked_norm(guards, name) }?.map(|norm| norm / guards.loss_scale);
        let clip = guards.scale(norm);
        let saturate = guards.check_finite && norm.is_some_and(|norm| norm * clip > 1e18);
        let scale = clip / guards.loss_scale;

        self.updates.clear();
        let mut latest = None;
        for slot in &mut self.slots {
            slot.use_memory_order();
            let key @ (settings, rule, count, is_double) =
                (slot.settings, slot.rule, slot.count, slot.param.dtype == Dtype::F64);
            let derive =
                if is_double { Coefficients::new::<f64> } else { Coefficients::new::<f32> };
            let entry = latest.filter(|(latest, _)| *latest == key).unwrap_or_else(|| {
                let coefficients = derive(&settings, rule, count, scale);
                (key, Update { coefficients, dither: Dither::new(count) })
            });
            self.updates.push(latest.insert(entry).1);
        }
        // SAFETY: the caller's promise; tasks share no element, and no block.
        self.tasks.for_each(|index, range| unsafe {
            self.slots[index].update(range, &self.updates[index], saturate)
        });
        Ok(guards.max_grad_norm.and(norm))
    }

    /// The gradients' norm, if a guard needs it.
    ///
    /// # Safety
    /// The gradients must be live, with their rows prepared for these guards.
    unsafe fn checked_norm(&mut self, guards: Guards, name: Name) -> Result<Option<f64>> {
        if !guards.need_norm() {
            return Ok(guards.known_norm);
        }
        if guards.max_grad_norm.is_none() {
            self.slots.iter_mut().for_each(Slot::use_memory_order);
        }
        let slots = &self.slots;
        // SAFETY: the caller's promise.
        let norm =
            self.tasks.sum(|index, range| unsafe { slots[index].sum_of_squares(range) }).sqrt();
        if guards.check_finite && !norm.is_finite() {
            for slot in slots {
                // SAFETY: the caller's promise.
                if let Some((at, value)) = unsafe { slot.first_not_finite() } {
                    let name = name(slot.id);
                    return Err(Error::NotFinite(format!(
                        "the gradient of {name} is not finite: element {at} is {value}"
                    )));
                }
            }
            if guards.max_grad_norm.is_some() {
                return Err(Error::NotFinite("the norm of the gradients overflows".into()));
            }
        }
        Ok(Some(norm))
    }
}

fn clash(a: String, b: String) -> Error {
    if a == b {
        invalid!("{a} overlaps itself in memory, so it cannot be updated in place")
    } else {
        invalid!("{a} and {b} overlap in memory")
    }
}
