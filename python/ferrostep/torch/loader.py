"""A `DataLoader` for an `ExampleSet`, whose batches the engine gathers."""

import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler, get_worker_info

from .. import _core
from .._config import resolve
from .._core import BatchConfig
from ..batches import BatchOptions, Cursor, Position, Sampling
from ..examples import ExampleSet
from ..examples.selection import FIELDS
from ..examples.tensors import Row, default_keys
from .order import Order
from .samplers import sampler_of
from .threads import openmp_entry_points

# The options of a `DataLoader` that have no say in which rows a batch has.
_FETCHING = inspect.signature(DataLoader).parameters.keys() - {
    *BatchOptions.__annotations__,
    *("dataset", "sampler", "batch_sampler"),
}


@dataclass
class _Collate:
    """Makes a loader's batch of any rows."""

    data: ExampleSet
    keys: list[str]
    is_weighted: bool = False

    def _new_tensors(self, openmp: tuple[int, int] | None) -> _core.Tensors:
        return _core.Tensors(self.data._examples, self.keys, torch.Tensor, openmp)

    @functools.cached_property
    def tensors(self) -> _core.Tensors:
        return self._new_tensors(openmp_entry_points())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.data, self.keys, self.is_weighted)

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        # torch's threads do not survive the fork that makes a worker.
        tensors = self._new_tensors(None) if get_worker_info() else self.tensors
        batch = tensors.of([row.index for row in rows])
        if self.is_weighted and "weight" in batch:
            batch["weight"].fill_(1)
        return batch


def _checked_keys(data: ExampleSet, keys: Iterable[str] | None) -> list[str]:
    usual = default_keys(data._examples)
    keys = usual if keys is None else [keys] if isinstance(keys, str) else list(keys)
    known = list(dict.fromkeys([*usual, *FIELDS]))
    if unknown := [key for key in keys if key not in known]:
        raise ValueError(f"keys: {_core.unknown_field_message(str(unknown[0]), known)}")
    return keys


class Loader(DataLoader[Any]):
    """A `DataLoader` of dicts of tensors, for your own loop, Lightning or accelerate.

    A batch has `embedding`, `quality`, `reward`, `weight`, `index` and each extra, with text as
    lists. It also has `route`, `activations` and `attention` if the set does. Each `for` is the
    next epoch, and unlike torch's class it shuffles unless told not to.

    Args:
        data: The examples.
        config: Batch settings, which keywords override.
        seed: What the order follows from. It must be the same on every rank. If left out, it is
            drawn from torch's generator, or taken from a loaded position.
        sampling: As for `ExampleSet.batches`.
        rank: This process's rank. It is found from `torch.distributed` if left out, except that
            Lightning and accelerate divide the rows themselves.
        world_size: The number of ranks, likewise. 1 gives every rank all the rows.
        keys: The fields and extras that a batch has, if not the usual ones.
        **options: `batch_size`, which is for each rank, `shuffle`, `drop_last`, and any other
            option of a `DataLoader`. Workers only make it slower.

    Example:
        >>> import ferrostep as fs
        >>> from ferrostep.torch import Loader
        >>> data = fs.ExampleSet.from_arrays([[0.0], [1.0], [2.0]], extras={"y": [7, 8, 9]})
        >>> [batch["y"] for batch in Loader(data, batch_size=2, shuffle=False)]
        [tensor([7, 8]), tensor([9])]
    """

    def __init__(
        self,
        data: ExampleSet | None = None,
        config: BatchConfig | None = None,
        *,
        seed: int | None = None,
        sampling: Sampling = "uniform",
        rank: int | None = None,
        world_size: int | None = None,
        keys: Iterable[str] | None = None,
        **options: Any,
    ) -> None:
        # Lightning builds a loader again from its public attributes, with a sampler of its own.
        data = options.pop("dataset", data)
        sampler, batch_sampler = options.pop("sampler", None), options.pop("batch_sampler", None)
        if not isinstance(data, ExampleSet):
            raise TypeError(f"data must be an ExampleSet, not {type(data).__name__}")
        fetching = {name: options.pop(name) for name in _FETCHING & options.keys()}
        self.config = config = resolve(BatchConfig, "config", config, **options)
        self.seed, self.rank, self.world_size = seed, rank, world_size
        self.keys = _checked_keys(data, keys)
        # Lightning's samplers divide weighted draws among ranks, or switch them off to overfit.
        is_lightnings = isinstance(sampler, DistributedSampler | SequentialSampler)
        if sampling in ("weighted", "balanced") and not (sampler is None or is_lightnings):
            raise ValueError(f'sampling="{sampling}" and a sampler cannot both choose the rows')

        order = Order(data, config, seed, sampling, (rank, world_size), fetching.get("generator"))
        collate = _Collate(data, self.keys)
        if isinstance(fetching.get("collate_fn"), _Collate | None):
            fetching["collate_fn"] = collate
        is_own = sampler is None and batch_sampler is None
        batching = {name: options[name] for name in BatchOptions.__annotations__ if name in options}
        if batch_sampler is None:
            batching |= {"batch_size": config.batch_size, "drop_last": config.drop_last}
        if is_own:
            sampler = sampler_of(order, has_rank=(rank, world_size) != (None, None))
            batching.pop("shuffle", None)
        rows = {"dataset": data, "sampler": sampler, "batch_sampler": batch_sampler}
        super().__init__(**rows, **batching, **fetching)
        if not is_own:
            order.follow(vars(self)["batch_sampler"], sampler)
        self._order, self.sampling = order, order.sampling
        collate.is_weighted = order.sampling != "uniform"

    @property
    def batch_sampler(self) -> Any:
        """Each batch's rows, for a framework to build its own loader on."""
        # The seed is drawn by now, before a checkpoint can set torch's generator to a later state.
        self._order.seed()
        return vars(self)["batch_sampler"]

    @batch_sampler.setter
    def batch_sampler(self, batches: Any) -> None:
        vars(self)["batch_sampler"] = batches

    def _epoch(self, epoch: int, skipped: int) -> Iterable[dict[str, Any]]:
        order, collate = self._order, self.collate_fn
        if self.num_workers or self.pin_memory or not isinstance(collate, _Collate):
            fetching = {name: getattr(self, name) for name in _FETCHING}
            rows = order.batch_rows(epoch, skipped)
            return DataLoader(self.dataset, batch_sampler=rows, **fetching)
        if order.followed is not None:
            return map(collate.tensors.of, order.batch_rows(epoch, skipped))
        return collate.tensors.epoch(order.batcher(), epoch, skipped)

    def __iter__(self) -> Iterator[dict[str, Any]]:  # type: ignore[override]
        return self._order._walk(self._epoch)

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return len(self._order)

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next `for` is, as `Batches.set_epoch` does."""
        self._order.set_epoch(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def state_dict(self) -> Position:
        """The position after the last batch handed out. It is the same on every rank."""
        return self._order.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` continue from `state`, as `Batches.load_state_dict` does."""
        self._order.load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": 2, "attributes": vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state["attributes"]
        if state["version"] > 1:
            vars(self).update(saved)
            return
        rank, world_size = saved["_given"]
        settings = {name: saved[f"_{name}"] for name in ("config", "seed", "sampling", "keys")}
        Loader.__init__(self, saved["dataset"], rank=rank, world_size=world_size, **settings)
        progress = {name: saved[name] for name in ("_is_restored", "_lead") if name in saved}
        cursor = Cursor(*state["position"])
        vars(self._order).update(progress, _cursor=cursor, _place=saved["_built_for"])

    def __repr__(self) -> str:
        return f"<Loader: {len(self):,} batches an epoch from {self.dataset!r}>"
