"""The joint norm of gradients that lie on several devices or ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._core import TorchKernel
from .tensors import as_coo, is_dtensor, local, readable, suits_kernel


def _sum_of_squares(kernel: TorchKernel, grads: list[Tensor]) -> float:
    ours: list[Tensor] = []
    norms: dict[torch.device, list[Tensor]] = defaultdict(list)
    for grad in map(local, grads):
        if grad.layout is not torch.strided:
            grad = as_coo(grad).coalesce().values()
        if suits_kernel(grad):
            ours.append(readable(grad))
        elif not grad.is_meta:
            wide = torch.promote_types(grad.dtype, torch.float32)
            norms[grad.device].append(torch.linalg.vector_norm(grad.detach(), dtype=wide))
    # One wait for each device.
    others = (norm for some in norms.values() for norm in torch.stack(some).tolist())
    return kernel.sum_of_squares(ours) + sum(norm * norm for norm in others)


def joint_norm(kernel: TorchKernel, params: Iterable[Any]) -> float:
    """Shards of a DTensor are summed over their ranks, and its replicas count once."""
    by_sharding: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for param in params:
        if param.grad is not None:
            placements = param.placements if is_dtensor(param) else ()
            axes = [axis for axis, how in enumerate(placements) if not how.is_replicate()]
            by_sharding[tuple((param.device_mesh, axis) for axis in axes)].append(param.grad)
    total = 0.0
    for sharding, grads in by_sharding.items():
        squares = _sum_of_squares(kernel, grads)
        for mesh, axis in sharding:
            # Offloaded shards are on the CPU, where the mesh's backend may not reach.
            shared = torch.tensor(squares, dtype=torch.float64, device=mesh.device_type)
            torch.distributed.all_reduce(shared, group=mesh.get_group(axis))
            squares = shared.item()
        total += squares
    return math.sqrt(total)
