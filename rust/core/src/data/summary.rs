//! What a set holds, at a glance.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{ExampleSet, Names, Scalars, VectorField};

#[derive(Serialize)]
pub struct Summary {
    pub rows: usize,
    pub embedding_width: usize,
    pub activations: Option<Widths>,
    pub attention: Option<Widths>,
    pub quality: Option<Spread>,
    /// Of the rows that have their own.
    pub reward: Option<Spread>,
    pub weight: Option<Spread>,
    /// How many rows have each.
    pub routes: BTreeMap<String, usize>,
    pub rows_without_route: usize,
    pub tags: BTreeMap<String, usize>,
    pub rows_with_context: usize,
}

#[derive(Serialize)]
pub struct Widths {
    pub rows: usize,
    pub min_width: usize,
    pub max_width: usize,
}

#[derive(Serialize)]
pub struct Spread {
    pub rows: usize,
    pub min: f32,
    pub median: f32,
    pub mean: f32,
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

    pub fn summary(&self) -> Summary {
        let (annotations, stored) =
            (self.annotations(), || (0..self.len()).map(|row| self.stored(row)));
        let routes = count(&annotations.routes, stored().map(|row| annotations.scalars[row].route));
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
            tags: count(
                &annotations.tags.names,
                stored().flat_map(|row| annotations.tags.codes(row)).copied(),
            ),
            rows_with_context: stored()
                .filter(|&row| !annotations.context.codes(row).is_empty())
                .count(),
        }
    }
}
