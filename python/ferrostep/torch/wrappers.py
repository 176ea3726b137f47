"""Notices wrappers that show the optimizer only a part of the model, which clipping must know.

They pass no sign of themselves, so the call stack is the one way to learn of them.
"""

import inspect
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

_ZERO_REDUNDANCY = "torch.distributed.optim.zero_redundancy_optimizer"
_TORCHAO = "torchao.optim.cpu_offload"
_DEEPSPEED = ("deepspeed.runtime.zero", "deepspeed.runtime.bf16_optimizer")


def _callers(modules: str | tuple[str, ...]) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__", "").startswith(modules):
            yield frame
        frame = frame.f_back


def enclosing_zero_optimizer() -> "weakref.ref[Any] | None":
    """The `ZeroRedundancyOptimizer` that is building this optimizer, if one is."""
    if _ZERO_REDUNDANCY in sys.modules:
        for frame in _callers(_ZERO_REDUNDANCY):
            if hasattr(owner := frame.f_locals.get("self"), "param_groups"):
                return weakref.ref(owner)
    return None


def _refuse(wrapper: str, remedy: str) -> None:
    raise ValueError(
        f"{wrapper} shows this optimizer only some of the gradients, so max_grad_norm cannot find "
        f"their joint norm; leave it out, and {remedy}"
    )


def check_clipping(groups: list[dict[str, Any]]) -> None:
    """Refuses `max_grad_norm` under a wrapper whose other gradients are out of reach."""
    if "deepspeed" in sys.modules and any(_callers(_DEEPSPEED)):
        _refuse("DeepSpeed", 'set "gradient_clipping" in DeepSpeed\'s config')
    if _TORCHAO in sys.modules and any(_callers(_TORCHAO)):
        _refuse("CPUOffloadOptimizer", "train without clipping, as that wrapper requires")
    # One parameter of each group is enough, since FSDP flattens all or none of a model.
    if "torch.distributed.fsdp" in sys.modules and any(
        hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")
        for group in groups
        for param in group["params"][:1]
    ):
        _refuse("FullyShardedDataParallel", "call the wrapper's clip_grad_norm_")
