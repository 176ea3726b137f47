"""Batches of an `ExampleSet` as dicts of tensors, in place of a `DataLoader`."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, Unpack

import torch
import torch.distributed

from .. import _core
from .._config import resolve
from .._core import BatchConfig
from ..batches import BatchOptions, Epochs, Position, Sampling
from ..examples import ExampleSet
from ..examples.selection import FIELDS
from ..examples.tensors import Row, default_keys
from .threads import openmp_entry_points

T = TypeVar("T")


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class _RowNumbers:
    def __init__(self, loader: "Loader") -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        loader = self._loader
        batches, loader._is_restored = loader._current().next_epoch(), False
        return (batch.index.tolist() for batch in loader._reported(batches))


class Loader(Epochs[dict[str, Any]]):
    """Batches as dicts of tensors, for your own loop, Lightning or accelerate.

    A batch has `embedding`, `quality`, `reward`, `weight`, `index` and each extra, with text as
    lists. It also has `route`, `activations` and `attention` if the set does. Each `for` is the
    next epoch, and unlike a `DataLoader` it shuffles unless told not to.

    Args:
        data: The examples.
        config: Batch settings, which keywords override.
        seed: What the order follows from. It must be the same on every rank.
        sampling: As for `ExampleSet.batches`.
        rank: This process's rank. It is found from `torch.distributed` if left out.
        world_size: The number of ranks, likewise. 1 gives every rank all the rows.
        keys: The fields and extras that a batch has, if not the usual ones.
        **options: `batch_size`, which is for each rank, `shuffle` and `drop_last`. All ranks get
            batches of the same sizes: as with `DistributedSampler`, the last is filled up with
            fewer than `world_size` repeated rows.

    Example:
        >>> import ferrostep as fs
        >>> from ferrostep.torch import Loader
        >>> data = fs.ExampleSet.from_arrays([[0.0], [1.0], [2.0]], extras={"y": [7, 8, 9]})
        >>> [batch["y"] for batch in Loader(data, batch_size=2, shuffle=False)]
        [tensor([7, 8]), tensor([9])]
    """

    # accelerate copies this to the `DataLoader` that it makes. Its own default would need workers.
    prefetch_factor = None

    def __init__(
        self,
        data: ExampleSet,
        config: BatchConfig | None = None,
        *,
        seed: int = 0,
        sampling: Sampling = "uniform",
        rank: int | None = None,
        world_size: int | None = None,
        keys: Iterable[str] | None = None,
        **options: Unpack[BatchOptions],
    ) -> None:
        if not isinstance(data, ExampleSet):
            raise TypeError(f"data must be an ExampleSet, not {type(data).__name__}")
        usual = default_keys(data._examples)
        self._keys = usual if keys is None else [keys] if isinstance(keys, str) else list(keys)
        known = list(dict.fromkeys([*usual, *FIELDS]))
        if unknown := [key for key in self._keys if key not in known]:
            raise ValueError(f"keys: {_core.unknown_field_message(str(unknown[0]), known)}")
        self.dataset = data
        self._config = resolve(BatchConfig, "config", config, **options)
        self._seed, self._sampling, self._given = seed, sampling, (rank, world_size)
        self._build(self._place())

    @property
    def batch_size(self) -> int:
        """The rows in a batch, on each rank."""
        return self._config.batch_size

    @property
    def drop_last(self) -> bool:
        """Whether a short last batch is left out."""
        return self._config.drop_last

    def _place(self) -> tuple[int, int]:
        rank, world_size = self._given
        if world_size is None:
            world_size = torch.distributed.get_world_size() if _is_distributed() else 1
        if rank is None and world_size != 1 and not _is_distributed():
            raise ValueError("world_size needs a rank, since torch.distributed is not running")
        if rank is None:
            rank = 0 if world_size == 1 else torch.distributed.get_rank()
        return rank, world_size

    def _build(self, place: tuple[int, int]) -> None:
        examples, settings = self.dataset._examples, (self._config, self._seed, self._sampling)
        self._batcher, self._built_for = _core.Batcher(examples, *settings, *place, True), place
        self._tensors = _core.Tensors(examples, self._keys, torch.Tensor, openmp_entry_points())

    def _current(self) -> _core.Batcher:
        # Lightning starts the process group only after it has been given the loader.
        if (place := self._place()) != self._built_for:
            restored = super().state_dict() if self._is_restored else None
            epoch, batch = self._batcher.position()
            self._build(place)
            self._batcher.seek(epoch + bool(batch), 0)
            if restored is not None:
                self.load_state_dict(restored)
        return self._batcher

    def _epoch(self) -> Iterator[dict[str, Any]]:
        return self._reported(self._tensors.next_epoch(self._current()))

    @property
    def batch_sampler(self) -> Iterable[list[int]]:
        """Each batch's rows, from which accelerate's `skip_first_batches` makes a `DataLoader`."""
        return _RowNumbers(self)

    def collate_fn(self, rows: Sequence[Row]) -> dict[str, Any]:
        """The batch of these rows, for such a `DataLoader`."""
        batch = self._tensors.of([row.index for row in rows])
        if self._sampling != "uniform" and "weight" in batch:
            batch["weight"].fill_(1)
        return batch

    def _reported(self, batches: Iterator[T]) -> Iterator[T]:
        accelerate = sys.modules.get("accelerate.state")
        if accelerate is None or not accelerate.is_initialized():
            return batches
        return self._reporting(batches, accelerate.GradientState())

    def _reporting(self, batches: Iterator[T], state: Any) -> Iterator[T]:
        """Tells accelerate of the last batch, as its own loaders do.

        `accumulate` then steps there, and `gather_for_metrics` drops the repeated rows.
        """
        total = self.batch_size * self._built_for[1]
        self.remainder = -1 if self.drop_last else len(self.dataset) % total
        state._add_dataloader(self)
        try:
            for number, batch in enumerate(batches, self._batcher.position()[1] + 1):
                self.end_of_dataloader = number == len(self._batcher)
                yield batch
        finally:
            state._remove_dataloader(self)

    def state_dict(self) -> Position:
        """The position after the last batch handed out. It is the same on every rank."""
        # Once the process group has ended, the position is still that of the run under it.
        if _is_distributed():
            self._current()
        return super().state_dict()

    def __getstate__(self) -> dict[str, Any]:
        plain = {key: it for key, it in vars(self).items() if key not in ("_batcher", "_tensors")}
        return {"version": 1, "attributes": plain, "position": self._batcher.position()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self._build(self._built_for)
        self._batcher.seek(*state["position"])

    def __repr__(self) -> str:
        return f"<Loader: {len(self):,} batches an epoch from {self.dataset!r}>"
