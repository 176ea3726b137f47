//! The processes of a data-parallel run, and what they work out together.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;
use crate::error::{ensure, invalid};

/// The processes of a data-parallel run. The host brings the transport.
pub trait Peers: Sync {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// How many there are.
    fn world_size(&self) -> usize;

    /// Replaces `values` with their sum over all ranks, with the same bits on each.
    fn sum(&self, values: &mut [f32]) -> Result<()>;

    /// Every rank's `bytes`, in order of rank.
    fn exchange(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;
}

/// The processes that hold the rest of the data, if this one does not have it all.
pub type Shards<'a> = Option<&'a dyn Peers>;

/// Every rank's `ours`, in order of rank.
pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
    peers: Option<&dyn Peers>,
    ours: T,
) -> Result<Vec<T>> {
    let Some(peers) = peers else { return Ok(vec![ours]) };
    let all = peers.exchange(&serde_json::to_vec(&ours).expect("plain data serializes"))?;
    let unreadable =
        |error| invalid!("cannot read another rank's message; is it the same ferrostep? ({error})");
    all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(unreadable)).collect()
}

/// The first rank's complaint, if any has one, with that rank's number.
pub(crate) fn complaint(peers: Option<&dyn Peers>, ours: Option<String>) -> Result<Option<String>> {
    let mut all = exchange(peers, ours)?.into_iter().enumerate();
    Ok(all.find_map(|(rank, text)| Some(format!("rank {rank}: {}", text?))))
}

/// `ours`, if every rank has succeeded. Otherwise all fail, and each names the cause.
pub(crate) fn together<T>(peers: Option<&dyn Peers>, ours: Result<T>) -> Result<T> {
    if peers.is_none() {
        return ours;
    }
    let heard = complaint(peers, ours.as_ref().err().map(ToString::to_string));
    let ours = ours?;
    heard?.map_or(Ok(ours), |cause| Err(invalid!("{cause}")))
}

/// The sum of every shard's values, which they work out [`together`].
pub(crate) fn total<T: AsMut<[f64]>>(shards: Shards, ours: Result<T>) -> Result<T> {
    let mut ours = together(shards, ours)?;
    if let Some(shards) = shards {
        let sums = ours.as_mut();
        let all = shards.exchange(bytemuck::cast_slice(sums))?;
        sums.fill(0.0);
        for bytes in all {
            ensure!(bytes.len() == size_of_val(sums), "the ranks do not have the same model");
            let terms = bytes.as_chunks().0.iter().map(|&term| f64::from_ne_bytes(term));
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
    }
    Ok(ours)
}
