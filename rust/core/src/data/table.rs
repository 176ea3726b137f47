//! Some rows as a host lends them, in Arrow's layout.

use std::collections::BTreeMap;

use super::buffer::{Space, Storage};
use super::column::{Column, ColumnBuilder, check_offsets};
use super::columns::{Annotations, Columns, ListField, NO_ROUTE, Scalars};
use super::extras::Extra;
use super::labels::{self, Names};
use crate::error::{ensure, invalid};
use crate::records::{Label, Numbers};
use crate::runtime::memory;
use crate::{Error, Result};

/// A number for each row.
#[derive(Clone, Copy)]
pub struct NumberColumn<'a> {
    /// The values, of which those that are null mean nothing.
    pub values: &'a [f32],
    /// Which are null, if any is.
    pub is_null: Option<&'a [bool]>,
}

impl NumberColumn<'_> {
    #[inline]
    fn get(&self, row: usize) -> Option<f32> {
        self.is_null.is_none_or(|is_null| !is_null[row]).then(|| self.values[row])
    }

    fn has(&self, rows: usize) -> bool {
        self.values.len() == rows && self.is_null.is_none_or(|is_null| is_null.len() == rows)
    }
}

/// Many labels, as positions among the distinct ones.
pub struct Coded<'a> {
    /// The distinct labels.
    pub labels: Vec<Label>,
    /// Positions in `labels`. Any other number is a null.
    pub codes: &'a [i32],
}

/// Rows that have not been checked. A field that is none is left out.
pub struct Table<'a> {
    /// The embedding, activations and attention.
    pub vectors: [Column<f32>; 3],
    /// None stands for a source that, as the user has said, has no qualities.
    pub quality: Option<NumberColumn<'a>>,
    /// The rewards.
    pub reward: Option<NumberColumn<'a>>,
    /// The weights.
    pub weight: Option<NumberColumn<'a>>,
    /// One label for each row.
    pub route: Option<Coded<'a>>,
    /// The context and the tags, each with the offsets of the rows' lists.
    pub lists: [Option<(Coded<'a>, &'a [i64])>; 2],
    /// The extras.
    pub extras: Vec<Extra>,
}

/// What is wrong with some rows.
pub(super) type Faults = BTreeMap<usize, Error>;

fn note(faults: &mut Faults, row: usize, field: &str, error: &Error) {
    faults.entry(row).or_insert_with(|| invalid!("{field}: {error}"));
}

fn list_column(
    field: ListField,
    (coded, offsets): (Coded, &[i64]),
    rows: usize,
    faults: &mut Faults,
) -> Result<Column<u8>> {
    check_offsets(offsets, rows, coded.codes.len()).map_err(|error| error.within(field.name()))?;
    let (items, null) =
        (Vec::from_iter(coded.labels.into_iter().map(Label::item)), Label::Null.item());
    let (mut column, mut list) = (ColumnBuilder::new(&Space::new(Storage::Auto)), Vec::new());
    for (row, ends) in offsets.windows(2).enumerate() {
        list.clear();
        for &code in &coded.codes[ends[0] as usize..ends[1] as usize] {
            match items.get(code as usize).unwrap_or(&null) {
                Ok(label) => labels::pack(label, &mut list),
                Err(error) => note(faults, row, field.name(), error),
            }
        }
        column.push((!list.is_empty()).then_some(&list))?;
    }
    column.finish()
}

impl Table<'_> {
    /// Borrows the vectors and extras, unchecked, and copies and checks the rest.
    pub(super) fn into_columns(self) -> Result<(Columns, Faults)> {
        let rows = self.vectors[0].rows();
        ensure!(
            self.vectors.iter().all(|column| column.rows() == rows)
                && [self.quality, self.reward, self.weight].iter().flatten().all(|it| it.has(rows))
                && self.route.iter().all(|route| route.codes.len() == rows)
                && self.extras.iter().all(|extra| extra.values.rows() == rows),
            "the columns differ in length"
        );
        let (mut faults, mut routes, mut scalars) = (Faults::new(), Names::default(), Vec::new());
        let Coded { labels, codes } =
            self.route.unwrap_or(Coded { labels: Vec::new(), codes: &[] });
        let code = |label: Label| Ok(label.name()?.map_or(NO_ROUTE, |name| routes.intern(&name)));
        let ours: Vec<Result<u32>> = labels.into_iter().map(code).collect();
        memory::reserve(&mut scalars, rows)?;
        scalars.extend((0..rows).map(|row| {
            let route = match codes.get(row).and_then(|&code| ours.get(code as usize)) {
                Some(Ok(code)) => *code,
                Some(Err(error)) => {
                    note(&mut faults, row, "route", error);
                    NO_ROUTE
                }
                None => NO_ROUTE,
            };
            let numbers = Numbers {
                quality: self.quality.map_or(Some(Numbers::UNREAD_QUALITY), |it| it.get(row)),
                reward: self.reward.and_then(|column| column.get(row)),
                weight: self.weight.and_then(|column| column.get(row)),
            };
            Scalars::new(numbers, route).unwrap_or_else(|error| {
                faults.insert(row, error);
                bytemuck::Zeroable::zeroed()
            })
        }));
        let mut list = |field, given: Option<_>| {
            given.map_or(Ok(Column::absent(rows)), |it| list_column(field, it, rows, &mut faults))
        };
        let [context, tags] = self.lists;
        let lists = [list(ListField::Context, context)?, list(ListField::Tags, tags)?];
        let annotations = Annotations { scalars: scalars.into(), routes };
        Ok((Columns { vectors: self.vectors, lists, annotations, extras: self.extras }, faults))
    }
}
