"""Data-parallel training over `torch.distributed`."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from .. import _core
from .._arrays import Floats
from .._extras import require


class Transport:
    """The collectives that the training loop needs, on the default process group."""

    def __init__(self) -> None:
        self._torch: Any = require("torch", "torch")
        self._group = self._torch.distributed
        if not self._group.is_initialized():
            raise RuntimeError(
                'call torch.distributed.init_process_group("gloo") before distributed training'
            )
        self.rank: int = self._group.get_rank()
        self.world_size: int = self._group.get_world_size()

    def sum(self, values: Floats) -> None:
        self._group.all_reduce(self._torch.from_numpy(values))

    def exchange(self, ours: bytes) -> list[bytes]:
        """Tensors, not `all_gather_object`, which would unpickle whatever the network sends."""
        torch = self._torch
        sizes = torch.zeros(self.world_size, dtype=torch.int64)
        sizes[self.rank] = len(ours)
        self._group.all_reduce(sizes)
        buffers = [
            bytearray(ours if rank == self.rank else size)
            for rank, size in enumerate(sizes.tolist())
        ]
        for rank, buffer in enumerate(buffers):
            if buffer:
                self._group.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), rank)
        return [bytes(buffer) for buffer in buffers]


@contextlib.contextmanager
def together(group: Transport | None) -> Iterator[None]:
    """If the block fails on any rank, it fails on all, and each names the cause."""
    if group is None:
        yield
        return
    try:
        yield
    except Exception as error:
        group.exchange((str(error) or repr(error)).encode(errors="replace"))
        raise
    for rank, cause in enumerate(group.exchange(b"")):
        if cause:
            raise ValueError(f"rank {rank}: {cause.decode()}")


@contextlib.contextmanager
def launched_group() -> Iterator[Transport | None]:
    """Join the ranks that a launcher such as torchrun describes in the environment, if any."""
    if int(os.environ.get("WORLD_SIZE") or 1) == 1:
        yield None
        return
    if not os.environ.get("FERROSTEP_NUM_THREADS"):
        # Ranks on one machine share its cores.
        _core.set_num_threads(
            max(1, _core.get_num_threads() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
        )
    group = require("torch.distributed", "torch")
    is_ours = not group.is_initialized()
    if is_ours:
        group.init_process_group("gloo")
    try:
        yield Transport()
    finally:
        if is_ours:
            group.destroy_process_group()
