//! One step over many tensors: check everything, then update everything.

use std::ops::Range;

use super::kernel::Coefficients;
use super::norm::{self, PIECE};
use super::overlap::Span;
use super::stage::{BLOCK, blocks};
use super::{Slot, View};
use crate::error::{ensure, invalid};
use crate::runtime::parallel;
use crate::{Error, Result};

/// Below this many elements, handing work to another thread costs more than it saves.
const PARALLEL_FROM: usize = 4 * PIECE;

/// What a step does about its gradients before it writes.
#[derive(Clone, Copy, Debug)]
pub struct Guards {
    /// Refuse NaN and infinity.
    pub check_finite: bool,
    pub max_grad_norm: Option<f64>,
    /// The norm to clip by, when this step sees only some of the gradients.
    pub known_norm: Option<f64>,
}

impl Guards {
    pub fn validate(&self) -> Result<()> {
        if let Some(limit) = self.max_grad_norm {
            ensure!(limit > 0.0, "max_grad_norm must be above 0, got {limit}");
        }
        Ok(())
    }
}

/// Tensors laid end to end, each padded to whole blocks, and cut into tasks of equal size. The cuts
/// depend on the lengths alone, so sums over tasks have the same bits at any thread count.
#[derive(Default)]
struct Tasks {
    /// Each tensor's padded start, and its length.
    tensors: Vec<(usize, usize)>,
    total: usize,
    sums: Vec<f64>,
}

impl Tasks {
    fn cut(&mut self, lengths: impl Iterator<Item = usize>) {
        self.tensors.clear();
        self.total = 0;
        for len in lengths {
            self.tensors.push((self.total, len));
            self.total += len.next_multiple_of(BLOCK);
        }
    }

    fn size(&self) -> usize {
        if self.total < PARALLEL_FROM {
            PARALLEL_FROM
        } else {
            (self.total / 64).next_multiple_of(PIECE).min(16 * PIECE)
        }
    }

    fn count(&self) -> usize {
        self.total.div_ceil(self.size())
    }

    /// The tensors in a task, and which of their elements.
    fn pieces(&self, task: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (from, to) = (task * self.size(), (task + 1) * self.size());
        let first = self.tensors.partition_point(|&(start, _)| start <= from) - 1;
        (first..)
            .zip(self.tensors[first..].iter().take_while(move |tensor| tensor.0 < to))
            .map(move |(index, &(start, len))| {
                (index, from.saturating_sub(start)..len.min(to - start))
            })
            .filter(|(_, range)| !range.is_empty())
    }

    /// # Safety
    /// `view(i)` must be live, of a floating-point type, and as long as tensor `i` of the last cut.
    unsafe fn sum_of_squares<'a>(&mut self, view: impl Fn(usize) -> &'a View + Sync) -> f64 {
        let mut sums = std::mem::take(&mut self.sums);
        sums.resize(self.count(), 0.0);
        parallel::for_each_mut(&mut sums, |task, sum| {
            let mut total = 0.0;
            for (index, range) in self.pieces(task) {
                for piece in blocks(range, PIECE) {
                    // SAFETY: the caller's promise.
                    total += unsafe { norm::sum_of_squares(view(index), piece) };
                }
            }
            *sum = total;
        });
        self.sums = sums;
        self.sums.iter().fold(0.0, |total, sum| total + sum)
    }
}

/// The tensors of one step. Reusing a plan reuses its memory.
#[derive(Default)]
pub struct Plan {
    pub slots: Vec<Slot>,
    tasks: Tasks,
    spans: Vec<Span<(u32, u8)>>,
    coefficients: Vec<Coefficients<f64>>,
}

impl Plan {
    /// Whether the step is long enough for its caller to let other threads run meanwhile.
    pub fn is_long(&self) -> bool {
        self.slots.iter().map(|slot| slot.param.len).sum::<usize>() >= PARALLEL_FROM
    }

    /// The sum of the squares of all the elements.
    ///
    /// # Safety
    /// The views must be live.
    pub unsafe fn sum_of_squares(views: &[View]) -> Result<f64> {
        ensure!(views.iter().all(|view| view.dtype.size() > 1), "gradients must be floating-point");
        let mut tasks = Tasks::default();
        tasks.cut(views.iter().map(|view| view.len));
        // SAFETY: the caller's promise, and the check above.
        Ok(unsafe { tasks.sum_of_squares(|index| &views[index]) })
    }

    /// Refuses parameters that share memory.
    pub fn check_apart(params: &[View], name: &dyn Fn(usize) -> String) -> Result<()> {
        let mut spans =
            params.iter().enumerate().map(|(id, view)| Span::of(view, true, id)).collect();
        match Span::find_clash(&mut spans, |id| &params[id]) {
            Some((a, b)) => Err(clash(name(a), name(b))),
            None => Ok(()),
        }
    }

    /// Refuses slots whose written arrays share memory with any other. `with_state` includes the state.
    pub fn check_slots(&mut self, with_state: bool, name: &dyn Fn(usize) -> String) -> Result<()> {
        const GRADIENT: u8 = 1;
        let slots = &self.slots;
        let views = |index: u32| {
            let slot = &slots[index as usize];
            [&slot.param, &slot.grad].into_iter().chain(slot.state().take(if with_state {
                5
            } else {
                0
            }))
        };
        self.spans.clear();
        for index in 0..slots.len() as u32 {
            self.spans.extend(
                (0..)
                    .zip(views(index))
                    .map(|(role, view)| Span::of(view, role != GRADIENT, (index, role))),
            );
        }
        let view = |(index, role): (u32, u8)| match role {
            0 => &slots[index as usize].param,
            _ => views(index).nth(role.into()).expect("listed above"),
        };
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
    /// Every view must be live, and pass [`check_slots`](Self::check_slots) with its state.
    pub unsafe fn run(
        &mut self,
        guards: Guards,
        name: &dyn Fn(usize) -> String,
    ) -> Result<Option<f64>> {
        self.tasks.cut(self.slots.iter().map(|slot| slot.param.len));
        let mut norm = guards.known_norm;
        if guards.max_grad_norm.is_none() {
            self.slots.iter_mut().for_each(Slot::use_memory_order);
        }
        if norm.is_none() && (guards.check_finite || guards.max_grad_norm.is_some()) {
            let slots = &self.slots;
            // SAFETY: the caller's promise; `Slot::new` checked the types.
            norm = Some(unsafe { self.tasks.sum_of_squares(|index| &slots[index].grad) }.sqrt());
        }
        if guards.check_finite && norm.is_some_and(|norm| !norm.is_finite()) {
            // SAFETY: as above.
            unsafe { self.refuse_not_finite(name) }?;
            if guards.max_grad_norm.is_some() {
                return Err(Error::NotFinite("the norm of the gradients overflows".into()));
            }
        }
        let scale = match (guards.max_grad_norm, norm) {
            (Some(limit), Some(norm)) if norm > limit || norm.is_nan() => limit / norm,
            _ => 1.0,
        };
        let saturate = guards.check_finite && norm.is_some_and(|norm| norm * scale > 1e18);

        self.coefficients.clear();
        let mut latest: Option<(_, Coefficients<f64>)> = None;
        for slot in &mut self.slots {
            slot.use_memory_order();
            let key = (slot.settings, slot.step);
            let reused = latest.filter(|(latest, _)| *latest == key);
            let entry = reused.unwrap_or_else(|| (key, Coefficients::new(&key.0, key.1, scale)));
            self.coefficients.push(latest.insert(entry).1);
        }
        parallel::for_each(self.tasks.count(), |task| {
            for (index, range) in self.tasks.pieces(task) {
                // SAFETY: the caller's promise; tasks share no element, and no block.
                unsafe { self.slots[index].update(range, &self.coefficients[index], saturate) };
            }
        });
        Ok(guards.max_grad_norm.and(norm))
    }

    /// # Safety
    /// The gradients must be live.
    unsafe fn refuse_not_finite(&self, name: &dyn Fn(usize) -> String) -> Result<()> {
        for slot in &self.slots {
            // SAFETY: the caller's promise; `Slot::new` checked the type.
            if let Some((at, value)) = unsafe { norm::first_not_finite(&slot.grad) } {
                let name = name(slot.id);
                return Err(Error::NotFinite(format!(
                    "the gradient of {name} is not finite: element {at} is {value}"
                )));
            }
        }
        Ok(())
    }
}

fn clash(a: String, b: String) -> Error {
    if a == b {
        invalid!("{a} overlaps itself in memory, so it cannot be updated in place")
    } else {
        invalid!("{a} and {b} overlap in memory")
    }
}
