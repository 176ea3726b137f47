"""Notices the frameworks whose calls the optimizer must treat in a way of their own.

They pass no sign of themselves, so the call stack is the one way to learn of them. It is searched
only for top-level packages and public names, so that their inner modules may move.
"""

import inspect
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any


def _callers(package: str) -> Iterator[FrameType]:
    """The package's frames, from the innermost outward."""
    frame = inspect.currentframe() if package in sys.modules else None
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] == package:
            yield frame
        frame = frame.f_back


def enclosing_zero_optimizer() -> "weakref.ref[Any] | None":
    """The `ZeroRedundancyOptimizer` that is building this optimizer, if one is."""
    if kind := getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None):
        for frame in _callers("torch"):
            if isinstance(owner := frame.f_locals.get("self"), kind):
                return weakref.ref(owner)
    return None


def is_asked_for_template() -> bool:
    """Whether `torch.distributed.checkpoint` wants a state dict in order to load another."""
    if module := sys.modules.get("torch.distributed.checkpoint.state_dict"):
        loaders = (module.set_state_dict, module.set_optimizer_state_dict)
        codes = [inspect.unwrap(loader).__code__ for loader in loaders]
        for frame in _callers("torch"):
            # Inside `load_state_dict`, it is a user's hook that asks.
            if frame.f_code in codes or frame.f_code.co_name == "load_state_dict":
                return frame.f_code in codes
    return False


def _refuse(wrapper: str, remedy: str) -> None:
    raise ValueError(
        f"{wrapper} shows this optimizer only some of the gradients, so max_grad_norm cannot find "
        f"their joint norm; leave it out, and {remedy}"
    )


def check_clipping(groups: list[dict[str, Any]]) -> None:
    """Refuses `max_grad_norm` under a wrapper whose other gradients are out of reach."""
    if caller := next(_callers("deepspeed"), None):
        # Only the plain engine, with no optimizer of its own between, shows every gradient.
        engine = getattr(sys.modules["deepspeed"], "DeepSpeedEngine", None)
        if type(caller.f_locals.get("self")) is not engine:
            _refuse("DeepSpeed", 'set "gradient_clipping" in DeepSpeed\'s config')
    if any(_callers("torchao")):
        _refuse("CPUOffloadOptimizer", "train without clipping, as that wrapper requires")
    if "torch.distributed.fsdp" in sys.modules and any(
        hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")
        for group in groups
        for param in group["params"]
    ):
        _refuse("FullyShardedDataParallel", "call the wrapper's clip_grad_norm_")
