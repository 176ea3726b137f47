//! Takes the rows of one set in pieces, from any mix of sources.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::buffer::{Space, Storage};
use super::builder::Builder;
use super::columns::Columns;
use super::extras::Kind;
use super::set::ExampleSet;
use super::table::Table;
use crate::error::{choice, invalid};
use crate::{Error, Poll, Result};

choice! {
    /// What to do about a bad example.
    OnError for "on_error" {
        /// Stop with its error.
        Raise = "raise",
        /// Leave it out, and note it in [`Skipped`].
        Skip = "skip",
    }
}

/// The examples that were left out.
#[derive(Clone, Debug, Default)]
pub struct Skipped {
    /// How many.
    pub count: usize,
    /// Where and why, for the first [`Skipped::MAX_REASONS`].
    pub reasons: Vec<String>,
}

impl Skipped {
    /// How many reasons are kept.
    pub const MAX_REASONS: usize = 1000;

    /// Notes a bad example, or returns its error.
    pub(super) fn handle(&mut self, on_error: OnError, error: Error) -> Result<()> {
        if on_error == OnError::Raise {
            return Err(error);
        }
        self.count += 1;
        if self.reasons.len() < Self::MAX_REASONS {
            self.reasons.push(error.to_string());
        }
        Ok(())
    }
}

/// A set that is being read. After an error it is of no further use.
pub struct Intake {
    pub(super) on_error: OnError,
    pub(super) skipped: Skipped,
    /// The width of the first valid row.
    pub(super) width: Option<usize>,
    /// Each extra's name, and its first kind that was not null.
    pub(super) extras: Vec<(String, Kind)>,
    space: Arc<Space>,
    /// The rows so far: those that are borrowed or came before some that are, and then the rest.
    parts: Vec<ExampleSet>,
    pub(super) builder: Builder,
    /// For each extra, where its first null rows came from. Whether a null is a fault
    /// depends on the extra's type, which only the last row settles.
    gaps: Vec<Vec<String>>,
}

impl Intake {
    /// A set with no rows yet, whose rows will have these extras.
    pub fn new(storage: Storage, on_error: OnError, extras: Vec<String>) -> Self {
        let space = Space::new(storage);
        let extras = Vec::from_iter(extras.into_iter().map(|name| (name, Kind::Null)));
        Self {
            on_error,
            skipped: Skipped::default(),
            width: None,
            parts: Vec::new(),
            builder: Builder::new(&space, &extras),
            gaps: vec![Vec::new(); extras.len()],
            extras,
            space,
        }
    }

    /// Whether no row has come yet, valid or not.
    pub fn is_untouched(&self) -> bool {
        self.width.is_none() && self.skipped.count == 0
    }

    /// A hint that the set will have this many rows, like those that it has copied so far.
    pub fn expect_rows(&mut self, rows: usize) {
        self.builder.expect_growth(rows as f64 / self.builder.rows().max(1) as f64);
    }

    /// Adds the table's valid rows, as copies unless `in_place`. `place` names a row in messages.
    pub fn add_table(
        &mut self,
        table: Table,
        in_place: bool,
        place: impl Fn(usize) -> String,
        poll: Poll,
    ) -> Result<()> {
        let (columns, mut faults) = table.into_columns()?;
        let rows = columns.rows();
        let mut sound = (0..rows).filter(|row| !faults.contains_key(row));
        let width = self.width.or_else(|| sound.find_map(|row| columns.check_row(row, None).ok()));
        let set = ExampleSet::whole(columns, width.unwrap_or(1));
        let check = |row| set.columns().check_row(row, width);
        let find_bad = |rows: Range<usize>| Vec::from_iter(rows.filter(|&row| check(row).is_err()));
        let mut bad = BTreeSet::from_iter(faults.keys().copied());
        set.scan(poll, find_bad, |found| {
            bad.extend(found);
            Ok(())
        })?;
        let (mut runs, mut start) = (Vec::new(), 0);
        for &row in &bad {
            if let Some(error) = check(row).err().or_else(|| faults.remove(&row)) {
                self.skipped.handle(self.on_error, error.within(place(row)))?;
            }
            runs.push(std::mem::replace(&mut start, row + 1)..row);
        }
        runs.push(start..rows);
        runs.retain(|run| !run.is_empty());
        self.width = width;
        self.admit(set.columns(), &runs, place)?;
        if !in_place {
            return runs.into_iter().try_for_each(|run| self.builder.copy(set.columns(), run));
        }
        self.close_builder()?;
        if !runs.is_empty() {
            let kept = || set.view(runs.into_iter().flatten().collect());
            self.parts.push(if bad.is_empty() { set.clone() } else { kept() });
        }
        Ok(())
    }

    /// Adds copies of rows that were held to [`width`](Self::width) and are valid.
    pub(super) fn add_valid(
        &mut self,
        columns: &Columns,
        place: impl Fn(usize) -> String,
    ) -> Result<()> {
        let Some(first) = columns.vectors[0].get(0) else { return Ok(()) };
        let rows = 0..columns.rows();
        self.width = Some(first.len());
        self.admit(columns, std::slice::from_ref(&rows), place)?;
        self.builder.copy(columns, rows)
    }

    /// Refuses rows whose extras do not go with the earlier ones, and notes their nulls.
    fn admit(
        &mut self,
        columns: &Columns,
        runs: &[Range<usize>],
        place: impl Fn(usize) -> String,
    ) -> Result<()> {
        let Some(first) = runs.first().map(|run| run.start) else { return Ok(()) };
        assert_eq!(columns.extras.len(), self.extras.len(), "every source gives every extra");
        for (((name, kind), gaps), extra) in
            self.extras.iter_mut().zip(&mut self.gaps).zip(&columns.extras)
        {
            kind.check_joins(name, &extra.kind).map_err(|error| error.within(place(first)))?;
            if *kind == Kind::Null {
                *kind = extra.kind.clone();
            }
            if gaps.len() < Skipped::MAX_REASONS && extra.gaps().next().is_some() {
                let rows = runs.iter().cloned().flatten();
                let null = rows.filter(|&row| extra.values.get(row).is_none());
                let wanted = Skipped::MAX_REASONS - gaps.len();
                gaps.extend(null.take(wanted).map(&place));
            }
        }
        Ok(())
    }

    fn close_builder(&mut self) -> Result<()> {
        if let Some(width) = self.width.filter(|_| self.builder.rows() > 0) {
            let builder =
                std::mem::replace(&mut self.builder, Builder::new(&self.space, &self.extras));
            self.parts.push(ExampleSet::whole(builder.into_columns()?, width));
        }
        Ok(())
    }

    /// The set and what was left out of it, if any row is valid.
    pub fn finish(mut self) -> Result<(ExampleSet, Skipped)> {
        self.close_builder()?;
        let none_valid = |skipped: &Skipped| match skipped.reasons.first() {
            Some(reason) => invalid!("no example is valid; {reason}"),
            None => invalid!("there are no examples"),
        };
        let width = self.width.ok_or_else(|| none_valid(&self.skipped))?;
        let mut columns = ExampleSet::joined_columns(std::mem::take(&mut self.parts), &self.space)?;
        let mut dropped = BTreeSet::new();
        for (extra, places) in columns.extras.iter_mut().zip(self.gaps) {
            let mut places = places.into_iter();
            for row in extra.fill_gaps(&self.space)? {
                let place = places.next().unwrap_or_default();
                if dropped.insert(row) {
                    let error =
                        invalid!("{} is null, which {} cannot hold", extra.name, extra.kind);
                    self.skipped.handle(self.on_error, error.within(place))?;
                }
            }
        }
        let mut set = ExampleSet::whole(columns, width);
        if !dropped.is_empty() {
            set = set.view((0..set.len()).filter(|row| !dropped.contains(row)).collect());
        }
        if set.is_empty() { Err(none_valid(&self.skipped)) } else { Ok((set, self.skipped)) }
    }
}
