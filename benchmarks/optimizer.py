"""One AdamW step, through the NumPy class and the torch class."""

import contextlib
import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import ml_dtypes
import numpy as np
import optax
import torch

import ferrostep as fs
import ferrostep.torch

from .harness import Bench, Call, measure

K, M = 2**10, 2**20
SIZES = {
    "1k": [K],
    "64k": [64 * K],
    "200 tensors of 4k": [4 * K] * 200,
    "1M": [M],
    "16M": [16 * M],
    "64M": [64 * M],
}
SHAPES = SIZES | {
    "10,000 tensors of 7": [7] * 10_000,
    "50 tensors of 100k": [100_000] * 50,
    "odd shapes, 98k": [(383, 97), 97, (1001, 61), 3],
    "channels-last, 1.2M": [(128, 128, 3, 3)] * 8,
}
Shapes = Sequence[Any]


def _random(shapes: Shapes, dtype: Any = np.float32) -> list[Any]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def numpy_class(shapes: Shapes, dtype: Any = np.float32, **options: Any) -> Call:
    optimizer = fs.AdamW(_random(shapes, dtype), **{"weight_decay": 0.01, **options})
    grads = _random(shapes, dtype)
    return lambda: optimizer.step(grads)


def _parameters(shapes: Shapes, **to: Any) -> list[torch.Tensor]:
    params = [torch.nn.Parameter(torch.randn(shape).to(**to)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def torch_class(shapes: Shapes, to: Any = None, **options: Any) -> Call:
    return ferrostep.torch.AdamW(_parameters(shapes, **to or {}), **options).step


def adam(kind: Any, shapes: Shapes, **options: Any) -> Call:
    return kind(_parameters(shapes), weight_decay=0.01, **options).step


def first_step(kind: Any, shapes: Shapes, **options: Any) -> Call:
    params = _parameters(shapes)
    return lambda: kind(params, **options).step()


def fused(shapes: Shapes, to: Any = None, clip: bool = False) -> Call:
    params = _parameters(shapes, **to or {})
    step = torch.optim.AdamW(params, fused=True).step
    return (
        (lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True), step()))
        if clip
        else step
    )


def deepspeed(shapes: Shapes) -> Call:
    with contextlib.redirect_stdout(sys.stderr):
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        step = DeepSpeedCPUAdam(_parameters(shapes), weight_decay=0.01).step
    # DeepSpeed sets this, and it makes each of torch's own steps search for a GPU driver.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    return step


def jitted_optax(shapes: Shapes) -> Call:
    optimizer = optax.adamw(1e-3, weight_decay=0.01)
    params, grads = (list(map(jax.numpy.array, _random(shapes))) for _ in range(2))
    carry = [params, optimizer.init(params)]

    def update(params: Any, state: Any, grads: Any) -> Any:
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    jitted = jax.jit(update, donate_argnums=(0, 1))

    def step() -> None:
        carry[:] = jax.block_until_ready(jitted(*carry, grads))

    return step


def _faded() -> Call:
    """After one gradient and 3,000 of zero, the first moment has passed through the subnormals."""
    optimizer, zeros = (
        fs.AdamW(np.ones(64 * K, np.float32)),
        np.zeros(64 * K, np.float32),
    )
    optimizer.step(np.ones_like(zeros))
    for _ in range(3000):
        optimizer.step(zeros)
    return lambda: optimizer.step(zeros)


def run(bench: Bench) -> None:
    def rows(size: str, ours: dict[str, Any], peers: dict[str, Any]) -> None:
        """Each maker takes the shapes. All of `ours` take turns with one set of peers."""
        shapes = SHAPES[size]
        ours = {f"{size}, {case}": make for case, make in ours.items()}
        if wanted := {case: make(shapes) for case, make in ours.items() if bench.wants(case)}:
            times = measure({**wanted, **{name: make(shapes) for name, make in peers.items()}})
            for case in wanted:
                bench.report(case, {"ferrostep": times[case], **{p: times[p] for p in peers}})

    def both(label: str, **options: Any) -> dict[str, Any]:
        return {
            f"{label}torch class": partial(torch_class, **options),
            f"{label}NumPy class": partial(numpy_class, **options),
        }

    def with_unchecked(label: str, **options: Any) -> dict[str, Any]:
        unchecked = partial(numpy_class, check_finite=False, **options)
        return {**both(label, **options), f"{label}NumPy class, unchecked": unchecked}

    fastest = {"torch fused": fused, "DeepSpeed": deepspeed}
    bench.heading("AdamW step, float32")
    for size in SIZES:
        rows(size, with_unchecked(""), {**fastest, "optax": jitted_optax})

    bench.heading("Compact moments")
    for size in ("1M", "16M", "64M"):
        ours = with_unchecked("bf16 moments, ", moments="bf16")
        rows(size, ours | with_unchecked("8-bit moments, ", moments="8bit"), fastest)

    bench.heading("Clipping")
    clipped = {"torch clip + fused": partial(fused, clip=True)}
    for size in ("16M", "64M"):
        ours = both("clipped, ", max_grad_norm=1.0)
        for label, moments in (("bf16", "bf16"), ("8-bit", "8bit")):
            ours |= both(f"clipped, {label} moments, ", max_grad_norm=1.0, moments=moments)
        rows(size, ours, clipped)

    bench.heading("Other types")
    types = {"float64": np.float64, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
    for name, dtype in types.items():
        to = {"dtype": getattr(torch, name)}
        for size in ("64k", "1M", "16M"):
            ours = {f"{name}, NumPy class": partial(numpy_class, dtype=dtype)}
            for moments in ("full", "bf16", "8bit")[: 1 if name == "float64" else 3]:
                ours[f"{name}, {moments} moments, torch class"] = partial(
                    torch_class, to=to, moments=moments
                )
            rows(size, ours, {"torch fused": partial(fused, to=to)})

    bench.heading("Other shapes and rules")
    for size in ("10,000 tensors of 7", "odd shapes, 98k"):
        rows(size, both(""), {"torch fused": fused})
    to = {"memory_format": torch.channels_last}
    ours = {
        "torch class": partial(torch_class, to=to),
        "bf16 moments": partial(torch_class, to=to, moments="bf16"),
        "8-bit moments": partial(torch_class, to=to, moments="8bit"),
    }
    rows("channels-last, 1.2M", ours, {"torch fused": partial(fused, to=to)})
    rows(
        "channels-last, 1.2M",
        {"clipped": partial(torch_class, to=to, max_grad_norm=1.0)},
        {"torch clip + fused": partial(fused, to=to, clip=True)},
    )
    for size in ("64k", "16M"):
        rows(
            size,
            {"Adam with L2": partial(adam, ferrostep.torch.Adam)},
            {"torch fused": partial(adam, torch.optim.Adam, fused=True)},
        )
    for size in ("1k", "200 tensors of 4k", "50 tensors of 100k", "16M"):
        rows(
            size,
            {"construction and first step": partial(first_step, ferrostep.torch.AdamW)},
            {"torch fused": partial(first_step, torch.optim.AdamW, fused=True)},
        )
    rows("64k", {"after 3,000 zero gradients": lambda _: _faded()}, {"early steps": numpy_class})
