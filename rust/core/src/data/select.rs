//! Filters and splits. Both give views.

use super::random::{Purpose, Random};
use super::{ExampleSet, ListField};
use crate::Result;
use crate::error::ensure;

/// A row passes if it meets every condition that is given.
#[derive(Default)]
pub struct Filter<'a> {
    /// All of these.
    pub tags: &'a [String],
    /// All of these.
    pub context: &'a [String],
    /// Any of these.
    pub routes: Option<&'a [String]>,
    /// Inclusive.
    pub min_quality: Option<f32>,
    /// Inclusive.
    pub max_quality: Option<f32>,
    /// One for each row.
    pub mask: Option<&'a [bool]>,
}

impl ExampleSet {
    /// The rows that pass, in their present order.
    pub fn filter(&self, filter: &Filter) -> Result<Self> {
        let quality = filter.min_quality.unwrap_or(0.0)..=filter.max_quality.unwrap_or(1.0);
        for (name, bound) in [("min_quality", quality.start()), ("max_quality", quality.end())] {
            ensure!((0.0..=1.0).contains(bound), "{name} must be from 0 to 1, got {bound}");
        }
        if let Some(mask) = filter.mask {
            ensure!(
                mask.len() == self.len(),
                "the mask has {} values for {} rows",
                mask.len(),
                self.len()
            );
        }
        let annotations = self.annotations();
        // The extra entry is for rows with no route.
        let mut route_passes = vec![filter.routes.is_none(); annotations.routes.iter().len() + 1];
        for code in
            filter.routes.into_iter().flatten().filter_map(|name| annotations.routes.code(name))
        {
            route_passes[code as usize] = true;
        }
        let mut kept = crate::runtime::memory::zeroed(self.len())?;
        let mut count = 0;
        for row in 0..self.len() {
            let has_all = |field, wanted: &[String]| {
                wanted.iter().all(|name| self.list(field, row).any(|label| label == name))
            };
            let scalars = self.scalars(row);
            // No branch on the outcome: it is often a coin toss.
            kept[count] = row;
            count += usize::from(
                filter.mask.is_none_or(|mask| mask[row])
                    & (scalars.quality >= *quality.start())
                    & (scalars.quality <= *quality.end())
                    & route_passes[(scalars.route as usize).min(route_passes.len() - 1)]
                    & has_all(ListField::Tags, filter.tags)
                    & has_all(ListField::Context, filter.context),
            );
        }
        kept.truncate(count);
        kept.shrink_to_fit();
        Ok(self.view(kept))
    }

    /// Each route's rows, in order of first appearance. Rows with no route form one more group.
    pub(super) fn rows_by_route(&self) -> Vec<Vec<usize>> {
        let routes = self.annotations().routes.iter().len();
        let (mut group_of, mut groups) = (vec![None; routes + 1], Vec::<Vec<usize>>::new());
        for row in 0..self.len() {
            let group =
                *group_of[routes.min(self.scalars(row).route as usize)].get_or_insert_with(|| {
                    groups.push(Vec::new());
                    groups.len() - 1
                });
            groups[group].push(row);
        }
        groups
    }

    /// The rest, and a random `fraction` of the rows; both in their present order.
    pub fn split(&self, fraction: f64, seed: u64, stratify: bool) -> Result<(Self, Self)> {
        ensure!(
            fraction > 0.0 && fraction < 1.0,
            "the fraction must be between 0 and 1, got {fraction}"
        );
        let share = |rows: usize| (rows as f64 * fraction).round() as usize;
        let rows = self.len();
        ensure!(
            (1..rows).contains(&share(rows)),
            "a fraction of {fraction} of {rows} rows leaves one side empty"
        );
        let mut random = Random::new(seed, Purpose::Split, 0);
        let (mut is_held_out, mut before) = (vec![false; rows], 0);
        for mut group in if stratify { self.rows_by_route() } else { vec![(0..rows).collect()] } {
            // Rounding the running total keeps the whole exact and each route within one row.
            let count = share(before + group.len()) - share(before);
            before += group.len();
            random.choose(&mut group, count).iter().for_each(|&row| is_held_out[row] = true);
        }
        let side =
            |held_out| self.view((0..rows).filter(|&row| is_held_out[row] == held_out).collect());
        Ok((side(false), side(true)))
    }
}
