"""Allocates a parameter's state as torch tensors. The core says which arrays, and fills them."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._core import StateLayout, TorchKernel
from .tensors import is_dtensor, is_lazy_view, is_plain, local, plain, readable

State: TypeAlias = dict[str, Any]

ARRAYS = frozenset(StateLayout.names())
# torch fills fewer values than this on one thread.
_LARGE = 2**15
# Large arrays at the same offset in their pages would compete for cache sets.
_STAGGERS = itertools.cycle([1088, 2176, 3264])


class Format(NamedTuple):
    """What a group's settings ask of each state."""

    moments: str | None
    amsgrad: bool
    lazy: bool
    #: The type of `step`, or None for a Python int.
    count_dtype: torch.dtype | None


class _Array(NamedTuple):
    name: str
    dtype: torch.dtype
    #: Where it is not the parameter's.
    shape: torch.Size | None
    #: Whether the kernel goes through it in row-major order, whatever the parameter's layout.
    is_blockwise: bool


class _Plan(NamedTuple):
    layout: StateLayout
    arrays: list[_Array]
    count_dtypes: tuple[torch.dtype, ...]


@functools.lru_cache(1024)
def _plan(dtype: torch.dtype, shape: torch.Size, format: Format) -> _Plan:
    real_shape = torch.Size([*shape, 2]) if dtype.is_complex else shape
    name = str(dtype.to_real()).removeprefix("torch.")
    layout = StateLayout(name, real_shape, format.moments, format.amsgrad, format.lazy)
    arrays, described = [], layout.arrays()
    is_blockwise = any(own_shape is not None for _, _, own_shape in described)
    for name, type_name, own_shape in described:
        kind, size = getattr(torch, type_name), None
        if own_shape is not None:
            size = torch.Size(own_shape)
        elif dtype.is_complex and kind in (torch.float32, torch.float64):
            kind = kind.to_complex()
        elif dtype.is_complex:
            size = real_shape
        arrays.append(_Array(name, kind, size, is_blockwise))
    counts = () if format.count_dtype is None else (format.count_dtype, torch.float32)
    is_exact = layout.needs_exact_count() and counts
    return _Plan(layout, arrays, (torch.float64,) if is_exact else (*counts, torch.float64))


def _plan_for(param: Tensor, format: Format) -> _Plan:
    shard = local(param)
    plan = _plan(shard.dtype, shard.shape, format)
    if shard is not param and any(array.shape is not None for array in plan.arrays):
        raise ValueError(f"moments={format.moments!r} cannot be sharded with a DTensor parameter")
    return plan


def _allocated(param: Tensor, array: _Array) -> Tensor:
    """Uninitialized, and laid out in the order in which the kernel goes through it."""
    if array.shape is not None or (array.is_blockwise and not param.is_contiguous()):
        return torch.empty(array.shape or param.shape, dtype=array.dtype, device="cpu")
    if param.numel() < _LARGE or is_dtensor(param):
        return torch.empty_like(param, dtype=array.dtype)
    strides = (param if param.is_contiguous() else torch.empty_like(param, device="meta")).stride()
    # NumPy asks for huge pages, and torch does not.
    size, stagger = param.numel() * array.dtype.itemsize, next(_STAGGERS)
    memory = np.empty(size + 64 + stagger, np.uint8)
    start = -memory.__array_interface__["data"][0] % 64 + stagger
    flat = torch.frombuffer(memory.data, dtype=array.dtype, count=param.numel(), offset=start)
    return flat.as_strided(param.shape, strides)


def _count(step: Any, format: Format, plan: _Plan) -> Any:
    if format.count_dtype is None:
        return int(step)
    return torch.scalar_tensor(float(step), dtype=plan.count_dtypes[0], device="cpu")


def fresh(kernel: TorchKernel, param: Tensor, format: Format) -> State:
    """The state before the first step."""
    plan = _plan_for(param, format)
    state = {"step": _count(0, format, plan)}
    for array in plan.arrays:
        state[array.name] = _allocated(param, array)
    kernel.fill_state(plan.layout, plain_state(state, param), None)
    return state


def plain_state(state: State, param: Tensor) -> State:
    """The same memory, in tensors that the kernel takes."""
    if is_plain(param):
        return state
    tensors = {name: plain(value) for name, value in state.items() if name in ARRAYS}
    return {"step": state["step"], **tensors}


def fits(param: Tensor, state: State, format: Format) -> bool:
    """Whether the kernel can step `param` with this state as it is."""
    plan, step = _plan_for(param, format), state.get("step")
    return (
        ARRAYS.intersection(state) == {array.name for array in plan.arrays}
        and (
            type(step) is int
            or (type(step) is Tensor and step.is_cpu and step.dtype in plan.count_dtypes)
        )
        and all(
            isinstance(tensor := state[array.name], Tensor)
            and (tensor.dtype, tensor.shape) == (array.dtype, array.shape or param.shape)
            and (array.shape is None or tensor.is_contiguous())
            and (type(tensor) is Tensor or type(tensor) is type(param))
            and tensor.is_cpu
            and not is_lazy_view(tensor)
            for array in plan.arrays
        )
    )


def converted(
    kernel: TorchKernel, param: Tensor, saved: Mapping[str, Any], format: Format
) -> State:
    """A copy of `saved`, which may be of any format or version, in the one asked for."""
    if "step" not in saved:
        raise ValueError("this is not Adam's state: step is missing")
    plan, arrays = _plan_for(param, format), {}
    for name in ARRAYS.intersection(saved):
        tensor = saved[name]
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if is_dtensor(tensor) and is_dtensor(param):
            tensor = tensor.redistribute(placements=param.placements)  # type: ignore[attr-defined]
        arrays[name] = readable(local(tensor).cpu())
    state = {name: value for name, value in saved.items() if name not in ARRAYS}
    state["step"] = _count(saved["step"], format, plan)
    state.update({array.name: _allocated(param, array) for array in plan.arrays})
    kernel.fill_state(plan.layout, plain_state(state, param), arrays)
    return state


def decoded(kernel: TorchKernel, param: Tensor, saved: State) -> State:
    """`saved` with only the arrays that torch's own optimizers have."""
    own = ARRAYS.intersection(saved) - {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
    if not own:
        return saved
    like = torch.empty(local(param).shape, dtype=param.dtype, device="cpu")
    if not {"exp_avg", "exp_avg_sq"} <= saved.keys():
        format = Format(None, "max_exp_avg_sq" in saved, False, torch.float32)
        saved = {**converted(kernel, like, saved, format), "step": saved["step"]}
        return decoded(kernel, param, saved)
    return {name: value for name, value in saved.items() if name not in own}
