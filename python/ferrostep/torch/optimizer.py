"""The torch optimizer class."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import _core
from . import shards, state
from .hooks import hooked_on_demand

# The layout of 8-bit moments and master values. State dicts carry it in each group.
_STATE_VERSION = 1


@functools.cache
def _openmp_entry_points() -> tuple[int, int] | None:
    """torch's workers keep spinning after its own work, so the step borrows them where it can."""
    if not torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        return None
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return None
    parallel, number = (
        ctypes.cast(f, ctypes.c_void_p).value or 0
        for f in (library.GOMP_parallel, library.omp_get_thread_num)
    )
    return parallel, number


def _check_group(group: dict[str, Any]) -> None:
    for option in ("capturable", "differentiable"):
        if group.get(option):
            raise ValueError(
                f"ferrostep.torch.AdamW cannot honour {option}=True; use torch.optim.AdamW"
            )
    if group["state_version"] > _STATE_VERSION:
        raise ValueError(f"the state has version {group['state_version']}, from a newer ferrostep")
    _core.TorchKernel.check_group(group)


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` on ferrostep's kernel, with the same arguments, defaults and state dicts.

    It takes CPU tensors of any layout. float16 and bfloat16 parameters get float32 state and a
    float32 master value, so that small updates add up. As in torch, NaN is let through. `foreach`
    and `fused` change nothing; `capturable` and `differentiable` are refused.

    Args:
        max_grad_norm: Scale all gradients so that their joint norm is at most this, without
            writing to them. `grad_norm` then holds the last step's norm before clipping.
        moments: "8bit" for a quarter of the state's memory. A group may set its own.
    """

    grad_norm: float | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        moments: str | None = None,
    ) -> None:
        self._own_defaults = {
            "max_grad_norm": max_grad_norm,
            "moments": moments,
            "state_version": _STATE_VERSION,
        }
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )
        # torch's fused step unscales gradients itself. Ours leaves that to GradScaler.
        self._step_supports_amp_scaling = False
        self._kernel = _core.TorchKernel(_openmp_entry_points())
        self._zero = shards.enclosing_zero_optimizer()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of CPU parameters, with any settings of its own."""
        self.defaults.update(self.__dict__.pop("_own_defaults", {}))
        super().add_param_group(param_group)
        try:
            _check_group(self.param_groups[-1])
            for param in self.param_groups[-1]["params"]:
                state.check_device(param)
        except Exception:
            self.param_groups.pop()
            raise

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        if "_kernel" not in self.__dict__:
            self._kernel, self._zero = _core.TorchKernel(_openmp_entry_points()), None

    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns the closure's result, if any."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = self.param_groups
        limit = groups[0]["max_grad_norm"]
        if any(group["max_grad_norm"] != limit for group in groups):
            raise ValueError(
                "max_grad_norm limits the norm over all groups, so it must be the same in each"
            )
        norm = None if limit is None else shards.norm_over_ranks(self._kernel, groups, self._zero)
        fresh: list[Tensor] = []

        def prepare(
            param: Tensor, group: dict[str, Any]
        ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
            grad = state.plain_gradient(param)
            conformed = state.conformed(param, self.state.get(param, {}), group)
            if not self.state.get(param):
                fresh.append(param)
            self.state[param] = conformed
            return state.plain(param), grad, state.plain_state(conformed)

        try:
            self.grad_norm, changed = self._kernel.step(groups, self.state, prepare, limit, norm)
        except Exception:
            for param in fresh:
                del self.state[param]
            raise
        # So that autograd notices a graph that was built from the old values.
        torch.autograd.graph.increment_version(changed)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of this class or of `torch.optim.AdamW`.

        The saved settings take over, except `moments`: the state is converted to this optimizer's.
        State that does not fit the parameters is refused, and changes nothing.
        """
        loaded: dict[Tensor, dict[str, Any]] = {}

        # torch would cast all state to the parameter's dtype, so it goes around torch's loader.
        def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any] | None:
            if [len(group["params"]) for group in saved["param_groups"]] != [
                len(group["params"]) for group in self.param_groups
            ]:
                return None  # For torch to refuse, in its own words.
            groups, rest = [], dict(saved["state"])
            for ours, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
                kept = {key: ours[key] for key in ("max_grad_norm", "state_version")}
                group = {
                    "amsgrad": False,
                    "maximize": False,
                    **kept,
                    **theirs,
                    "moments": ours["moments"],
                    "capturable": False,
                }
                _check_group(group)
                groups.append(group)
                for param, key in zip(ours["params"], theirs["params"], strict=True):
                    if entry := rest.pop(key, None):
                        loaded[param] = state.conformed(param, entry, group, copy=True)
            return {**saved, "state": rest, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(loaded), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)
