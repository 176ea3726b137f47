"""Epochs of batches, with a position that can be saved."""

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from . import _core
from ._core import Batch, BatchConfig

if TYPE_CHECKING:
    from .examples import ExampleSet


class Batches:
    """What `ExampleSet.batches` returns. Each `for` over it is the next epoch.

    The order depends only on the data, the settings, the seed and the epoch, in every release.
    Every rank gets the same number of batches, so one of a rank's may be empty.
    """

    __slots__ = ("__weakref__", "_arguments", "_batcher")

    def __init__(
        self,
        data: "ExampleSet",
        config: BatchConfig,
        seed: int,
        sampling: str,
        rank: int,
        world_size: int,
    ) -> None:
        self._batcher = _core.Batcher(data._examples, config, seed, sampling, rank, world_size)
        self._arguments = (data, config, seed, sampling, rank, world_size)

    def __iter__(self) -> Iterator[Batch]:
        return self._batcher.next_epoch()

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return len(self._batcher)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as a small dict that JSON can hold."""
        state: dict[str, Any] = json.loads(self._batcher.state())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` continue from `state`, saved on the same data and settings."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, not {type(state).__name__}")
        self._batcher.restore(json.dumps(dict(state)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments, self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def __repr__(self) -> str:
        return f"<Batches: {len(self):,} an epoch from {self._arguments[0]!r}>"
