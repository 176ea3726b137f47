//! The scorer's direct fit: for each route, a ridge regression of what the present weights miss.

mod blend;
mod design;
mod tridiagonal;

use std::collections::HashMap;

use blend::{Belief, System};
use design::{Design, add_gram, add_rows, near_copies};
use tridiagonal::{Tridiagonal, dot};

use super::layers::Evidence;
use super::{Moments, Scorer, Task};
use crate::data::ExampleSet;
use crate::network::matrix::{self, view, view_mut};
use crate::network::one_row;
use crate::runtime::peers::{self, Shards};
use crate::runtime::{memory, parallel, pool};
use crate::{Poll, Result};

/// The most that the smaller of a route's rows and its width may be. Time grows with its cube.
pub(crate) const MAX_SIZE: usize = 4096;
/// Rows of Z that are made at once.
const BLOCK_ROWS: usize = 1024;
const DUAL_BLOCK_ROWS: usize = 32;
/// Groups of fewer multiplications than this run side by side, and need no poll of their own.
const SMALL_WORK: usize = 1 << 30;
/// The squared number of standard errors from which a change in the mean reward starts to be believed.
const DOUBT_OF_SHIFT: f64 = 9.0;

/// An output, and its rows.
type Member = (usize, Vec<usize>);

/// What one output is to learn.
struct Target {
    /// Its residuals, centred and scaled as the rows of Z are.
    values: Vec<f64>,
    /// Their mean before that, and their sum of squares after it.
    mean: f64,
    energy: f64,
    /// On the columns of Z.
    slopes: Vec<f64>,
    belief: Belief,
}

/// A change to one output, in the layer's units.
struct Fit {
    output: usize,
    weights: Vec<f64>,
    bias: f64,
    evidence: Evidence,
}

impl Scorer {
    /// Fits the task's rows, and returns the penalty that each output now stands under.
    pub(super) fn fit_ridge(
        &mut self,
        task: &Task,
        shards: Shards,
        poll: Poll,
    ) -> Result<Vec<f64>> {
        let (width, outputs) = self.layers.shape();
        let is_small = |group: &Vec<Member>| {
            let rows = group[0].1.len();
            shards.is_none() && rows * width * rows.min(width).max(group.len()) < SMALL_WORK
        };
        let groups = self.groups(task, shards.is_none());
        let (small, large): (Vec<_>, Vec<_>) = groups.into_iter().partition(is_small);
        let mut fits = Vec::new();
        for round in small.chunks(pool::num_threads()) {
            poll()?;
            let mut results: Vec<_> = round.iter().map(|_| Ok(Vec::new())).collect();
            parallel::for_each_mut(&mut results, |at, result| {
                *result = self.fit(&task.set, &round[at], None, &|| Ok(()));
            });
            results.into_iter().try_for_each(|result| result.map(|some| fits.extend(some)))?;
        }
        for group in large {
            fits.extend(self.fit(&task.set, &group, shards, poll)?);
        }
        for Fit { output, weights, bias, evidence } in fits {
            let column = self.layers.weights[output..].iter_mut().step_by(outputs);
            for (weight, change) in column.zip(weights.into_iter().chain([bias])) {
                *weight += change as f32;
            }
            self.layers.evidence[output] = evidence;
        }
        Ok(self.layers.evidence.iter().map(|evidence| evidence.penalty.into()).collect())
    }

    /// If they may share, outputs that were tried on the same inputs go together, and their Gram
    /// matrix is made once. Shards cannot know that of each other, and each needs every output.
    fn groups(&self, task: &Task, may_share: bool) -> Vec<Vec<Member>> {
        let (set, mut rows) = (&task.set, vec![Vec::new(); self.layers.shape().1]);
        for row in (0..set.len()).filter(|&row| set.scalars(row).weight > 0.0) {
            if let Some(output) = self.layers.output_of(&task.outputs, set.scalars(row)) {
                rows[output].push(row);
            }
        }
        let vector = |row| bytemuck::cast_slice::<_, u8>(set.vector(self.layers.features, row));
        let is_same = |(&a, &b): (&usize, &usize)| {
            set.scalars(a).weight == set.scalars(b).weight
                && (std::ptr::eq(vector(a), vector(b)) || vector(a) == vector(b))
        };
        let (mut groups, mut latest) = (Vec::<Vec<Member>>::new(), HashMap::new());
        for (output, rows) in rows.into_iter().enumerate() {
            if may_share {
                let Some(&first) = rows.first() else { continue };
                let at = latest.entry((rows.len(), vector(first))).or_insert(groups.len());
                if groups.get(*at).is_some_and(|group| group[0].1.iter().zip(&rows).all(is_same)) {
                    groups[*at].push((output, rows));
                    continue;
                }
                *at = groups.len();
            }
            groups.push(vec![(output, rows)]);
        }
        groups
    }

    /// What the output still misses of each row's reward, in the layer's units.
    fn residuals(&self, set: &ExampleSet, (output, rows): &Member, poll: Poll) -> Result<Vec<f64>> {
        let (width, outputs) = self.layers.shape();
        let column =
            Vec::from_iter(self.layers.weights[*output..].iter().step_by(outputs).copied());
        let (set, is_flat) =
            (set.view(rows.clone()), column[..width].iter().all(|&weight| weight == 0.0));
        let residual = |row: usize| {
            let mut product = [0.0];
            if !is_flat {
                one_row::multiply(&mut product, set.vector(self.layers.features, row), &column);
            }
            let distance =
                f64::from(set.scalars(row).get_reward()) - f64::from(self.offsets[*output]);
            distance / f64::from(self.unit) - f64::from(product[0] + column[width])
        };
        let mut all = Vec::new();
        memory::reserve(&mut all, set.len())?;
        set.scan(
            poll,
            |rows| Vec::from_iter(rows.map(residual)),
            |some| {
                all.extend(some);
                Ok(())
            },
        )?;
        Ok(all)
    }

    fn fit(
        &self,
        set: &ExampleSet,
        group: &[Member],
        shards: Shards,
        poll: Poll,
    ) -> Result<Vec<Fit>> {
        let (field, width) = (self.layers.features, self.layers.shape().0);
        let inputs = set.view(group[0].1.clone());
        let weights =
            Vec::from_iter((0..inputs.len()).map(|row| f64::from(inputs.scalars(row).weight)));
        let [total, squares] =
            peers::total(shards, Ok([weights.iter().sum(), dot(&weights, &weights)]))?;
        if total == 0.0 {
            return Ok(Vec::new());
        }
        let rows = total * total / squares;
        let roots = Vec::from_iter(weights.iter().map(|weight| (weight * rows / total).sqrt()));
        let moments = Moments::of(&inputs, (field, width), |row| weights[row], shards, poll)?;
        let unit = moments.spread * moments.spread;

        let mut targets = Vec::new();
        for member in group {
            let mut values = peers::together(shards, self.residuals(set, member, poll))?;
            let [mean] = peers::total(shards, Ok([dot(&values, &weights) / total]))?;
            values.iter_mut().zip(&roots).for_each(|(value, root)| *value = (*value - mean) * root);
            let [energy] = peers::total(shards, Ok([dot(&values, &values)]))?;
            let Evidence { rows, penalty, noise } = self.layers.evidence[member.0];
            let belief = Belief {
                rows: rows.into(),
                penalty: f64::from(penalty) / unit,
                noise: noise.into(),
            };
            targets.push(Target { values, mean, energy, slopes: vec![0.0; width], belief });
        }
        let design = Design { set: &inputs, field, moments: &moments, roots: &roots };
        match shards {
            _ if unit == 0.0 => {}
            None if inputs.len() <= width => solve_dual(&design, rows, &mut targets, poll)?,
            _ => solve_primal(&design, rows, &mut targets, shards, poll)?,
        }

        let centre = Vec::from_iter(moments.mean.iter().map(|&mean| f64::from(mean)));
        let fits = targets.into_iter().zip(group).map(|(target, &(output, _))| {
            let Target { mean, energy, slopes: mut weights, belief, .. } = target;
            let mut evidence = self.layers.evidence[output];
            let by_count = rows / (rows + f64::from(evidence.rows));
            let before =
                Belief { rows: evidence.rows.into(), noise: evidence.noise.into(), ..belief };
            let (squares, free) = before.pooled(energy, rows - 1.0);
            let square_error = (squares / (free - 2.0).max(0.0)).max(before.noise) / rows;
            let by_size = 1.0 - DOUBT_OF_SHIFT * square_error / (mean * mean);
            evidence.rows += rows as f32;
            if unit > 0.0 {
                weights.iter_mut().for_each(|weight| *weight /= moments.spread);
                let [rows, penalty, noise] = [belief.rows, belief.penalty * unit, belief.noise]
                    .map(|x| f32::MAX.min(x as f32));
                evidence = Evidence { rows, penalty, noise };
            }
            let bias = mean * by_count.max(by_size) - dot(&weights, &centre);
            Fit { output, weights, bias, evidence }
        });
        Ok(fits.collect())
    }
}

/// Through Z·Zᵀ, which is the smaller when there are fewer rows than features.
fn solve_dual(design: &Design, rows: f64, targets: &mut [Target], poll: Poll) -> Result<()> {
    let (size, width) = (design.set.len(), design.moments.mean.len());
    let (mut gram, mut turned) = (memory::zeroed(size * size)?, memory::zeroed(width * size)?);
    design.for_each_block(DUAL_BLOCK_ROWS, poll, |first, block| {
        let columns = view_mut(&mut turned, size).subcols_mut(first, block.len() / width);
        matrix::copy(columns, view(block, width).transpose());
        Ok(())
    })?;
    add_gram(&mut gram, view(&turned, size), poll)?;
    let copied = near_copies(&gram, size) as f64 / size as f64;
    let system = System::new(Tridiagonal::new(gram, size, poll)?, true, width, rows, copied);
    parallel::for_each_mut(targets, |_, Target { values, energy, belief, .. }| {
        *belief = system.solve(values, *energy, *belief);
    });
    design.for_each_block(DUAL_BLOCK_ROWS, poll, |first, block| {
        add_to_slopes(targets, first, block);
        Ok(())
    })
}

/// Through Zᵀ·Z, of which each shard makes its own term.
fn solve_primal(
    design: &Design,
    rows: f64,
    targets: &mut [Target],
    shards: Shards,
    poll: Poll,
) -> Result<()> {
    let (count, width) = (design.set.len(), design.moments.mean.len());
    let gram = memory::zeroed(width * width).and_then(|mut gram| {
        design.for_each_block(BLOCK_ROWS, poll, |first, block| {
            add_to_slopes(targets, first, block);
            add_gram(&mut gram, view(block, width), poll)
        })?;
        Ok(gram)
    });
    let gram = peers::total(shards, gram)?;
    // With many more rows than features, no fit can pass through the repeats.
    let copies = if rows < 4.0 * width as f64 { design.copies() } else { 0 };
    let [copies, count] = peers::total(shards, Ok([copies as f64, count as f64]))?;
    for target in &mut *targets {
        peers::total(shards, Ok(&mut target.slopes))?;
    }
    let matrix = peers::together(shards, Tridiagonal::new(gram, width, poll))?;
    let system = System::new(matrix, false, width, rows, copies / count);
    parallel::for_each_mut(targets, |_, Target { slopes, energy, belief, .. }| {
        *belief = system.solve(slopes, *energy, *belief);
    });
    Ok(())
}

/// Adds this block's part of Zᵀ·`values` to each target's slopes.
fn add_to_slopes(targets: &mut [Target], first_row: usize, block: &[f32]) {
    parallel::for_each_mut(targets, |_, target| {
        add_rows(&mut target.slopes, block, &target.values[first_row..])
    });
}
