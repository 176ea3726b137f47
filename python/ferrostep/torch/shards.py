"""The gradients' norm when each rank's optimizer sees only part of the model."""

import inspect
import math
import sys
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .state import is_dtensor, plain_gradient


def enclosing_zero_optimizer() -> "weakref.ref[Any] | None":
    """The `ZeroRedundancyOptimizer` that is building this optimizer, if one is.

    It passes only its rank's parameters, and no sign of itself, so the call stack is the one way
    to learn that clipping must look further.
    """
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    frame = inspect.currentframe() if zero else None
    while zero and frame:
        if frame.f_code.co_filename == inspect.getfile(zero) and isinstance(
            owner := frame.f_locals.get("self"), zero
        ):
            return weakref.ref(owner)
        frame = frame.f_back
    return None


def norm_over_ranks(
    kernel: _core.TorchKernel, groups: list[dict[str, Any]], zero: "weakref.ref[Any] | None"
) -> float | None:
    """None when this optimizer's own gradients are all there is."""
    owner = zero and zero()
    if owner:
        # DDP has given every rank every gradient.
        groups = owner.param_groups
    elif not any(
        type(param) is not torch.nn.Parameter and is_dtensor(param)
        for group in groups
        for param in group["params"]
    ):
        return None
    by_sharding: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for param in (param for group in groups for param in group["params"] if param.grad is not None):
        placements = param.placements if is_dtensor(param) else ()
        sharded_over = tuple(
            param.device_mesh.get_group(axis)
            for axis, how in enumerate(placements)
            if not how.is_replicate()
        )
        by_sharding[sharded_over].append(plain_gradient(param))
    total = 0.0
    for process_groups, grads in by_sharding.items():
        squares = torch.tensor(kernel.sum_of_squares(grads), dtype=torch.float64)
        for process_group in process_groups:
            torch.distributed.all_reduce(squares, group=process_group)
        total += squares.item()
    return math.sqrt(total)
