"""Making, saving and loading models and optimizers."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

import ferrostep as fs
import ferrostep.torch

from .harness import Bench, Cases, synced


def _saving(folder: Path) -> Cases:
    model, ours, theirs = fs.ContinuousTokenizer(768, 100), folder / "ours", folder / "theirs"
    arrays = {"encoder": model.encoder, "decoder": model.decoder}
    param = torch.ones(5_000_000, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer, peer = fs.AdamW(np.ones(5_000_000, np.float32)), torch.optim.AdamW([param])
    optimizer.step(param.grad.numpy())
    peer.step()
    state, peer_state = folder / "state", folder / "peer-state"
    cases: Cases = {
        "new tokenizer": (
            lambda: fs.ContinuousTokenizer(768, 100),
            "NumPy",
            lambda: np.random.default_rng(0).standard_normal((2, 768, 100), np.float32) * 0.05,
        ),
        "model save": (
            lambda: model.save(ours),
            "safetensors",
            synced(theirs, lambda path: safetensors.numpy.save_file(arrays, path)),
        ),
        "model load": (
            lambda: fs.load(ours),
            "safetensors",
            lambda: safetensors.numpy.load_file(theirs),
        ),
        "optimizer save, 5M": (
            lambda: optimizer.save(state),
            "torch.save",
            synced(peer_state, lambda path: torch.save(peer.state_dict(), path)),
        ),
        "optimizer load, 5M": (
            lambda: optimizer.load(state),
            "torch.load",
            lambda: peer.load_state_dict(torch.load(peer_state)),
        ),
    }
    for name in ("model save", "optimizer save, 5M"):
        cases[name][0](), cases[name][2]()
    return cases


def _states(count: int, size: int) -> Cases:
    params = [torch.ones(size, requires_grad=True) for _ in range(count)]
    for param in params:
        param.grad = torch.ones(size)
    arrays, grads = [np.ones(size, np.float32) for _ in params], [p.grad.numpy() for p in params]

    def started(optimizer: Any, *arguments: Any) -> Any:
        optimizer.step(*arguments)
        return optimizer

    makers = (
        lambda: started(fs.AdamW(arrays), grads),
        lambda: started(ferrostep.torch.AdamW(params)),
        lambda: started(torch.optim.AdamW(params, fused=True)),
    )
    ours, our_torch, peer = (make() for make in makers)
    state, peer_state = ours.state_dict(), copy.deepcopy(peer.state_dict())

    # Ours copy the state, where torch's share it.
    def peer_load() -> None:
        peer.load_state_dict(copy.deepcopy(peer_state))

    cases: Cases = {
        "make and first step, NumPy class": (makers[0], "torch fused", makers[2]),
        "make and first step, torch class": (makers[1], "torch fused", makers[2]),
        "state_dict, NumPy class": (
            ours.state_dict,
            "torch + copy",
            lambda: copy.deepcopy(peer.state_dict()),
        ),
        "load_state_dict, NumPy class": (
            lambda: ours.load_state_dict(state),
            "torch + copy",
            peer_load,
        ),
        "load_state_dict, torch class": (
            lambda: our_torch.load_state_dict(peer_state),
            "torch + copy",
            peer_load,
        ),
    }
    return {f"{name}, {count:,} of {size:,}": case for name, case in cases.items()}


def run(bench: Bench) -> None:
    bench.heading("Models and optimizers")
    with tempfile.TemporaryDirectory() as folder:
        bench.compare_each(_saving(Path(folder)))
        bench.compare_each(_states(1000, 100))
        bench.compare_each(_states(5, 1_000_000))
