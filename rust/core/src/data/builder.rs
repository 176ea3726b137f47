use super::columns::check_same_width;
use super::{Annotations, Columns, ExampleSet, NO_ROUTE, Scalars, VectorsBuilder};
use crate::Result;
use crate::error::invalid;
use crate::records::{Record, TrainingExample};

/// Builds an [`ExampleSet`] one example at a time.
#[derive(Default)]
pub struct Builder {
    vectors: [VectorsBuilder; 3],
    annotations: Annotations,
    /// The embedding width that every row must have, once known.
    pub(super) width: Option<usize>,
}

impl Builder {
    pub fn rows(&self) -> usize {
        self.annotations.scalars.len()
    }

    /// Adds the example if it is valid and as wide as the others.
    pub fn push(&mut self, example: &TrainingExample) -> Result<()> {
        example.validate()?;
        let TrainingExample {
            embedding,
            activations,
            attention,
            quality,
            reward,
            route,
            context,
            weight,
            tags,
        } = example;
        check_same_width(embedding.len(), *self.width.get_or_insert(embedding.len()))?;
        let vectors = [Some(&embedding[..]), activations.as_deref(), attention.as_deref()];
        self.vectors
            .iter_mut()
            .zip(vectors)
            .try_for_each(|(column, vector)| column.push(vector))?;
        let (row, annotations) = (self.rows(), &mut self.annotations);
        annotations.context.push(row, context);
        annotations.tags.push(row, tags);
        annotations.scalars.push(Scalars {
            quality: *quality,
            reward: reward.unwrap_or(f32::NAN),
            weight: *weight,
            route: route.as_ref().map_or(NO_ROUTE, |route| annotations.routes.intern(route)),
        });
        Ok(())
    }

    /// Moves the rows of `other`, which was held to this builder's width, here.
    pub(super) fn take_from(&mut self, other: &mut Self) -> Result<()> {
        self.width = self.width.or(other.width);
        self.vectors
            .iter_mut()
            .zip(&mut other.vectors)
            .try_for_each(|(ours, theirs)| ours.take_from(theirs))?;
        self.annotations.append(&std::mem::take(&mut other.annotations))
    }

    /// A hint that the set will grow to this many times its size.
    pub fn expect_growth(&mut self, factor: f64) {
        self.vectors.iter_mut().for_each(|column| column.expect_growth(factor));
    }

    pub fn finish(self) -> Result<ExampleSet> {
        let width = self.width.ok_or_else(|| invalid!("there are no examples"))?;
        let [embedding, activations, attention] = self.vectors.map(VectorsBuilder::finish);
        Ok(ExampleSet::whole(
            Columns { embedding, activations, attention, annotations: self.annotations },
            width,
        ))
    }
}
