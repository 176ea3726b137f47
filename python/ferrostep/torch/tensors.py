"""Brings parameters and gradients into the plain form that the kernel reads."""

import math
import sys
from typing import Any, cast

import torch
from torch import Tensor

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_REAL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor itself."""
    is_sharded = type(tensor) not in _PLAIN_TYPES and is_dtensor(tensor)
    return cast(Tensor, tensor._local_tensor if is_sharded else tensor)


def suits_kernel(param: Tensor) -> bool:
    """Whether it is floating-point values in CPU memory, and not a subclass that redefines them."""
    param = local(param)
    return (
        param.is_cpu
        and param.dtype.to_real() in _REAL_DTYPES
        and param.layout is torch.strided
        and type(param).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES and not tensor.is_complex()


def plain(tensor: Tensor) -> Tensor:
    """An ordinary real tensor over the same memory: this rank's shard, and complex as pairs."""
    if type(tensor) not in _PLAIN_TYPES:
        tensor = local(tensor).detach().as_subclass(Tensor)
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def is_lazy_view(tensor: Tensor) -> bool:
    """Whether its memory does not hold its values: they are negated, conjugated, or all zero."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def readable(tensor: Tensor) -> Tensor:
    """`plain`, or a plain copy where the memory does not hold the values."""
    tensor = local(tensor)
    return plain(tensor.detach().clone() if is_lazy_view(tensor) else tensor)


def as_coo(grad: Tensor) -> Tensor:
    return grad if grad.layout is torch.sparse_coo else grad.to_sparse(layout=torch.sparse_coo)


def as_rows(grad: Tensor, whole_rows: bool) -> tuple[Tensor, Tensor, int]:
    """A sparse gradient's row numbers and values, and how many dimensions a number stands for.

    A gradient may name single elements. With `whole_rows`, each then names the row that it is in.
    """
    grad = as_coo(grad)
    index, values, depth = grad._indices(), grad._values(), grad.sparse_dim()
    if depth == 1:
        return index[0], values, 1
    sizes = index.new_tensor(grad.shape[:depth])[:, None]
    if ((index < 0) | (index >= sizes)).any():
        raise ValueError(f"a sparse gradient has an index outside its shape, {tuple(grad.shape)}")
    if whole_rows and depth:
        rows, place = torch.unique(index[0], return_inverse=True)
        filled = values.new_zeros(len(rows), *grad.shape[1:])
        return rows, filled.index_put_((place, *index[1:]), values, accumulate=True), 1
    strides = index.new_tensor([math.prod(grad.shape[axis + 1 : depth]) for axis in range(depth)])
    return (index * strides[:, None]).sum(0), values, depth
