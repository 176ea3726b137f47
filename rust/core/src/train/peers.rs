use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;
use crate::error::invalid;

/// The processes of a data-parallel run. The host brings the transport.
pub trait Peers: Sync {
    fn rank(&self) -> usize;

    fn world_size(&self) -> usize;

    /// Replaces `values` with their sum over all ranks, with the same bits on each.
    fn sum(&self, values: &mut [f32]) -> Result<()>;

    /// Every rank's `bytes`, in order of rank.
    fn exchange(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;
}

/// Every rank's `ours`, in order of rank.
pub(super) fn exchange<T: Serialize + DeserializeOwned>(
    peers: Option<&dyn Peers>,
    ours: T,
) -> Result<Vec<T>> {
    let Some(peers) = peers else { return Ok(vec![ours]) };
    let all = peers.exchange(&serde_json::to_vec(&ours).expect("plain data serializes"))?;
    let unreadable =
        |error| invalid!("cannot read another rank's message; is it the same ferrostep? ({error})");
    all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(unreadable)).collect()
}
