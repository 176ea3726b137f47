"""Which rows a `Loader` gives: its seed, its rank's share, and a sampler that it was handed."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DistributedSampler

from .. import _core, _frameworks
from .._core import BatchConfig
from ..batches import Cursor, Epochs, Position, Sampling
from ..examples import ExampleSet


def _group_size() -> int:
    """The number of ranks, or 0 if `torch.distributed` is not running."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def _from_rank_zero(seed: int) -> int:
    # The program's own group may need a device, which a loader does not know.
    group: Any = dist.new_group(backend="gloo")
    shared = torch.tensor(seed, dtype=torch.uint64, device="cpu")
    dist.broadcast(shared.view(torch.int64), src=0, group=group)
    dist.destroy_process_group(group)
    return int(shared.item())


class Order(Epochs):
    """A loader's epochs of rows: the engine's own, or those of the batch sampler `followed`."""

    # A given `DistributedSampler`, which says the rank and the epoch.
    _dealer: DistributedSampler[Any] | None = None
    followed: Iterable[list[int]] | None = None
    _has_seed = _is_agreed = False
    # The pass that another loader makes through our sampler. It reads ahead by an unknown amount.
    _lent: Cursor | None = None
    _place = (0, 1)
    _cached: tuple[object, _core.Batcher] | None = None

    def __init__(
        self,
        data: ExampleSet,
        config: BatchConfig,
        seed: int | None,
        sampling: Sampling,
        asked_place: tuple[int | None, int | None],
        seed_source: torch.Generator | None,
    ) -> None:
        super().__init__(data)
        self.data, self.config, self.sampling = data, config, sampling
        self._given_seed, self._asked_place, self._seed_source = seed, asked_place, seed_source
        # Holds the seed if none was given. accelerate copies rank 0's to the other ranks.
        self.generator = torch.Generator()
        # The engine checks the settings now, and not at the first batch.
        self._batcher(0 if seed is None else seed, self.place())

    def follow(self, batches: Iterable[list[int]], sampler: object) -> None:
        """Take the rows from `batches`, which are made of `sampler` unless that is None.

        A given seed and weighted sampling keep their order under a `DistributedSampler`, which
        then only chooses the rank's share.
        """
        self.followed, self._asked_place = batches, (0, 1)
        is_weighted = self.sampling != "uniform"
        if isinstance(sampler, DistributedSampler) and (
            is_weighted or (type(sampler) is DistributedSampler and not sampler.drop_last)
        ):
            self._dealer, self._asked_place = sampler, (sampler.rank, sampler.num_replicas)
            self.config = self.config.replace(shuffle=is_weighted or sampler.shuffle)
            self._keep_seed(sampler.seed)
            has_all_rows = len(sampler.dataset) == len(self.data)  # type: ignore[arg-type]
            if is_weighted or (self._given_seed is not None and sampler.shuffle and has_all_rows):
                self.followed = None
        if self.followed is not None:
            self.sampling = "uniform"
        self.place()

    def place(self) -> tuple[int, int]:
        """This process's rank and the number of ranks. The group may start after the loader."""
        (rank, world_size), group_size = self._asked_place, _group_size()
        if world_size is None:
            is_alone = group_size < 2 or (rank is None and _frameworks.one_shards(dist.group.WORLD))
            world_size = 1 if is_alone else group_size
        if rank is None and world_size != 1 and not group_size:
            raise ValueError("world_size needs a rank, since torch.distributed is not running")
        if rank is None:
            rank = 0 if world_size == 1 else dist.get_rank()
        if self._is_restored and world_size != self._place[1]:
            raise ValueError(
                f"the position was loaded with a world_size of {self._place[1]}, which is now "
                f"{world_size}: load it once the ranks are set up"
            )
        self._place = rank, world_size
        return self._place

    def _keep_seed(self, seed: int) -> None:
        self.generator.manual_seed(seed)
        self._has_seed = True

    def _draws_seed(self) -> bool:
        """Whether the seed comes from torch's. Ranks that cannot agree on one use 0."""
        is_random = self.config.shuffle or self.sampling != "uniform"
        is_open = self._given_seed is None and self._dealer is None and self.followed is None
        return is_random and is_open and self._place[1] in (1, _group_size())

    def seed(self) -> int:
        """The seed. It is drawn when first needed, so `manual_seed` may come after the loader."""
        if self._given_seed is not None:
            return int(self._given_seed)
        if not self._has_seed and self._draws_seed():
            drawn = torch.randint(2**53, (), generator=self._seed_source, device="cpu")
            self._keep_seed(int(drawn))
        return self.generator.initial_seed() if self._has_seed else 0

    def _adopt_seed(self, state: Mapping[str, Any]) -> None:
        seed, is_ours = state.get("seed"), state.get("data") == self._fingerprint
        if is_ours and isinstance(seed, int) and 0 <= seed < 2**64:
            self._keep_seed(seed)

    def _batcher(self, seed: int, place: tuple[int, int]) -> _core.Batcher:
        settings = (self.config, seed, self.sampling, *place)
        if self._cached is None or self._cached[0] != settings:
            self._cached = settings, _core.Batcher(self.data._examples, *settings, True)
        return self._cached[1]

    def batcher(self) -> _core.Batcher:
        """The engine's batcher for a pass, with one seed on all ranks."""
        place = self.place()
        if place[1] > 1 and self._draws_seed() and not self._is_agreed:
            self._keep_seed(_from_rank_zero(self.seed()))
            self._is_agreed = True
        return self._batcher(self.seed(), place)

    def __len__(self) -> int:
        if self.followed is not None:
            return len(self.followed)  # type: ignore[arg-type]
        rows, size = len(self.data), self.config.batch_size * self.place()[1]
        return rows // size if self.config.drop_last else -(-rows // size)

    def batch_rows(self, epoch: int, skipped: int) -> Iterator[list[int]]:
        """The rows of each of an epoch's batches, but for the `skipped` first ones."""
        batches, size = self.followed, self.config.batch_size
        if batches is None:
            rows = self.batcher().order(epoch)[: self.row_count()]
            batches = BatchSampler(rows, size, self.config.drop_last)
        elif self._dealer is not None:
            # After resuming, the epoch and the seed are the position's and not the framework's.
            dealer = copy.copy(self._dealer)
            dealer.epoch, dealer.seed = epoch, self.seed()
            batches = BatchSampler(dealer, size, self.config.drop_last)
        return itertools.islice(batches, skipped, None)

    def row_count(self) -> int:
        """The length of our sampler. Ranks must not make a batch of the rows that fill them up."""
        world_size = self.place()[1]
        if world_size > 1 and self.config.drop_last:
            return len(self) * self.config.batch_size
        return -(-len(self.data) // world_size)

    def lend_rows(self) -> Iterator[int]:
        """One pass, for a loader that a framework has built around our sampler."""
        trainer = _frameworks.running_trainer()
        if trainer is not None and trainer.predicting and self._draws_seed():
            # Lightning deals these rows out as if every rank had the same order.
            self._keep_seed(trainer.strategy.broadcast(self.seed()))
        cursor = self._lent = self._start()
        rows = self.batcher().order(cursor.epoch)
        yield from rows[cursor.batch * self.config.batch_size : self.row_count()]

    def _advances(self) -> bool:
        return self._dealer is None or self.followed is None

    def _start(self) -> Cursor:
        # Frameworks name the epoch to the sampler that they made.
        if self._dealer is not None and (self._dealer.epoch != self._named or not self._advances()):
            self.set_epoch(self._dealer.epoch)
        return super()._start()

    def _settings(self) -> dict[str, Any]:
        # Once the process group has ended, the position is still that of the run under it.
        _, world_size = self.place() if _group_size() else self._place
        return {
            "batch_size": self.config.batch_size * int(world_size),
            "shuffle": self.config.shuffle,
            "drop_last": self.config.drop_last,
            "sampling": str(self.sampling) if self.followed is None else "sampler",
            "seed": self.seed(),
        }

    def state_dict(self) -> Position:
        if self._cursor is self._lent:
            raise RuntimeError(
                "the position is unknown, because another loader reads this one's sampler: under "
                "accelerate, resume with set_epoch and skip_first_batches"
            )
        return super().state_dict()

    def _for_this_rank(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Lightning saves only rank 0's position. A rank with rows of its own takes its counts."""
        trainer = _frameworks.running_trainer()
        has_own_rows = self._place[1] == 1 and state.get("data") != self._fingerprint
        if trainer is not None and trainer.global_rank > 0 and has_own_rows:
            return {**state, "data": self._fingerprint, "seed": self.seed()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        before, seed = dict(vars(self)), self.generator.initial_seed()
        try:
            if isinstance(state, Mapping):
                state = self._for_this_rank(state)
                self._adopt_seed(state)
                if self._dealer is not None and state.get("sampling") == self.sampling:
                    # The saved run had the engine's order, so this one goes on in it.
                    self.followed = None
                    self.config = self.config.replace(shuffle=bool(state.get("shuffle")))
            super().load_state_dict(state)
        except BaseException:
            self.__dict__ = before
            self.generator.manual_seed(seed)
            raise

    def __getstate__(self) -> dict[str, Any]:
        # A copy goes on after the last batch handed out. A generator cannot be sent to a spawned
        # process, so its seed stands in for it.
        cursor, seed = Cursor(self._cursor.epoch, self._cursor.batch), self.generator.initial_seed()
        return {**vars(self), "_cursor": cursor, "generator": seed, "_cached": None, "_lent": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, generator=torch.Generator().manual_seed(state["generator"]))
