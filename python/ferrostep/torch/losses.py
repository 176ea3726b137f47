"""Which of torch's losses the engine computes itself, and on what targets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

_OBJECTIVES = {
    nn.CrossEntropyLoss: "softmax",
    nn.BCEWithLogitsLoss: "logistic",
    nn.MSELoss: "squared",
}
_AS_MODULES = [
    (F.cross_entropy, nn.CrossEntropyLoss),
    (F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss),
    (F.mse_loss, nn.MSELoss),
]


class Native(NamedTuple):
    """A loss in the engine's terms. It is `factor` times the sum or the mean over the rows."""

    objective: str
    truth: Any
    factor: float
    is_mean: bool


def as_module(loss: Callable[..., torch.Tensor]) -> Any:
    return next((kind() for function, kind in _AS_MODULES if loss is function), loss)


def is_known(loss: object) -> bool:
    return type(loss) in _OBJECTIVES


def is_plain(tensor: Any, dtype: torch.dtype) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.requires_grad
        and not tensor.is_neg()
    )


def native(loss: Any, is_hooked: bool, y: Any, shape: tuple[int, ...], width: int) -> Native | None:
    """None leaves the loss to autograd. The output has `shape`, and the last layer `width` outputs.

    It refuses the targets that torch would broadcast, or take although they are no probabilities.
    """
    objective = _OBJECTIVES.get(type(loss))
    if objective is None or not isinstance(y, torch.Tensor):
        return None
    has_classes = objective == "softmax" and not y.is_floating_point()
    if not has_classes:
        if y.shape != shape:
            raise ValueError(f"the target has shape {tuple(y.shape)}, but the output has {shape}")
        if objective != "squared" and y.numel():
            least, most = map(float, torch.aminmax(y.detach()))
            if not 0 <= least <= most <= 1:
                raise ValueError(f"the target must be from 0 to 1, but is from {least} to {most}")
    if is_hooked or loss.reduction not in ("mean", "sum"):
        return None
    is_mean, weight = loss.reduction == "mean", loss._buffers.get("weight")
    if objective == "softmax":
        smoothing = loss.label_smoothing
        if shape[1:] != (width,) or not 0 <= smoothing <= 1:
            return None
        if has_classes:
            suits = weight is None or (
                not smoothing and is_plain(weight, torch.float32) and weight.shape == (width,)
            )
            if not (suits and is_plain(y, torch.int64) and y.shape == shape[:1]):
                return None
            weight = None if weight is None else weight.contiguous()
            truth = y.contiguous(), weight, loss.ignore_index, smoothing
            return Native(objective, truth, 1.0, is_mean)
        if smoothing or loss.ignore_index >= 0:
            return None
    if weight is not None or loss._buffers.get("pos_weight") is not None:
        return None
    if not is_plain(y, torch.float32):
        return None
    # The engine adds up over a row's outputs, and halves a square.
    factor = 1.0 if objective == "softmax" or not is_mean else 1 / width
    return Native(objective, y.contiguous(), factor * (2 if objective == "squared" else 1), is_mean)
