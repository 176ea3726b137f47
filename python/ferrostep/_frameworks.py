"""What batches must know of Lightning and accelerate, and are not told. Neither is imported here.

tests/frameworks/live_loader.py holds every assumption in this file to the real libraries.
"""

import functools
import gc
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_FABRIC = ("lightning.fabric", "lightning_fabric")


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def one_shards(group: object) -> bool:
    """Whether the program uses a framework that expects to divide the rows among `group` itself."""
    accelerate = sys.modules.get("accelerate.state")
    if accelerate is not None and accelerate.is_initialized():
        return True
    return _has_lightning(id(group)) or running_trainer() is not None


@functools.cache
def _has_lightning(_group: int) -> bool:
    """Whether a `Trainer` or a `Fabric` exists. The search is slow, so it is made once a group."""
    names = [(name, "Trainer") for name in _LIGHTNING] + [(name, "Fabric") for name in _FABRIC]
    kinds = tuple(filter(None, (getattr(sys.modules.get(it), kind, None) for it, kind in names)))
    return bool(kinds) and any(issubclass(type(it), kinds) for it in gc.get_objects())


def accelerate_starts_a_loop() -> bool:
    """Whether the caller is a loader of accelerate's, at the start of a `for`."""
    return any(
        frame.f_code.co_name == "__iter__" and frame.f_globals.get("__package__") == "accelerate"
        for frame in _callers()
    )


def running_trainer() -> Any:
    """The Lightning `Trainer` that the caller runs under, or None."""
    for name in _LIGHTNING:
        if kind := getattr(sys.modules.get(name), "Trainer", None):
            for frame in _callers():
                is_its_module = frame.f_globals.get("__name__") == kind.__module__
                if is_its_module and isinstance(trainer := frame.f_locals.get("self"), kind):
                    return trainer
    return None


def _flattened(loaders: Any) -> list[Any]:
    if isinstance(loaders, Mapping):
        loaders = list(loaders.values())
    if isinstance(loaders, list | tuple):
        return [loader for part in loaders for loader in _flattened(part)]
    return [loaders]


class Fit:
    """A running `Trainer`, as one of its training loaders sees it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        loaders = _flattened(trainer.train_dataloader)
        self.loaders = [loader for loader in loaders if hasattr(loader, "load_state_dict")]

    @property
    def is_evaluating(self) -> bool:
        """Whether the loader is being asked for something other than training."""
        return not self._trainer.training

    @property
    def is_restarting(self) -> bool:
        """Whether the run goes on from its checkpoint's batch, and not from a new epoch."""
        return bool(self._loop.restarting)

    def take_positions(self) -> list[tuple[Any, Mapping[str, Any]]]:
        """The checkpoint's positions that Lightning has not handed to their loaders.

        It keeps them at an epoch's end, and if `estimated_stepping_batches` set the loaders up
        before the checkpoint was read.
        """
        waiting = getattr(self._loop, "_combined_loader_states_to_load", [])
        positions = list(zip(self.loaders, waiting, strict=False))
        waiting.clear()
        return positions

    def resume(self, epoch: int, batch: int, count: int, advances: bool) -> tuple[int, int, int]:
        """Where a saved loader of `count` batches goes on, and its epoch when Lightning's began.

        Lightning's epoch may be shorter than the loader's, or go round it several times. A loader
        that `advances` counts each round as an epoch.
        """
        taken, length = self._taken(), self._trainer.num_training_batches

        def first_epoch(taken: int) -> int:
            return epoch - (taken - batch + count - 1) // count if advances else epoch

        if not 0 < taken < length:
            if batch == (length - 1) % count + 1:
                epoch, batch = first_epoch(length) + 1, 0
            return epoch, batch, epoch
        if batch == 0 and taken >= count:
            # The loader has run out, and waits for a longer one.
            return epoch - 1, count, epoch - 1
        return epoch, batch, first_epoch(taken)

    @property
    def ends_after_one_batch(self) -> bool:
        """Resuming a finished epoch towards `max_steps`, Lightning cuts the next one short."""
        return bool(self._taken() >= self._trainer.num_training_batches > 1)

    def _taken(self) -> int:
        return int(self._loop.epoch_loop.batch_progress.current.completed)
