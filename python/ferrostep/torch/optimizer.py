"""Stand-ins for torch's `AdamW`, `Adam` and `SparseAdam`."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..optimizer import Moments
from .base import KernelOptimizer

ParamsT: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]


class Adam(KernelOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` on ferrostep's kernel, with the same arguments, defaults and state dicts.

    Its weight decay is added to the gradient. The other arguments are those of `AdamW`.

    Example:
        >>> import torch
        >>> from ferrostep.torch import Adam
        >>> weight = torch.ones(1, requires_grad=True)
        >>> optimizer = Adam([weight], lr=0.25, weight_decay=10)
        >>> (-weight).sum().backward()  # The decay outweighs this gradient.
        >>> optimizer.step()
        >>> weight.tolist()
        [0.75]
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        moments: Moments | None = None,
        lazy: bool = False,
    ) -> None:
        self._start(max_grad_norm=max_grad_norm, moments=moments, lazy=lazy)
        torch.optim.Adam.__init__(
            self,
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves the unscaling to the step, as it does with torch's fused one.

        Lightning then refuses to clip, so it is only for float16, which GradScaler cannot unscale.
        """
        params = (param for group in self.param_groups for param in group["params"])
        return bool(self.defaults.get("fused")) and any(p.dtype is torch.float16 for p in params)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        """torch's constructor sets it."""


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW` on ferrostep's kernel, with the same arguments, defaults and state dicts.

    The kernel steps CPU parameters of any layout, with dense or sparse gradients. float16 and
    bfloat16 parameters get a float32 master value, so that small updates add up. A parameter on
    another device is stepped by torch's own AdamW, with torch's own state. As in torch, NaN is let
    through.

    Args:
        max_grad_norm: Scale all gradients so that their joint norm is at most this, without
            writing to them. `grad_norm` then holds the last step's norm before clipping.
        moments: "bf16" for half of the state's memory, or "8bit" for a quarter. A group may set
            its own.
        lazy: A sparse gradient changes only the rows that it names, decay included. A group may
            set its own.

    Example:
        >>> import torch
        >>> from ferrostep.torch import AdamW
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = AdamW([weight], lr=0.25, weight_decay=0)
        >>> (3 * weight[0] - 3 * weight[1]).backward()
        >>> optimizer.step()
        >>> weight.tolist()
        [0.75, 1.25]
    """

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
        moments: Moments | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
            moments=moments,
            lazy=lazy,
        )


class SparseAdam(KernelOptimizer, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam` on ferrostep's kernel, with the same arguments and state dicts.

    It takes only sparse gradients, changes only what they name, and has no weight decay.
    `max_grad_norm` and `moments` are those of `AdamW`.

    Example:
        >>> import torch
        >>> from ferrostep.torch import SparseAdam
        >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
        >>> optimizer = SparseAdam(table.parameters(), lr=0.25)
        >>> table(torch.tensor([1])).sum().backward()
        >>> optimizer.step()
        >>> table.weight.round(decimals=3).tolist()
        [[1.0], [0.75], [1.0]]
    """

    _is_sparse_adam = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        max_grad_norm: float | None = None,
        moments: Moments | None = None,
    ) -> None:
        self._start(max_grad_norm=max_grad_norm, moments=moments)
        super().__init__(params, lr, betas, eps, maximize)
