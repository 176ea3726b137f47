//! What a set holds, at a glance.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{ExampleSet, ListField, Names, Scalars, VectorField};

/// What a set holds.
#[derive(Serialize)]
pub struct Summary {
    /// How many rows.
    pub rows: usize,
    /// The number of values in each embedding.
    pub embedding_width: usize,
    /// None if no row has its own.
    pub activations: Option<Widths>,
    /// None if no row has its own.
    pub attention: Option<Widths>,
    /// None if there are no rows.
    pub quality: Option<Spread>,
    /// Of the rows that have their own.
    pub reward: Option<Spread>,
    /// None if there are no rows.
    pub weight: Option<Spread>,
    /// How many rows have each.
    pub routes: BTreeMap<String, usize>,
    /// How many rows have no route.
    pub rows_without_route: usize,
    /// How often each occurs.
    pub tags: BTreeMap<String, usize>,
    /// How many rows have any context.
    pub rows_with_context: usize,
    /// What each extra holds.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub extras: BTreeMap<String, String>,
}

/// The lengths of a vector, on the rows that have their own.
#[derive(Serialize)]
pub struct Widths {
    /// How many rows.
    pub rows: usize,
    /// The shortest.
    pub min_width: usize,
    /// The longest.
    pub max_width: usize,
}

/// How a number varies over the rows that have it.
#[derive(Serialize)]
pub struct Spread {
    /// How many rows.
    pub rows: usize,
    /// The least.
    pub min: f32,
    /// The middle value, or the mean of the middle two.
    pub median: f32,
    /// The mean.
    pub mean: f32,
    /// The greatest.
    pub max: f32,
}

fn count(names: &Names, codes: impl Iterator<Item = u32>) -> BTreeMap<String, usize> {
    let mut counts = vec![0; names.iter().len()];
    codes.for_each(|code| counts.get_mut(code as usize).into_iter().for_each(|count| *count += 1));
    names
        .iter()
        .zip(counts)
        .filter(|&(_, count)| count > 0)
        .map(|(name, count)| (name.into(), count))
        .collect()
}

impl ExampleSet {
    fn widths(&self, field: VectorField) -> Option<Widths> {
        let widths = || (0..self.len()).filter_map(|row| Some(self.own_vector(field, row)?.len()));
        Some(Widths {
            min_width: widths().min()?,
            max_width: widths().max()?,
            rows: widths().count(),
        })
    }

    fn spread(&self, value: impl Fn(&Scalars) -> Option<f32>) -> Option<Spread> {
        let mut values: Vec<f32> =
            (0..self.len()).filter_map(|row| value(self.scalars(row))).collect();
        values.sort_unstable_by(f32::total_cmp);
        let (rows, min, max) = (values.len(), *values.first()?, *values.last()?);
        let mean = (values.iter().map(|&value| f64::from(value)).sum::<f64>() / rows as f64) as f32;
        Some(Spread {
            rows,
            min,
            median: values[(rows - 1) / 2].midpoint(values[rows / 2]),
            mean,
            max,
        })
    }

    /// Counts, widths and spreads of the set's columns.
    pub fn summary(&self) -> Summary {
        let rows = || 0..self.len();
        let routes = count(&self.annotations().routes, rows().map(|row| self.scalars(row).route));
        let mut tags = Names::default();
        let labels = rows().flat_map(|row| self.list(ListField::Tags, row));
        let tag_codes = Vec::from_iter(labels.map(|label| tags.intern(label)));
        let extras = self.extras().iter().map(|extra| (extra.name.clone(), extra.kind.to_string()));
        Summary {
            rows: self.len(),
            embedding_width: self.width(),
            activations: self.widths(VectorField::Activations),
            attention: self.widths(VectorField::Attention),
            quality: self.spread(|row| Some(row.quality)),
            reward: self.spread(Scalars::own_reward),
            weight: self.spread(|row| Some(row.weight)),
            rows_without_route: self.len() - routes.values().sum::<usize>(),
            routes,
            tags: count(&tags, tag_codes.into_iter()),
            rows_with_context: rows()
                .filter_map(|row| self.list(ListField::Context, row).next())
                .count(),
            extras: extras.collect(),
        }
    }
}
