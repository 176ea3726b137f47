"""Epochs of batches, with a position that can be saved."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypedDict, TypeVar

from . import _core
from ._core import Batch, BatchConfig

T = TypeVar("T")
Sampling: TypeAlias = Literal["uniform", "weighted", "balanced"]


class BatchOptions(TypedDict, total=False):
    """The fields of a `BatchConfig` that batching uses, as keywords."""

    batch_size: int
    shuffle: bool
    drop_last: bool


class Position(TypedDict):
    """A place in the sequence of batches, and what that sequence depends on."""

    version: int
    epoch: int
    batch: int
    data: str
    batch_size: int
    shuffle: bool
    drop_last: bool
    sampling: Sampling
    seed: int


class _Data(Protocol):
    _examples: _core.Examples


class Epochs(Generic[T]):
    """What `Batches` and `ferrostep.torch.Loader` share: each `for` is the next epoch."""

    _batcher: _core.Batcher
    # Whether a loaded position is waiting for its first batch.
    _is_restored = False
    # Our epoch's number minus the caller's, which differ if the caller lost count on resuming.
    _lead = 0
    # The epoch that `set_epoch` moved on to from a loaded, finished one.
    _moved_to: int | None = None

    def _epoch(self) -> Iterator[T]:
        raise NotImplementedError

    def _current(self) -> _core.Batcher:
        return self._batcher

    def _start(self) -> Iterator[T]:
        epoch = self._epoch()
        self._is_restored = False
        return epoch

    def __iter__(self) -> Iterator[T]:
        # The epoch starts at its first batch, since Lightning names it only after `iter`.
        return itertools.chain.from_iterable(map(Epochs._start, [self]))

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return len(self._current())

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next `for` is, counted from 0. A loop need not call this.

        After `load_state_dict`, no batch is lost or repeated: an unfinished epoch is finished
        first, and a finished one is passed over if `epoch` is later.
        """
        batcher = self._current()
        saved, batch = batcher.position()
        # Resuming towards `max_steps`, Lightning ends that epoch after one batch. It goes on.
        if (saved, batch) == (self._moved_to, 1) and len(batcher) > 1:
            self._is_restored, self._moved_to = True, None
        if not self._is_restored:
            batcher.seek(max(epoch + self._lead, 0) if self._lead else epoch, 0)
            return
        if batch == len(batcher) and epoch > saved:
            saved, batch, self._moved_to = saved + 1, 0, saved + 1
        batcher.seek(saved, batch)
        self._lead = saved - epoch

    @property
    def sampler(self) -> SimpleNamespace:
        """Where frameworks, and loops written for a `DataLoader`, look for `set_epoch`."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    @property
    def batch_sampler(self) -> Iterable[list[int]] | None:
        """There is none. Lightning looks for it wherever there is a `sampler`."""
        return None

    def state_dict(self) -> Position:
        """The position after the last batch handed out, as a small dict that JSON can hold."""
        state: Position = json.loads(self._batcher.state())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` continue from `state`, saved on the same data and settings.

        The position belongs to the epoch that was running. If it was saved on that epoch's last
        batch, the next `for` is empty, unless `set_epoch` names a later epoch.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, not {type(state).__name__}")
        self._current().restore(json.dumps(dict(state)))
        self._is_restored = True


class Batches(Epochs[Batch]):
    """What `ExampleSet.batches` returns. Each `for` over it is the next epoch.

    The order depends only on the data, the settings, the seed and the epoch, in every release.
    Every rank gets the same number of batches, so one of a rank's may be empty.

    Example:
        >>> import ferrostep as fs
        >>> data = fs.ExampleSet.from_arrays([[0.0], [1.0], [2.0]])
        >>> batches = data.batches(batch_size=2, shuffle=False)
        >>> next(iter(batches)).index.tolist()
        [0, 1]
        >>> resumed = data.batches(batch_size=2, shuffle=False)
        >>> resumed.load_state_dict(batches.state_dict())
        >>> [batch.index.tolist() for batch in resumed]
        [[2]]
    """

    def __init__(
        self,
        data: _Data,
        config: BatchConfig,
        seed: int,
        sampling: Sampling,
        rank: int,
        world_size: int,
    ) -> None:
        self._arguments = (data, config, seed, sampling, rank, world_size)
        self._batcher = _core.Batcher(data._examples, *self._arguments[1:], False)

    def _epoch(self) -> Iterator[Batch]:
        return self._batcher.next_epoch()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments, self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def __repr__(self) -> str:
        return f"<Batches: {len(self):,} an epoch from {self._arguments[0]!r}>"
