//! Where the peers of a run add up their results, and agree to stop.

use std::sync::Mutex;

use crate::network::Loss;
use crate::runtime::peers::{self, Peers};
use crate::{Error, Result};

/// After the gradient, peers also add up the loss, its weight, and two kinds of wish to stop.
pub(super) const TRAILER: usize = 4;

/// Why a run ends before its last epoch.
pub(super) enum Stop {
    /// The observer has seen enough.
    Satisfied,
    /// The state is sound and worth saving.
    Interrupted(Error),
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(super) type Flow<T = ()> = std::result::Result<T, Stop>;

pub(super) struct Meeting<'a> {
    peers: Option<&'a dyn Peers>,
    /// A wish to stop that the peers have yet to hear of.
    pending: Mutex<Option<Stop>>,
}

impl<'a> Meeting<'a> {
    pub fn new(peers: Option<&'a dyn Peers>) -> Self {
        Self { peers, pending: Mutex::new(None) }
    }

    /// Stops now if alone. Peers must all stop at the same step, so they wait for their next meeting.
    pub fn heed(&self, wish: Option<Stop>) -> Flow {
        match wish {
            Some(stop) if self.peers.is_none() => return Err(stop),
            Some(stop) => {
                self.pending.lock().expect("held only to assign").get_or_insert(stop);
            }
            None => {}
        }
        Ok(())
    }

    /// [`heed`](Self::heed), for the result of a poll.
    pub fn defer(&self, polled: Result<()>) -> Result<()> {
        match self.heed(polled.err().map(Stop::Interrupted)) {
            Err(Stop::Interrupted(error)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Adds up `loss` over the peers, and any gradient, which has room for the trailer at its end.
    pub fn meet(&mut self, gradient: Option<&mut [f32]>, loss: Loss) -> Flow<Loss> {
        let Some(peers) = self.peers else { return Ok(loss) };
        let (pending, alone) =
            (self.pending.get_mut().expect("held only to assign"), &mut [0.0; TRAILER]);
        let values = gradient.unwrap_or(alone);
        *values.last_chunk_mut().expect("it has room") = [
            loss.sum as f32,
            loss.weight as f32,
            f32::from(pending.is_some()),
            f32::from(matches!(pending, Some(Stop::Satisfied))),
        ];
        peers.sum(values)?;
        let &[sum, weight, stopping, satisfied] = values.last_chunk().expect("it has room");
        if stopping == 0.0 {
            return Ok(Loss { sum: sum.into(), weight: weight.into() });
        }
        let ours = match pending.take() {
            _ if satisfied == stopping => return Err(Stop::Satisfied),
            Some(Stop::Interrupted(error)) => Some(error),
            _ => None,
        };
        let cause = peers::complaint(Some(peers), ours.as_ref().map(ToString::to_string))?;
        let theirs = || format!("another rank was interrupted ({})", cause.unwrap_or_default());
        Err(Stop::Interrupted(ours.unwrap_or_else(|| Error::Caller(theirs().into()))))
    }
}
