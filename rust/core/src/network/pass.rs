//! The forward and the backward pass.
//!
//! A task takes a block of groups of rows through one slice, and writes only that part of the
//! slice's grids. It reads another slice's grids only for their terms, which an earlier phase has
//! finished. Every access to a grid below relies on these two facts.

use std::array::from_fn;
use std::ops::Range;

use super::activation::{self, Site, mix};
use super::division::part;
use super::grid::{Grid, from_array, load_square, store_turned, total};
use super::product::{Base, Factors, Product};
use super::workspace::{Level, Slice};
use super::{Batch, Dense, Inputs, Label, Loss, Place, Targets, Workspace};
use crate::runtime::lanes::{Lanes, MAX_LEN, OnLanes, Real, Tiles};
use crate::runtime::parallel::{self, Disjoint};

/// The most terms that a product adds up at one go, if their weights lie side by side and if not. The
/// values that they multiply then stay in cache. On Zen 5, a quarter or four times as many is no faster.
const TERMS: [usize; 2] = [512, 128];
/// Few rows allow longer runs, up to this many values, which stream better from memory.
const TERM_VALUES: usize = 1 << 16;

/// A stage finishes a level's values or errors, and starts on those of the next.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Forward(usize),
    Loss,
    Backward(usize),
}

/// Some stages on as many rows as the workspace holds.
pub(super) struct Pass<'a> {
    pub work: &'a Workspace,
    /// The network fits them.
    pub weights: &'a [&'a [f32]],
    pub batch: &'a Batch<'a>,
    /// Where these rows start in the whole batch.
    pub first_row: usize,
    /// For the whole batch's rows of what the last stage finishes.
    pub out: Option<&'a Disjoint<'a, f32>>,
}

impl Pass<'_> {
    /// Returns the rows' loss, unless the pass ends before that.
    pub fn run(&self, [mut first, last]: [Stage; 2]) -> Loss {
        let division = &self.work.division;
        let (groups, blocks) = division.blocks(self.batch.rows.len());
        loop {
            let mut end = first;
            while end != last && !self.waits(self.after(end)) {
                end = self.after(end);
            }
            parallel::for_each(division.slices * blocks, |task| {
                let (slice, groups) = (task / blocks, part(groups, 1, task % blocks, blocks));
                let (own, out) = (&self.work.slices[slice], self.out.filter(|_| end == last));
                let stages = [first, end];
                f32::on_widest_lanes(Task { pass: self, slice, own, groups, stages, out });
            });
            if end == last {
                break;
            }
            first = self.after(end);
        }
        if matches!(last, Stage::Forward(_)) { Loss::default() } else { f32::on_widest_lanes(self) }
    }

    fn top(&self) -> usize {
        self.work.network.layers.len()
    }

    fn after(&self, stage: Stage) -> Stage {
        match stage {
            Stage::Forward(level) if level < self.top() => Stage::Forward(level + 1),
            Stage::Forward(_) => Stage::Loss,
            Stage::Loss => Stage::Backward(self.top()),
            Stage::Backward(level) => Stage::Backward(level - 1),
        }
    }

    /// Whether a stage begins by adding up all the slices' terms.
    fn waits(&self, stage: Stage) -> bool {
        match stage {
            Stage::Forward(level) => level > 0 && self.work.division.is_summed(level),
            Stage::Loss => false,
            Stage::Backward(level) => level < self.top() && self.work.division.is_summed(level),
        }
    }

    fn address(&self, place: Place, more: usize) -> *const f32 {
        self.weights[place.array].as_ptr().wrapping_add(place.offset + more)
    }
}

/// Adds up the rows' losses, in an order that no thread count changes.
impl OnLanes<f32> for &Pass<'_> {
    type Output = Loss;

    #[inline(always)]
    fn run<V: Lanes<Real = f32>>(self) -> Loss {
        let mut sums = [V::Singles::splat(0.0); 2];
        for (at, slice) in self.work.slices.iter().enumerate() {
            let kinds = usize::from(self.work.division.owns(at, self.top())) + usize::from(at == 0);
            for group in 0..self.batch.rows.len().div_ceil(V::LEN) {
                // SAFETY: every task has ended.
                let vectors = unsafe { slice.losses.read::<V::Singles>(group, 0..kinds) };
                for (sum, &vector) in sums.iter_mut().zip(vectors) {
                    *sum = *sum + vector;
                }
            }
        }
        Loss { sum: total(sums[0]), weight: total(sums[1]) }
    }
}

struct Task<'a> {
    pass: &'a Pass<'a>,
    slice: usize,
    own: &'a Slice,
    groups: Range<usize>,
    stages: [Stage; 2],
    out: Option<&'a Disjoint<'a, f32>>,
}

impl OnLanes<f32> for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes<Real = f32>>(self) {
        let [mut stage, last] = self.stages;
        loop {
            match stage {
                Stage::Forward(level) => self.forward::<V::Singles>(level),
                Stage::Loss => self.loss::<V::Singles>(),
                Stage::Backward(level) => self.backward::<V::Singles>(level),
            }
            if stage == last {
                break;
            }
            stage = self.pass.after(stage);
        }
        let (level, grid) = match last {
            Stage::Forward(level) => (level, &self.own.levels[level].values),
            Stage::Backward(level) => (level, &self.own.levels[level].errors),
            Stage::Loss => return,
        };
        if let Some(out) = self.out.filter(|_| self.pass.work.division.owns(self.slice, level)) {
            self.emit::<V::Singles>(level, grid, out);
        }
    }
}

impl Task<'_> {
    /// A group's rows, as positions in this part of the batch.
    #[inline(always)]
    fn rows<V: Tiles>(&self, group: usize) -> Range<usize> {
        group * V::LEN..self.pass.batch.rows.len().min((group + 1) * V::LEN)
    }

    /// Fills a group of one of a level's grids from the batch's rows of a matrix.
    #[inline(always)]
    fn gather<V: Tiles>(&self, from: Dense, level: &Level, grid: &Grid, group: usize) {
        let rows = &self.pass.batch.rows[group * V::LEN..self.rows::<V>(self.groups.end - 1).end];
        // SAFETY: the group is this task's, and its callers hold no part of it yet.
        let out = unsafe { grid.write::<V>(group, 0..level.units.len().next_multiple_of(V::LEN)) };
        from.gather(rows, level.units.clone(), out);
    }

    #[inline(always)]
    fn forward<V: Tiles>(&self, at: usize) {
        let Pass { work, batch, first_row, .. } = self.pass;
        let (level, transforms) = (&self.own.levels[at], work.network.transforms(at));
        if at == 0
            && let Some([rows, _]) = &work.sparse
        {
            let (layer, out) = (&work.network.layers[0], &self.own.levels[1].values);
            let weights = (self.pass.address(layer.weights, 0), layer.stride);
            let bias = (layer.bias.map(|bias| self.pass.address(bias, 0)), layer.shape[1]);
            for group in self.groups.clone() {
                // SAFETY: the group is this task's, and the layer fits its arrays.
                unsafe {
                    let out = out.write::<V>(group, 0..bias.1.next_multiple_of(V::LEN));
                    rows.forward(self.rows::<V>(group), weights, bias, out);
                }
            }
            return;
        }
        for group in self.groups.clone() {
            if let (0, Inputs::Dense(inputs)) = (at, batch.inputs) {
                self.gather::<V>(inputs, level, &level.values, group);
            }
            // SAFETY: the group is this task's.
            let (values, slopes) = unsafe {
                (level.values.write::<V>(group, 0..level.units.len()), self.slopes(at, group))
            };
            if self.pass.waits(Stage::Forward(at)) {
                self.add_terms(at, 0, group, values);
            }
            let (seed, row) = (batch.seed.map(|seed| mix(seed, at)), first_row + group * V::LEN);
            activation::forward(
                transforms,
                Site { seed, row, unit: level.units.start },
                values,
                slopes,
            );
            if work.network.layers.get(at).is_some_and(|layer| layer.is_transposed) {
                self.turn::<V>(&level.values, level, group, at);
            }
        }
        if at < self.pass.top() {
            self.multiply::<V>(at, at + 1);
        }
    }

    #[inline(always)]
    fn loss<V: Tiles>(&self) {
        let (batch, level) = (self.pass.batch, &self.own.levels[self.pass.top()]);
        let (network, all) = (&self.pass.work.network, 0..level.units.len());
        for group in self.groups.clone() {
            let (rows, mut labels) =
                (&batch.rows[self.rows::<V>(group)], [Label::default(); MAX_LEN]);
            (batch.labels)(rows, &mut labels[..rows.len()]);
            let own: V = from_array(&from_fn(|lane| f32::from_bits(labels[lane].output)));
            let value: V = from_array(&from_fn(|lane| labels[lane].value));
            let weight: V = from_array(&from_fn(|lane| labels[lane].weight));
            if let Targets::Table(table) = batch.targets {
                self.gather::<V>(Dense::Table(table), level, &level.errors, group);
            }
            // SAFETY: the group is this task's.
            let (outputs, targets, losses) = unsafe {
                let losses = self.own.losses.write(group, 0..2);
                (
                    level.values.read(group, all.clone()),
                    level.errors.write(group, all.clone()),
                    losses,
                )
            };
            match batch.targets {
                Targets::Table(_) => {}
                Targets::Inputs => {
                    assert_eq!(self.own.levels[0].units, level.units);
                    // SAFETY: as above.
                    targets.copy_from_slice(unsafe {
                        self.own.levels[0].values.read(group, all.clone())
                    });
                }
                Targets::Class(spread) => {
                    let rest = spread / network.outputs() as f32;
                    for (unit, target) in level.units.clone().zip(&mut *targets) {
                        *target =
                            at_output(unit, own, V::splat(1.0 - spread + rest), V::splat(rest));
                    }
                }
                Targets::OneOutput => {
                    for ((unit, target), &output) in
                        level.units.clone().zip(&mut *targets).zip(outputs)
                    {
                        *target = at_output(unit, own, value, output);
                    }
                }
            }
            let (factor, ceiling) = (weight * V::splat(batch.scale), V::splat(batch.ceiling));
            let loss = network.objective.apply(outputs, targets, factor, ceiling);
            (losses[0], losses[1]) = ((weight * loss).zero_with(weight), weight);
        }
    }

    #[inline(always)]
    fn backward<V: Tiles>(&self, at: usize) {
        let (work, level) = (self.pass.work, &self.own.levels[at]);
        for group in self.groups.clone() {
            let all = 0..level.units.len();
            // SAFETY: the group is this task's.
            let (errors, values, slopes) = unsafe {
                let errors = level.errors.write::<V>(group, all.clone());
                (errors, level.values.read(group, all), self.slopes(at, group))
            };
            if self.pass.waits(Stage::Backward(at)) {
                self.add_terms(at, 1, group, errors);
            }
            activation::backward(work.network.transforms(at), errors, values, slopes);
            if at > 0 && !work.network.layers[at - 1].is_transposed {
                self.turn::<V>(&level.errors, level, group, at - 1);
            }
        }
        if at > work.lowest {
            self.multiply::<V>(at, at - 1);
        }
    }

    /// A group's slopes, or none if they are not kept.
    ///
    /// # Safety
    /// The group must be this task's, and its slopes not in use.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    unsafe fn slopes<V: Tiles>(&self, at: usize, group: usize) -> &mut [V] {
        let Level { slopes, units, .. } = &self.own.levels[at];
        // SAFETY: no other task has this group of this slice.
        if slopes.is_empty() { &mut [] } else { unsafe { slopes.write(group, 0..units.len()) } }
    }

    #[inline(always)]
    fn add_terms<V: Tiles>(&self, at: usize, kind: usize, group: usize, sums: &mut [V]) {
        let slices = &self.pass.work.slices;
        for (pair, slices) in slices.as_chunks::<2>().0.iter().enumerate() {
            let [a, b] = [&slices[0].levels[at].terms[kind], &slices[1].levels[at].terms[kind]];
            // SAFETY: an earlier phase has finished the terms.
            let (a, b) =
                unsafe { (a.read::<V>(group, 0..sums.len()), b.read(group, 0..sums.len())) };
            for ((sum, &a), &b) in sums.iter_mut().zip(a).zip(b) {
                *sum = if pair == 0 { a + b } else { *sum + (a + b) };
            }
        }
    }

    /// Copies a group of a level's values or errors into the turned grid of a layer, if it has one.
    #[inline(always)]
    fn turn<V: Tiles>(&self, from: &Grid, level: &Level, group: usize, layer: usize) {
        let Some(turned) = &self.own.turned[layer] else { return };
        for block in 0..level.units.len().div_ceil(V::LEN) {
            // SAFETY: the group is this task's, in both grids.
            unsafe {
                let square =
                    load_square::<V>(from.read(group, block * V::LEN..(block + 1) * V::LEN));
                let out = turned.write(block, group * V::LEN..(group + 1) * V::LEN);
                store_turned(square, out);
            }
        }
    }

    /// Takes the values of a level up through a layer, or its errors down.
    #[inline(always)]
    fn multiply<V: Tiles>(&self, from: usize, to: usize) {
        let (work, levels) = (self.pass.work, &self.own.levels);
        let (layer, is_up) = (&work.network.layers[from.min(to)], from < to);
        let (source, target, strides) = (&levels[from], &levels[to], layer.strides());
        let [along, across] = [strides[usize::from(!is_up)], strides[usize::from(is_up)]];
        let out = match (work.division.is_summed(to), is_up) {
            (true, _) => &target.terms[usize::from(!is_up)],
            (false, true) => &target.values,
            (false, false) => &target.errors,
        };
        let bias = layer.bias.filter(|_| is_up && work.division.owns(self.slice, to));
        let mut base =
            bias.map_or(Base::Zero, |bias| Base::Bias(self.pass.address(bias, target.units.start)));
        let depth = source.units.len();
        let runs = depth.div_ceil(if along == 1 {
            TERMS[0].max(TERM_VALUES / work.division.rows)
        } else {
            TERMS[1]
        });
        for terms in (0..runs).map(|run| part(depth, 1, run, runs)) {
            let skipped = (source.units.start + terms.start) * along + target.units.start * across;
            let start = self.pass.address(layer.weights, skipped);
            let right = if is_up { &source.values } else { &source.errors };
            let product = Product {
                shape: [target.units.len(), terms.len(), self.groups.len() * V::LEN],
                left: Factors::plain(start, across as isize, along as isize),
                right: right.columns(self.groups.start, terms.start),
                out: out.columns(self.groups.start, 0),
                base: std::mem::replace(&mut base, Base::Out),
                scale: 1.0,
            };
            // SAFETY: the layer fits its arrays, and the groups of both grids are this task's.
            unsafe { product.run() };
        }
    }

    /// Writes this task's part of a grid into a matrix with a row for each of the batch's.
    #[inline(always)]
    fn emit<V: Tiles>(&self, at: usize, grid: &Grid, out: &Disjoint<f32>) {
        let (units, width) = (&self.own.levels[at].units, self.pass.work.network.width(at));
        for group in self.groups.clone() {
            for first in (0..units.len()).step_by(V::LEN) {
                let count = V::LEN.min(units.len() - first);
                // SAFETY: the group is this task's, and so are these units of its rows.
                unsafe {
                    let mut square = load_square::<V>(grid.read(group, first..first + V::LEN));
                    V::transpose(&mut square);
                    for (row, values) in self.rows::<V>(group).zip(square) {
                        let start = (self.pass.first_row + row) * width + units.start + first;
                        values.store_first(out.slice(start, count).as_mut_ptr(), count);
                    }
                }
            }
        }
    }
}

/// `value` in the lanes whose own output is this unit, and `otherwise` in the rest.
#[inline(always)]
fn at_output<V: Tiles>(unit: usize, own: V, value: V, otherwise: V) -> V {
    value.if_bits_at_most(own.sub_bits(V::from_bits(unit as u32)), V::from_bits(0), otherwise)
}
