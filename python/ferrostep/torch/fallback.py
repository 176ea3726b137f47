"""torch's own step, with torch's own state, for whatever the kernel cannot take.

That is a parameter on another device, a tensor subclass, or a setting such as `differentiable`.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from .state import TORCHS_ARRAYS, Format, State
from .tensors import as_coo, as_rows


class Entry(NamedTuple):
    param: Tensor
    grad: Tensor
    state: State


def _moment_names(amsgrad: bool) -> tuple[str, ...]:
    return TORCHS_ARRAYS[: 2 + amsgrad]


def conformed(param: Tensor, saved: State, group: Mapping[str, Any], format: Format) -> State:
    """`saved`, which may be empty, as torch would keep it beside `param`."""
    state, step = dict(saved), saved.get("step", 0)
    if format.count_dtype is None:
        state["step"] = int(step)
    elif group.get("capturable") or group.get("fused"):
        state["step"] = torch.as_tensor(step, dtype=format.count_dtype, device=param.device)
    elif not isinstance(step, Tensor):
        state["step"] = torch.scalar_tensor(step, dtype=format.count_dtype, device="cpu")
    for name in _moment_names(format.amsgrad):
        moment = saved.get(name)
        if moment is None:
            state[name] = torch.zeros_like(param)
        elif moment.shape != param.shape:
            raise ValueError(
                f"the parameter has shape {tuple(param.shape)} "
                f"but its {name} has shape {tuple(moment.shape)}"
            )
        elif (moment.device, moment.dtype) != (param.device, param.dtype):
            state[name] = moment.to(param.device, param.dtype)
    return state


def _adam(entries: list[Entry], group: Mapping[str, Any], grad_scale: Tensor | None = None) -> None:
    def column(name: str) -> list[Tensor]:
        return [entry.state[name] for entry in entries]

    same = ("lr", "eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay")
    how = ("foreach", "fused", "capturable", "differentiable")
    adam(
        [entry.param for entry in entries],
        [entry.grad for entry in entries],
        column("exp_avg"),
        column("exp_avg_sq"),
        column("max_exp_avg_sq") if group["amsgrad"] else [],
        column("step"),
        grad_scale=grad_scale,
        has_complex=any(entry.param.is_complex() for entry in entries),
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        **{name: group[name] for name in (*same, *how)},
    )


def _lazy_adam(entry: Entry, group: Mapping[str, Any]) -> None:
    """Steps a copy of the named rows, and puts them back."""
    index, values, _ = as_rows(entry.grad.coalesce(), whole_rows=True)
    moments = {name: entry.state[name][index] for name in _moment_names(group["amsgrad"])}
    rows = Entry(entry.param[index], values, {**moments, "step": entry.state["step"]})
    _adam([rows], group)
    entry.param[index] = rows.param
    for name, moment in moments.items():
        entry.state[name][index] = moment


def _sparse_adam(entry: Entry, group: Mapping[str, Any]) -> None:
    """torch's own class steps it, without the wrapper that would run the global hooks again."""
    param, grad, state = entry
    alias = param.detach()
    alias.grad = grad
    optimizer = torch.optim.SparseAdam([alias])
    optimizer.param_groups[0].update({name: group[name] for name in optimizer.defaults})
    optimizer.state[alias] = state
    inspect.unwrap(torch.optim.SparseAdam.step)(optimizer)


def step(
    entries: list[Entry], group: Mapping[str, Any], format: Format, clip: float, loss_scale: float
) -> None:
    """One group's update, with gradients multiplied by `clip` and divided by `loss_scale`."""
    with torch.set_grad_enabled(bool(group.get("differentiable"))):
        # The fused step divides in float32, where float16 gradients do not underflow. It writes the
        # result back, so it gets copies.
        is_fused = loss_scale != 1 and group.get("fused") and not format.lazy
        scale, dense = clip if is_fused else clip / loss_scale, []
        for param, grad, state in entries:
            grad = grad * scale if is_fused or scale != 1 else grad
            if grad.layout is torch.strided or param.layout is not torch.strided:
                dense.append(Entry(param, grad, state))
            elif format.count_dtype is None:
                _sparse_adam(Entry(param, as_coo(grad), state), group)
            elif format.lazy:
                _lazy_adam(Entry(param, as_coo(grad), state), group)
            else:
                dense.append(Entry(param, grad.to_dense(), state))
        if dense:
            _adam(dense, group, torch.tensor(loss_scale, dtype=torch.float32) if is_fused else None)
