"""Epochs of batches, with a position that can be saved."""

import functools
import itertools
import json
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar, cast

from . import _core, _frameworks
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
    sampling: Sampling | Literal["sampler"]
    seed: int


class _Data(Protocol):
    _examples: _core.Examples


class Cursor:
    """A place in an epoch. Each pass has its own, so an abandoned pass cannot move the position."""

    _ticks: Iterator[bool] | None = None

    def __init__(self, epoch: int = 0, batch: int = 0, is_started: bool = False) -> None:
        self.epoch, self._first, self.is_started = epoch, batch, is_started

    @property
    def batch(self) -> int:
        """The epoch's batches that have been handed out."""
        return self._first + sys.maxsize - operator.length_hint(self._ticks, sys.maxsize)

    def counting(self, batches: Iterable[T]) -> Iterator[T]:
        """Moves on with each batch. A generator would add a twentieth to a small batch's time."""
        self._ticks = itertools.repeat(True, sys.maxsize)
        return itertools.compress(batches, self._ticks)


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not 0 <= operator.index(value) < 2**64:
        raise ValueError(f"{name} must be neither negative nor above 2**64 - 1, got {value}")
    return operator.index(value)


class Epochs:
    """What `Batches` and `ferrostep.torch.Loader` share: each `for` is the next epoch."""

    # Whether a loaded position is waiting for its first batch.
    _is_restored = False
    # The epoch that `set_epoch` named last.
    _named: int | None = None
    # Our epoch's number minus the caller's, which differ if the caller lost count on resuming.
    _lead = 0
    # The batches of the next named epoch that have been handed out already.
    _head_start = 0

    def __init__(self, data: _Data) -> None:
        self._data, self._cursor = data, Cursor()

    def __len__(self) -> int:
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """What the order depends on, besides the data."""
        raise NotImplementedError

    def _adopt_seed(self, state: Mapping[str, Any]) -> None:
        """Takes a position's seed, if none was given."""

    def _advances(self) -> bool:
        """Whether a second pass with no `set_epoch` is another epoch."""
        return True

    @functools.cached_property
    def _fingerprint(self) -> str:
        return self._data._examples.fingerprint()

    def _fit(self) -> _frameworks.Fit | None:
        """The Lightning run that trains on these batches, if the caller is part of one."""
        if (trainer := _frameworks.running_trainer()) is None:
            return None
        fit = _frameworks.Fit(trainer)
        if not any(_epochs_of(loader) is self for loader in fit.loaders):
            return None
        for loader, position in fit.take_positions():
            if isinstance(epochs := _epochs_of(loader), Epochs):
                (epochs.load_state_dict if fit.is_restarting else epochs._adopt_seed)(position)
        return fit

    def _start(self) -> Cursor:
        """The cursor of a new pass."""
        fit, cursor = self._fit(), self._cursor
        if fit and fit.is_evaluating:
            # Validating on the training batches leaves their position alone.
            return Cursor(cursor.epoch)
        epoch, batch = (cursor.epoch + 1, 0) if cursor.is_started else (cursor.epoch, cursor.batch)
        self._head_start = 0
        if self._is_restored and fit and len(self):
            epoch, batch, first = fit.resume(epoch, batch, len(self), self._advances())
            self._lead = first - (self._named or 0)
            if fit.ends_after_one_batch:
                self._lead, self._head_start = self._lead - 1, batch + 1
        elif self._is_restored and self._named is not None:
            if batch == len(self) and self._named > epoch:
                epoch, batch = epoch + 1, 0
            self._lead = epoch - self._named
        self._is_restored, self._cursor = False, Cursor(epoch, batch, is_started=True)
        return self._cursor

    def _walk(self, batches: Callable[[int, int], Iterable[T]]) -> Iterator[T]:
        """One pass. `batches` takes the epoch, and how many of its batches to skip."""

        # The pass starts at its first batch, since Lightning names the epoch only after `iter`.
        def stages() -> Iterator[Iterator[T]]:
            cursor = self._start()
            yield cursor.counting(batches(cursor.epoch, cursor.batch))
            if cursor is self._cursor:
                self._cursor = Cursor(cursor.epoch + 1)

        return itertools.chain.from_iterable(stages())

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next `for` is, counted from 0. A loop need not call this.

        After `load_state_dict`, no batch is lost or repeated: an unfinished epoch is finished
        first, and a finished one is passed over if `epoch` is later.
        """
        epoch, fit = _count("epoch", epoch), self._fit()
        if fit and fit.is_evaluating:
            return
        self._named = epoch
        if not self._is_restored:
            self._cursor = Cursor(max(epoch + self._lead, 0), self._head_start)

    def state_dict(self) -> Position:
        """The position after the last batch handed out, as a small dict that JSON can hold."""
        self._fit()
        place = {"version": 1, "epoch": self._cursor.epoch, "batch": self._cursor.batch}
        return cast(Position, {**place, "data": self._fingerprint, **self._settings()})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` continue from `state`, saved on the same data and settings.

        The position belongs to the epoch that was running. If it was saved on that epoch's last
        batch, the next `for` is empty, unless `set_epoch` names a later epoch.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, not {type(state).__name__}")
        for key, ours in {"version": 1, "data": self._fingerprint, **self._settings()}.items():
            if state.get(key) != ours:
                was, now = (json.dumps(it, default=repr) for it in (state.get(key), ours))
                raise ValueError(
                    "the saved position does not belong to these batches: "
                    f"{key} was {was} and is now {now}"
                )
        epoch, batch = (_count(f"the saved {key}", state.get(key)) for key in ("epoch", "batch"))
        if batch and batch > len(self):
            raise ValueError(f"the saved batch, {batch}, is past the end of an epoch")
        self._cursor, self._is_restored, self._named = Cursor(epoch, batch), True, None


def _epochs_of(loader: Any) -> Any:
    """A `Loader` has its epochs, and `Batches` are their own."""
    return getattr(loader, "_order", loader)


class Batches(Epochs):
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

    #: There is none. Lightning looks for it wherever there is a `sampler`.
    batch_sampler = None

    def __init__(
        self,
        data: _Data,
        config: BatchConfig,
        seed: int,
        sampling: Sampling,
        rank: int,
        world_size: int,
    ) -> None:
        super().__init__(data)
        self._arguments = (data, config, seed, sampling, rank, world_size)
        self._batcher = _core.Batcher(data._examples, *self._arguments[1:], False)

    def __iter__(self) -> Iterator[Batch]:
        return self._walk(self._batcher.epoch)

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return len(self._batcher)

    def _settings(self) -> dict[str, Any]:
        _, config, seed, sampling, _, _ = self._arguments
        batching = {key: getattr(config, key) for key in BatchOptions.__annotations__}
        return {**batching, "sampling": str(sampling), "seed": int(seed)}

    @property
    def sampler(self) -> SimpleNamespace:
        """Where frameworks, and loops written for a `DataLoader`, look for `set_epoch`."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments, self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def __repr__(self) -> str:
        return f"<Batches: {len(self):,} an epoch from {self._data!r}>"
