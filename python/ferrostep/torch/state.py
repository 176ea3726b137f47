"""Allocates a parameter's state as torch tensors. The core says which arrays, and fills them."""

import functools
from collections.abc import Sequence
from operator import le
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._core import StateLayout, TorchKernel
from .tensors import is_dtensor, is_lazy_view, is_plain, local, plain, readable

State: TypeAlias = dict[str, Any]

ARRAYS = frozenset(StateLayout.names())
MOMENTS = ("exp_avg", "exp_avg_sq")
TORCHS_ARRAYS = (*MOMENTS, "max_exp_avg_sq")
MASTERS = ("master", "master_residual")
# How many 8-bit moments share a grid.
_BLOCK = 256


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
    #: The parameter's, with a complex value as two.
    shape: torch.Size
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
    counts: tuple[torch.dtype, ...]
    counts = () if format.count_dtype is None else (format.count_dtype, torch.float32)
    is_exact = layout.needs_exact_count() and counts
    counts = (torch.float64,) if is_exact else (*counts, torch.float64)
    return _Plan(layout, real_shape, arrays, counts)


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
    return torch.empty_like(param, dtype=array.dtype)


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
    kernel.fill_state(plan.layout, plain_state(state, param), None, None)
    return legible(kernel, param, state)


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


def _resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut off, or padded with zeros, at the end of each dimension."""
    resized = tensor.new_zeros(shape)
    if tensor.ndim == len(shape):
        common = tuple(map(slice, map(min, tensor.shape, shape)))
        resized[common] = tensor[common]
    return resized


def _own_part(tensor: Any, param: Any) -> Tensor:
    """An array of a saved state, as plain values on the CPU for this rank's shard of `param`."""
    if is_dtensor(param) and is_dtensor(tensor):
        tensor = tensor.redistribute(placements=param.placements)
    elif is_dtensor(param) and tensor.shape == param.shape:
        from torch.distributed.tensor import distribute_tensor

        tensor = distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
    return readable(local(tensor).cpu())


def converted(kernel: TorchKernel, param: Tensor, saved: State, format: Format) -> State:
    """A copy of `saved`, which may be of any format or version, in the one asked for."""
    if "step" not in saved:
        raise ValueError("this is not Adam's state: step is missing")
    for name in ARRAYS.intersection(saved):
        if not isinstance(saved[name], Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(saved[name]).__name__}")
    if is_dtensor(param):
        saved = _without_codes(kernel, saved, param.shape, param.dtype)
    plan = _plan_for(param, format)
    arrays = {name: _own_part(saved[name], param) for name in ARRAYS.intersection(saved)}
    # A program that resizes a parameter knows only of torch's arrays.
    for name in arrays.keys() & MASTERS:
        if arrays[name].shape != plan.shape:
            arrays[name] = _resized(arrays[name], plan.shape)
    # An offloaded parameter may have no memory while its optimizer loads.
    is_needed = "master_residual" in arrays and local(param).untyped_storage().nbytes()
    state = {name: value for name, value in saved.items() if name not in ARRAYS}
    state["step"] = _count(saved["step"], format, plan)
    state.update({array.name: _allocated(param, array) for array in plan.arrays})
    values = readable(param) if is_needed else None
    kernel.fill_state(plan.layout, plain_state(state, param), arrays, values)
    return legible(kernel, param, state)


def loaded(kernel: TorchKernel, param: Tensor, saved: State, format: Format) -> State:
    """As `converted`, for a parameter whose own values may be loaded later.

    A master value is the parameter's plus the residual. So the residual stays until the next step,
    which adds the two again.
    """
    state = converted(kernel, param, saved, format)
    if "master" in state and "master_residual" in saved:
        compact = converted(kernel, param, saved, format._replace(moments="bf16", amsgrad=False))
        state["master_residual"] = compact["master_residual"]
    return state


def _without_codes(
    kernel: TorchKernel, saved: State, shape: Sequence[int], dtype: torch.dtype
) -> State:
    """`saved`, for a parameter of this shape and type, with any 8-bit moments made full."""
    codes = ARRAYS.intersection(saved) - {*TORCHS_ARRAYS, *MASTERS}
    state = {name: value for name, value in saved.items() if name not in codes}
    if codes and not state.keys() >= {*MOMENTS}:
        like = torch.empty(shape, dtype=torch.promote_types(dtype, torch.float32), device="cpu")
        coded = {name: saved[name] for name in codes} | {"step": 0}
        full = converted(kernel, like, coded, Format(None, False, False, None))
        state = {name: full[name] for name in MOMENTS} | state
    return state


def decoded(kernel: TorchKernel, param: Tensor, saved: State) -> State:
    """`saved` with only the arrays that torch's own optimizers have."""
    if ARRAYS.intersection(saved).issubset(TORCHS_ARRAYS):
        return saved
    state = _without_codes(kernel, saved, param.shape, param.dtype)
    return {name: value for name, value in state.items() if name not in MASTERS}


def _coded_shape(state: State, dtype: torch.dtype) -> torch.Size:
    """The shape that the parameter had when its moments were coded."""
    shape: torch.Size = state["moment_codes"].shape
    return shape[:-1] if dtype.is_complex else shape


def grown(kernel: TorchKernel, param: Tensor, state: State, format: Format) -> State:
    """`state`, with 8-bit moments of zero for the values that were added to `param`'s end."""
    if not state.keys() >= {"moment_codes", "block_grids"} or state.keys() >= {*MOMENTS}:
        return state
    shape, grids = _coded_shape(state, param.dtype), state["block_grids"]
    if shape == param.shape:
        # The program may have added zeros to every array that had the parameter's shape.
        wanted = _plan_for(param, format._replace(moments="8bit")).arrays[1].shape or grids.shape
        codes = state["moment_codes"].reshape(wanted[0], -1) if param.numel() else grids
        rest = (codes[len(grids) :], codes[:, _BLOCK * grids.shape[-1] :])
        is_padded = all(map(le, grids.shape, wanted)) and not any(part.any() for part in rest)
        return state | {"block_grids": _resized(grids, wanted)} if is_padded else state
    if len(shape) != param.ndim or not all(map(le, shape, param.shape)):
        raise ValueError(
            f"the parameter has shape {tuple(param.shape)} but its moments have shape "
            f"{tuple(shape)}; assign the ones to keep to exp_avg and exp_avg_sq in its state"
        )
    full = _without_codes(kernel, state, shape, param.dtype)
    return full | {name: _resized(full[name], param.shape) for name in MOMENTS if name not in state}


class CodedState(dict[str, Any]):
    """A state with 8-bit moments, in which a program still finds `exp_avg` and `exp_avg_sq`.

    A moment is decoded when it is asked for. It is coded again, with any changes, by the next step.
    """

    kernel: TorchKernel
    dtype: torch.dtype

    def __missing__(self, name: str) -> Any:
        if name not in MOMENTS or "moment_codes" not in self:
            raise KeyError(name)
        full = _without_codes(self.kernel, self, _coded_shape(self, self.dtype), self.dtype)
        return self.setdefault(name, full[name])

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def legible(kernel: TorchKernel, param: Tensor, state: State) -> State:
    """`state`, in a dict that has torch's moments whatever their format."""
    if "moment_codes" not in state:
        return state
    coded = CodedState(state)
    coded.kernel, coded.dtype = kernel, param.dtype
    return coded
