"""Brings parameters, gradients and state into the plain form that the kernel reads."""

import functools
import itertools
import sys
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .. import _core

_FULL = ("exp_avg", "exp_avg_sq")
_COMPACT = ("exp_avg_codes", "exp_avg_sq_codes", "block_scales")
_ARRAYS = (*_FULL, *_COMPACT, "max_exp_avg_sq", "master")
_SUPPORTED = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
# torch fills fewer values than this on one thread.
_LARGE = 2**15
# Large arrays at the same offset in their pages would compete for cache sets.
_STAGGERS = itertools.cycle([1088, 2176, 3264])


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def check_device(param: Tensor) -> None:
    if param.device.type != "cpu":
        raise ValueError(
            f"ferrostep.torch.AdamW runs on the CPU, but a parameter is on {param.device}; "
            "use torch.optim.AdamW for it"
        )


def plain(tensor: Any) -> Tensor:
    """An ordinary real tensor over the same memory: this rank's shard, and complex as pairs."""
    if type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_complex():
        return cast(Tensor, tensor)
    local: Tensor = (tensor._local_tensor if is_dtensor(tensor) else tensor).detach()
    if type(local).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"ferrostep.torch.AdamW cannot update a {type(local).__name__}")
    local = local.as_subclass(Tensor)
    return torch.view_as_real(local) if local.is_complex() else local


def plain_gradient(param: Any) -> Tensor:
    grad = param.grad
    if grad.layout != torch.strided or param.layout != torch.strided:
        raise RuntimeError(
            "AdamW does not support sparse gradients, please consider SparseAdam instead"
        )
    check_device(param)
    if is_dtensor(param) and grad.placements != param.placements:
        raise ValueError(
            f"a parameter is placed as {param.placements}, but its gradient as {grad.placements}"
        )
    return plain(grad.resolve_conj().resolve_neg())


def plain_state(state: dict[str, Any]) -> dict[str, Tensor]:
    return {name: plain(state[name]) for name in ("step", *_ARRAYS) if name in state}


def _allocated(
    like: Tensor, dtype: torch.dtype, shape: list[int] | None, old: Tensor | None
) -> Tensor:
    """A copy of `old`, or else zeros, laid out as `like` unless they are 8-bit state."""
    is_compact = dtype.itemsize == 1 or shape is not None
    is_small = like.numel() < _LARGE
    if is_small and is_compact:
        tensor = torch.zeros(shape or like.shape, dtype=dtype, device="cpu")
    elif is_small or is_dtensor(like):
        tensor = torch.zeros_like(like, dtype=dtype)
    else:
        layout = (
            torch.empty(shape or like.shape, device="meta")
            if is_compact
            else torch.empty_like(like, device="meta")
        )
        # NumPy asks for huge pages, and starts no threads, which would hang a forked child.
        size, stagger = layout.numel() * dtype.itemsize, next(_STAGGERS)
        memory = np.empty(size + 64 + stagger, np.uint8)
        start = -memory.ctypes.data % 64 + stagger
        if old is None:
            # The step reads before it writes, so pages left untouched would each fault twice.
            memory.fill(0)
        storage = torch.from_numpy(memory[start : start + size]).untyped_storage()
        tensor = torch.empty(0, dtype=dtype, device="cpu").set_(
            storage, 0, layout.shape, layout.stride()
        )
    return tensor if old is None else tensor.copy_(old.detach())


@functools.lru_cache(256)
def _layout(
    dtype: torch.dtype, size: int, moments: str | None, amsgrad: bool
) -> list[tuple[str, torch.dtype, list[int] | None]]:
    if dtype not in _SUPPORTED:
        raise TypeError(f"ferrostep.torch.AdamW cannot update {dtype} parameters")
    arrays = _core.state_layout(str(dtype).removeprefix("torch."), size, moments, amsgrad)
    return [(name, getattr(torch, type_name), shape) for name, type_name, shape in arrays]


def _recoded(saved: dict[str, Any], param: Tensor, is_compact: bool) -> dict[str, Tensor]:
    """The moments in the other storage."""

    def flat(name: str, dtype: torch.dtype) -> Any:
        return plain(saved[name]).detach().to("cpu", dtype).contiguous().numpy().ravel()

    shape = plain(param).shape
    if is_compact:
        first, second, scales = map(
            torch.from_numpy, _core.compress_moments(*(flat(name, torch.float32) for name in _FULL))
        )
        return dict(
            zip(_COMPACT, (first.view(shape), second.view(shape), scales.view(-1, 3)), strict=True)
        )
    types = (torch.int8, torch.uint8, torch.float32)
    moments = [
        torch.from_numpy(values).view(shape)
        for values in _core.expand_moments(*map(flat, _COMPACT, types))
    ]
    return dict(
        zip(
            _FULL,
            map(torch.view_as_complex, moments) if param.is_complex() else moments,
            strict=True,
        )
    )


def _in_storage(saved: dict[str, Any], param: Tensor, is_compact: bool) -> dict[str, Any]:
    """`saved` with its moments in the storage asked for, if it is AdamW's state for `param`."""
    real = plain(param)
    expected = {name: real.shape if name in _COMPACT else param.shape for name in _ARRAYS}
    expected["block_scales"] = torch.Size(
        _layout(real.dtype, real.numel(), "8bit", False)[2][2] or ()
    )
    for name in _ARRAYS:
        if name in saved and saved[name].shape != expected[name]:
            raise ValueError(
                f"a parameter has shape {tuple(param.shape)} "
                f"but its {name} has shape {tuple(saved[name].shape)}"
            )
    ours, other = (_COMPACT, _FULL) if is_compact else (_FULL, _COMPACT)
    if all(name in saved for name in other):
        saved = {**saved, **_recoded(saved, param, is_compact)}
    if missing := [name for name in ("step", *ours) if name not in saved]:
        raise ValueError(f"this is not AdamW's state: it lacks {', '.join(missing)}")
    return saved


def conformed(
    param: Tensor, saved: dict[str, Any], group: dict[str, Any], copy: bool = False
) -> dict[str, Any]:
    """`saved`, which may be empty, as the state that `param` needs under `group`'s settings."""
    real = plain(param)
    layout = _layout(real.dtype, real.numel(), group["moments"], bool(group["amsgrad"]))
    is_compact = layout[0][0] in _COMPACT
    if is_compact and is_dtensor(param):
        raise ValueError('moments="8bit" is not supported on DTensor parameters')
    saved = _in_storage(saved, param, is_compact) if saved else saved

    state = {name: value for name, value in saved.items() if name not in _ARRAYS}
    step = saved.get("step", 0.0)
    if copy or not isinstance(step, Tensor) or step.dtype not in (torch.float32, torch.float64):
        is_double = torch.get_default_dtype() == torch.float64 and not group.get("fused")
        step_type = torch.float64 if is_double else torch.float32
        state["step"] = torch.scalar_tensor(float(step), dtype=step_type, device="cpu")
    for name, dtype, shape in layout:
        like = real if name in _COMPACT else param
        dtype = dtype.to_complex() if like.is_complex() else dtype
        old = saved.get(name)
        if old is not None and not copy and old.dtype == dtype and old.device.type == "cpu":
            state[name] = old
        else:
            state[name] = _allocated(like, dtype, shape, old)
    return state
