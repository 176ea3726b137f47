"""A `Loader`'s order as a sampler of torch's. Frameworks choose their rules by its class."""

from collections.abc import Iterator, Sized

import torch
from torch.utils.data import DistributedSampler, RandomSampler, Sampler, SequentialSampler

from .. import _frameworks
from .order import Order


class Rows(Sampler[int]):
    """Rows drawn by weight. A framework divides them among ranks, and does not replace them."""

    data_source: Sized

    def __init__(self, order: Order) -> None:
        self._order, self.data_source = order, order.data

    @property
    def generator(self) -> torch.Generator | None:
        """What accelerate makes the same on all ranks."""
        return self._order.generator

    def __iter__(self) -> Iterator[int]:
        return self._order.lend_rows()

    def __len__(self) -> int:
        return self._order.row_count()

    def set_epoch(self, epoch: int) -> None:
        """As `Loader.set_epoch`."""
        # accelerate's own count misses a loop that was left early or had batches skipped, and
        # would repeat that loop's order.
        if not _frameworks.accelerate_starts_a_loop():
            self._order.set_epoch(epoch)


class SequentialRows(Rows, SequentialSampler):
    """Each row once, in the set's order."""


class ShuffledRows(Rows, RandomSampler):
    """Each row once, in a random order."""

    # Rows.__init__ runs in place of RandomSampler's, which sets these.
    replacement, _num_samples = False, None


class RankRows(Rows, DistributedSampler[int]):
    """The share of a rank that the program chose, which Lightning therefore leaves alone."""

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._order.place()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._order.place()[1]

    @property
    def generator(self) -> torch.Generator | None:
        return self._order.generator if self.num_replicas == 1 else None

    @generator.setter
    def generator(self, _: torch.Generator) -> None:
        # accelerate sets a missing generator just before it divides the batches among ranks.
        raise ValueError(
            "this Loader has only its rank's rows, and accelerate would divide them again: "
            "leave out rank and world_size"
        )


def sampler_of(order: Order, has_rank: bool) -> Rows:
    """The sampler of the class that says what `order` does."""
    if has_rank:
        return RankRows(order)
    if order.sampling != "uniform":
        return Rows(order)
    return ShuffledRows(order) if order.config.shuffle else SequentialRows(order)
