//! What tells one set from another.

use std::hash::Hasher;

use twox_hash::XxHash3_64;

use super::{ExampleSet, ListField, VectorField};
use crate::{Poll, Result};

impl ExampleSet {
    /// A hash of the nine fields of every row, however they are stored. Saved positions and checkpoints
    /// hold it, so it must never change.
    pub fn fingerprint(&self, poll: Poll) -> Result<String> {
        let hash_row = |row: usize| {
            let scalars = self.scalars(row);
            let small =
                [scalars.quality, scalars.own_reward().unwrap_or(f32::INFINITY), scalars.weight];
            let mut hash = XxHash3_64::oneshot(bytemuck::bytes_of(&small));
            let mut mix = |part: Option<&[u8]>| {
                hash = part.map_or(!hash, |bytes| XxHash3_64::oneshot_with_seed(hash, bytes))
            };
            for field in [VectorField::Embedding, VectorField::Activations, VectorField::Attention]
            {
                mix(self.own_vector(field, row).map(bytemuck::cast_slice));
            }
            mix(self.route(row).map(str::as_bytes));
            for field in [ListField::Context, ListField::Tags] {
                self.list(field, row).for_each(|label| mix(Some(label.as_bytes())));
                mix(None);
            }
            hash
        };
        let mut hasher = XxHash3_64::new();
        self.scan(
            poll,
            |rows| rows.map(hash_row).collect::<Vec<_>>(),
            |hashes| {
                hasher.write(bytemuck::cast_slice(&hashes));
                Ok(())
            },
        )?;
        Ok(format!("{} rows, {:016x}", self.len(), hasher.finish()))
    }
}
