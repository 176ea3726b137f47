//! What a model must know of its data before training. Surveys of shards add up.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::data::{ExampleSet, VectorField};
use crate::error::ensure;
use crate::runtime::simd;
use crate::{Poll, Result};

/// Sums over some rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    /// How many there are.
    pub rows: usize,
    /// Of their weights.
    pub weight: f64,
    /// Of weight × quality.
    pub weighted_quality: f64,
    /// Of weight × reward.
    pub weighted_reward: f64,
    /// Of weight × reward².
    pub weighted_square_reward: f64,
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.weight += other.weight;
        self.weighted_quality += other.weighted_quality;
        self.weighted_reward += other.weighted_reward;
        self.weighted_square_reward += other.weighted_square_reward;
    }
}

/// The width of some rows, and their totals.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    /// Of the features; none if there are no rows.
    pub width: Option<usize>,
    /// For each route that a row has.
    pub routes: BTreeMap<String, Totals>,
    /// For the rows that have none.
    pub unrouted: Totals,
    /// The sum of the features' squares.
    pub energy: f64,
}

impl Survey {
    /// Reads every row, and refuses features that cannot be trained on.
    pub fn of(set: &ExampleSet, features: VectorField, poll: Poll) -> Result<Self> {
        let names = &set.annotations().routes;
        let (mut survey, mut by_code) =
            (Self::default(), vec![Totals::default(); names.iter().len()]);
        for scalars in (0..set.len()).map(|row| set.scalars(row)) {
            let (weight, reward) = (f64::from(scalars.weight), f64::from(scalars.get_reward()));
            *by_code.get_mut(scalars.route as usize).unwrap_or(&mut survey.unrouted) += Totals {
                rows: 1,
                weight,
                weighted_quality: weight * f64::from(scalars.quality),
                weighted_reward: weight * reward,
                weighted_square_reward: weight * reward * reward,
            };
        }
        survey.routes = names
            .iter()
            .zip(by_code)
            .filter(|(_, totals)| totals.rows > 0)
            .map(|(name, totals)| (name.into(), totals))
            .collect();
        survey.width = (!set.is_empty()).then_some(set.common_width(features, 0..set.len())?);
        let energy = |row| f64::from(simd::sum_by(set.vector(features, row), |x| x * x));
        set.scan(
            poll,
            |rows| rows.map(energy).sum::<f64>(),
            |sum| {
                survey.energy += sum;
                Ok(())
            },
        )?;
        ensure!(
            survey.energy.is_finite(),
            "{} holds values that are not finite, or whose squares overflow f32",
            features.name()
        );
        Ok(survey)
    }

    /// Adds another shard's rows.
    pub fn merge(&mut self, other: Self) -> Result<()> {
        if let (Some(ours), Some(theirs)) = (self.width, other.width) {
            ensure!(ours == theirs, "one shard's rows have {ours} values and another's {theirs}");
        }
        self.width = self.width.or(other.width);
        for (route, totals) in other.routes {
            *self.routes.entry(route).or_default() += totals;
        }
        self.unrouted += other.unrouted;
        self.energy += other.energy;
        Ok(())
    }

    /// Over all rows, or only those that have a route.
    pub fn totals(&self, routed_only: bool) -> Totals {
        let mut sum = if routed_only { Totals::default() } else { self.unrouted };
        self.routes.values().for_each(|&totals| sum += totals);
        sum
    }
}
