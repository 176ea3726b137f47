"""Lets `set_optimizer_state_dict(full_state_dict=True)` load state of any format.

It does not hand the saved state dict over. It takes the optimizer's own as a template, and writes
the saved entries over that. An entry that the template lacks fails, or reaches only rank 0, and one
that the saved state lacks stays as it was. So our template has a blank for every possible entry.
"""

from typing import Any

import torch
from torch import Tensor

from .state import ARRAYS, MASTERS, MOMENTS, TORCHS_ARRAYS, State
from .tensors import is_dtensor

_OWN_SETTINGS = ("moments", "lazy", "max_grad_norm", "state_version")


def _with_blanks(state: State) -> State:
    arrays = {name: state[name] for name in ARRAYS.intersection(state)}
    if not arrays:
        return state
    blank = torch.empty(0, dtype=torch.bool, device=next(iter(arrays.values())).device)
    # A DTensor tells torch how to shard what is saved, but its collectives cannot send int16.
    shards = {name: it for name, it in arrays.items() if is_dtensor(it) and it.is_floating_point()}
    return state | dict.fromkeys(sorted(ARRAYS), blank) | shards


def template(state_dict: dict[str, Any]) -> dict[str, Any]:
    states = {key: _with_blanks(state) for key, state in state_dict["state"].items()}
    groups = [dict.fromkeys(_OWN_SETTINGS) | group for group in state_dict["param_groups"]]
    return state_dict | {"state": states, "param_groups": groups}


def filled_in(merged: State, present: State) -> State:
    """What was saved, out of a state that may be a template. If nothing was, the present state."""
    blanks = {
        name
        for name in ARRAYS.intersection(merged)
        if isinstance(merged[name], Tensor) and merged[name].dtype is torch.bool
    }
    if not blanks:
        return merged
    if blanks == ARRAYS:
        return present
    # Whatever took a blank's place is saved state, and our shards of another format give way to it.
    saved = {name for name in ARRAYS - blanks if not is_dtensor(merged[name])}
    stale: set[str] = set()
    if saved.intersection(MASTERS):
        stale.update(MASTERS)
    if saved - {*TORCHS_ARRAYS, *MASTERS}:
        stale.update(MOMENTS)
    return {name: value for name, value in merged.items() if name not in blanks | (stale - saved)}
