//! Makes sets of other sets' rows. The cost is in proportion to those rows, and no vector is copied.

use std::sync::Arc;

use bytemuck::Pod;

use super::buffer::{Buffer, Space, Storage};
use super::column::Column;
use super::columns::{Annotations, Columns, Recoder, Scalars, check_same_width};
use super::extras::{Arrivals, Extra};
use super::labels::Names;
use super::set::ExampleSet;
use crate::Result;
use crate::error::{ensure, invalid};
use crate::records::Numbers;

/// The sets' own rows of one column each, one after another.
fn join<'a, T: Pod>(
    parts: impl Iterator<Item = (&'a ExampleSet, &'a Column<T>)>,
) -> Result<Column<T>> {
    let mut joined = Column::absent(0);
    for (set, column) in parts {
        if set.is_whole() {
            joined.append(column);
        } else {
            joined.append(&column.pick((0..set.len()).map(|row| set.stored(row)))?);
        }
    }
    Ok(joined)
}

fn join_extra(sets: &[ExampleSet], name: &str, space: &Arc<Space>) -> Result<Extra> {
    let parts = || sets.iter().map(|set| (set, set.extra(name).expect("the names were compared")));
    let (mut arrivals, mut row) = (Arrivals::default(), 0);
    for (set, extra) in parts() {
        arrivals.first.check_joins(name, &extra.kind)?;
        arrivals.note(row, &extra.kind);
        row += set.len();
    }
    arrivals.unify(name.into(), join(parts().map(|(set, extra)| (set, &extra.values)))?, space)
}

fn sorted_extras(set: &ExampleSet) -> Vec<&str> {
    let mut names = Vec::from_iter(set.extras().iter().map(|extra| extra.name.as_str()));
    names.sort_unstable();
    names
}

impl ExampleSet {
    /// The sets one after another. They must have one width and the same extras.
    pub fn concat(sets: &[Self]) -> Result<Self> {
        let first = sets.first().ok_or_else(|| invalid!("there are no examples"))?;
        for set in sets {
            check_same_width(set.width(), first.width())?;
            let (ours, theirs) = (sorted_extras(first), sorted_extras(set));
            ensure!(ours == theirs, "one set has the extras {ours:?} and another {theirs:?}");
        }
        if sets.len() == 1 {
            return Ok(first.clone());
        }
        if sets.iter().all(|set| std::ptr::eq(set.columns(), first.columns())) {
            let rows = sets.iter().flat_map(|set| (0..set.len()).map(|row| set.stored(row)));
            return Ok(first.selecting(rows.collect()));
        }
        Ok(Self::whole(
            Self::joined_columns(sets.into(), &Space::new(Storage::Auto))?,
            first.width(),
        ))
    }

    /// Columns that hold just the rows of these sets, of which there is at least one.
    pub(super) fn joined_columns(mut sets: Vec<Self>, space: &Arc<Space>) -> Result<Columns> {
        if sets.len() == 1 && sets[0].is_whole() {
            return Ok(sets.remove(0).into_columns());
        }
        let (mut scalars, mut routes) = (Buffer::new(space), Names::default());
        for set in &sets {
            let mut recoder = Recoder::new(&set.annotations().routes, set.len());
            for row in (0..set.len()).map(|row| set.scalars(row)) {
                scalars
                    .extend(&[Scalars { route: recoder.recode(row.route, &mut routes), ..*row }])?;
            }
        }
        let vectors = |at: usize| join(sets.iter().map(|set| (set, &set.columns().vectors[at])));
        let lists = |at: usize| join(sets.iter().map(|set| (set, &set.columns().lists[at])));
        let extras = sets[0].extras().iter().map(|extra| join_extra(&sets, &extra.name, space));
        Ok(Columns {
            vectors: [vectors(0)?, vectors(1)?, vectors(2)?],
            lists: [lists(0)?, lists(1)?],
            annotations: Annotations { scalars: scalars.finish()?, routes },
            extras: extras.collect::<Result<_>>()?,
        })
    }

    /// Each row once for each route that was tried on it, with that route and its reward. Each of
    /// `outcomes` has a reward for every row, or NaN where the route was not tried.
    pub fn with_outcomes(&self, outcomes: &[(String, &[f32])]) -> Result<Self> {
        let (mut routes, mut rows, mut scalars) = (Names::default(), Vec::new(), Vec::new());
        for (code, (route, rewards)) in (0..).zip(outcomes) {
            ensure!(
                routes.intern(route) == code,
                "two of the outcomes are for the route {route:?}"
            );
            ensure!(rewards.len() == self.len(), "the columns differ in length");
        }
        for row in 0..self.len() {
            let &Scalars { quality, weight, .. } = self.scalars(row);
            for (code, (route, rewards)) in
                (0..).zip(outcomes).filter(|(_, it)| !it.1[row].is_nan())
            {
                let [quality, reward, weight] = [quality, rewards[row], weight].map(Some);
                let outcome = Scalars::new(Numbers { quality, reward, weight }, code);
                scalars
                    .push(outcome.map_err(|error| error.within(format!("{route:?}, row {row}")))?);
                rows.push(row);
            }
        }
        ensure!(!rows.is_empty(), "there are no examples: no route has an outcome");
        let columns = Self::joined_columns(vec![self.view(rows)], &Space::new(Storage::Auto))?;
        let annotations = Annotations { scalars: scalars.into(), routes };
        Ok(Self::whole(Columns { annotations, ..columns }, self.width()))
    }
}
