"""Steps on an embedding table, and whole iterations around them."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import ferrostep as fs
from ferrostep.torch import AdamW, SparseAdam

from .harness import Bench, Call

# Rows, width, and ids in a batch.
TABLES = [(500_000, 64, 4096), (5_000_000, 64, 4096), (30_000, 100, 300), (2_000_000, 8, 50_000)]
# So many that the rows of one have left the cache before it comes again.
BATCHES = 64


def _ids(rows: int, count: int, kind: str) -> list[torch.Tensor]:
    random, shape = np.random.default_rng(0), (BATCHES, count)
    ranks = random.zipf(1.1, shape) % rows if kind == "Zipf" else random.integers(rows, size=shape)
    return list(torch.from_numpy(random.permutation(rows)[ranks]))


def _table(rows: int, width: int, sparse: bool = True) -> torch.nn.Embedding:
    return torch.nn.Embedding.from_pretrained(torch.ones(rows, width), freeze=False, sparse=sparse)


def _step(make: Callable[..., Any], rows: int, width: int, ids: list[torch.Tensor]) -> Call:
    weight, values = _table(rows, width).weight, torch.randn(len(ids[0]), width)
    optimizer, shape = make([weight]), weight.shape
    grads = itertools.cycle(
        [torch.sparse_coo_tensor(each[None], values, shape, check_invariants=True) for each in ids]
    )

    def step() -> None:
        weight.grad = next(grads)
        optimizer.step()

    step()  # The first makes the state.
    return step


def _numpy_step(rows: int, width: int, ids: list[torch.Tensor]) -> Call:
    optimizer = fs.AdamW(np.ones((rows, width), np.float32), lazy=True)
    values = torch.randn(len(ids[0]), width).numpy()
    grads = itertools.cycle([fs.Rows(each.numpy(), values) for each in ids])
    for _ in ids:
        optimizer.step(next(grads))
    return lambda: optimizer.step(next(grads))


def _iteration(
    make: Callable[..., Any], table: torch.nn.Embedding, ids: list[torch.Tensor]
) -> Call:
    """Matrix factorization: the ids are pairs, and the dot product of a pair should be 1."""
    optimizer, batches = make(table.parameters()), itertools.cycle(ids)

    def iterate() -> None:
        optimizer.zero_grad()
        left, right = table(next(batches)).chunk(2)
        ((left * right).sum(1) - 1).square().mean().backward()
        optimizer.step()

    return iterate


def run(bench: Bench) -> None:
    bench.heading("Sparse gradients")
    for (rows, width, count), kind in itertools.product(TABLES, ["Zipf", "uniform"]):
        case, ids = f"{rows:,} x {width}, {count:,} {kind} ids", _ids(rows, count, kind)
        if not bench.wants(case):
            continue
        peer = {"torch SparseAdam": _step(torch.optim.SparseAdam, rows, width, ids)}
        bench.compare(f"{case}, SparseAdam's step", _step(SparseAdam, rows, width, ids), peer)
        if (rows, width, count) != TABLES[0]:
            continue
        bench.compare(f"{case}, NumPy class's lazy step", _numpy_step(rows, width, ids), peer)
        for moments in ("bf16", "8bit"):
            ours = _step(lambda p, m=moments: AdamW(p, lazy=True, moments=m), rows, width, ids)
            bench.compare(f"{case}, lazy step, {moments} moments", ours, peer)
        bench.compare(
            f"{case}, whole iteration",
            _iteration(SparseAdam, _table(rows, width), ids),
            {"torch SparseAdam": _iteration(torch.optim.SparseAdam, _table(rows, width), ids)},
        )
        dense = _iteration(
            lambda p: torch.optim.AdamW(p, fused=True), _table(rows, width, False), ids
        )
        bench.compare(
            f"{case}, whole iteration, not lazy",
            _iteration(AdamW, _table(rows, width), ids),
            {"torch fused on the dense gradient": dense},
        )
