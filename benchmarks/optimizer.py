"""One AdamW step, through the NumPy class and the torch class."""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
import optax
import torch

import ferrostep as fs
import ferrostep.torch

from .harness import Bench, Call

K, M = 2**10, 2**20
SIZES = {
    "1k": [K],
    "64k": [64 * K],
    "200 tensors of 4k": [4 * K] * 200,
    "1M": [M],
    "16M": [16 * M],
    "64M": [64 * M],
}
Shapes = Sequence[Any]


def _random(shapes: Shapes, dtype: Any = np.float32) -> list[Any]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def numpy_class(shapes: Shapes, dtype: Any = np.float32, **options: Any) -> Call:
    optimizer = fs.AdamW(
        _random(shapes, dtype), **{"check_finite": False, "weight_decay": 0.01, **options}
    )
    grads = _random(shapes, dtype)
    return lambda: optimizer.step(grads)


def _parameters(shapes: Shapes, **to: Any) -> list[torch.Tensor]:
    params = [torch.nn.Parameter(torch.randn(shape).to(**to)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def torch_class(shapes: Shapes, to: Any = None, **options: Any) -> Call:
    return ferrostep.torch.AdamW(_parameters(shapes, **to or {}), **options).step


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


def streaming(shapes: Shapes) -> Call:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("stream.rs"), Path(folder, "stream.so")
        subprocess.run(
            ["rustc", "--edition=2024", "-O", "--crate-type=cdylib", "-o", library, source],
            check=True,
        )
        stream = ctypes.CDLL(str(library)).stream
    (size,) = shapes
    # Staggered, as our own state is.
    arrays = [np.ones(size + shift, np.float32)[shift:] for shift in range(0, 4 * 65808, 65808)]
    starts = (ctypes.c_void_p * 4)(*(array.ctypes.data for array in arrays))
    return lambda: stream(starts, *map(ctypes.c_size_t, (len(arrays[0]), fs.get_num_threads())))


def _faded() -> Call:
    """After one gradient and 3,000 of zero, the first moment has passed through the subnormals."""
    optimizer, zeros = (
        fs.AdamW(np.ones(64 * K, np.float32), check_finite=False),
        np.zeros(64 * K, np.float32),
    )
    optimizer.step(np.ones_like(zeros))
    for _ in range(3000):
        optimizer.step(zeros)
    return lambda: optimizer.step(zeros)


def run(bench: Bench) -> None:
    def row(case: str, ours: Any, **peers: Any) -> None:
        if bench.wants(case):
            bench.compare(
                case, ours(), {name.replace("_", " "): make() for name, make in peers.items()}
            )

    bench.heading("AdamW step, f32")
    for name, s in SIZES.items():
        peers = {"torch_fused": lambda s=s: fused(s), "DeepSpeed": lambda s=s: deepspeed(s)}
        row(
            f"{name}, NumPy class",
            lambda s=s: numpy_class(s),
            **peers,
            optax=lambda s=s: jitted_optax(s),
        )
        row(f"{name}, torch class", lambda s=s: torch_class(s), **peers)

    for name in ("16M", "64M"):
        s = SIZES[name]
        row(
            f"{name}, against memory",
            lambda s=s: numpy_class(s),
            streaming_loop=lambda s=s: streaming(s),
        )

    bench.heading("Clipping and 8-bit moments")
    for name in ("16M", "64M"):
        s = SIZES[name]
        plain = {"torch_fused": lambda s=s: fused(s), "DeepSpeed": lambda s=s: deepspeed(s)}
        clipped = {"torch_clip_+_fused": lambda s=s: fused(s, clip=True)}
        row(f"{name}, clipped", lambda s=s: numpy_class(s, max_grad_norm=1.0), **clipped)
        row(f"{name}, 8-bit", lambda s=s: numpy_class(s, moments="8bit"), **plain)
        row(
            f"{name}, 8-bit, clipped",
            lambda s=s: numpy_class(s, moments="8bit", max_grad_norm=1.0),
            **clipped,
        )

    bench.heading("Against our own plain step")
    for name, s in SIZES.items():
        row(
            f"{name}, check_finite=True",
            lambda s=s: numpy_class(s, check_finite=True),
            unchecked=lambda s=s: numpy_class(s),
        )
    row("64k, after 3,000 zero gradients", _faded, early_steps=lambda: numpy_class(SIZES["64k"]))

    bench.heading("Other types and shapes")
    types = {
        "f64": (np.float64, torch.float64),
        "bf16": (ml_dtypes.bfloat16, torch.bfloat16),
        "f16": (np.float16, torch.float16),
    }
    for label, (ours, theirs) in types.items():
        for name in ("64k", "1M", "16M"):
            s = SIZES[name]
            row(
                f"{name}, {label}",
                lambda s=s, t=ours: numpy_class(s, t),
                torch_fused=lambda s=s, t=theirs: fused(s, {"dtype": t}),
            )
    tiny, odd = [7] * 10_000, [(383, 97), 97, (1001, 61), 3]
    for name, s in (("10,000 tensors of 7", tiny), ("odd shapes, 98k", odd)):
        row(f"{name}, NumPy class", lambda s=s: numpy_class(s), torch_fused=lambda s=s: fused(s))
        row(f"{name}, torch class", lambda s=s: torch_class(s), torch_fused=lambda s=s: fused(s))
    filters, last = [(128, 128, 3, 3)] * 8, {"memory_format": torch.channels_last}
    row(
        "channels-last, 1.2M",
        lambda: torch_class(filters, last),
        torch_fused=lambda: fused(filters, last),
    )
    row(
        "channels-last, 1.2M, clipped",
        lambda: torch_class(filters, last, max_grad_norm=1.0),
        **{"torch_clip_+_fused": lambda: fused(filters, last, clip=True)},
    )
