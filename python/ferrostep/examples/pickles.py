"""What a pickle holds of a set's examples, in each version."""

from typing import Any

import numpy as np

from .. import _core
from . import columns
from .loading import Flat, Loading
from .selection import VECTOR_FIELDS

_VERSION = 2


def state_of(examples: _core.Examples) -> dict[str, Any]:
    return {
        "version": _VERSION,
        "columns": examples.to_columns() if len(examples) else None,
        "extras": {name: examples.extra(name) for name in examples.extras()},
        "width": examples.width(),
    }


def _from_version_1(flat: Flat) -> Flat:
    """It had each vector field in a list, and NaN for no reward."""
    return {
        **flat,
        **{field: flat[field][0] for field in VECTOR_FIELDS},
        "quality": (flat["quality"], None),
        "reward": (flat["reward"], np.isnan(flat["reward"])),
        "weight": (flat["weight"], None),
    }


def examples_of(state: dict[str, Any]) -> _core.Examples:
    if state["version"] > _VERSION:
        raise ValueError(
            f"this ExampleSet was pickled by a newer ferrostep (version {state['version']})"
        )
    extras = [columns.extra(name, values) for name, values in state.get("extras", {}).items()]
    if state["columns"] is None:
        return _core.Examples.empty(state["width"], extras)
    flat = _from_version_1(state["columns"]) if state["version"] == 1 else state["columns"]
    # The arrays have just been unpickled, so nobody else has them.
    with Loading("shared", "raise", state.get("extras", {})) as loading:
        loading.add({**flat, "extras": extras}, len(flat["quality"][0]))
        return loading.intake.finish()[0]
