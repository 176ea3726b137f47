"""Batches for torch: alone, inside a training loop, and from a set on disk."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import ferrostep as fs
from ferrostep.torch.loader import Loader

from .harness import Bench, Call

CLASSES = 77
Pairs = Callable[[], Iterable[Any]]


def _inputs(rows: int, width: int) -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    return random.standard_normal((rows, width), np.float32), random.integers(CLASSES, size=rows)


def _sources(x: Any, y: Any, size: int) -> dict[str, Pairs]:
    """Each gives a shuffled epoch of (inputs, labels)."""
    data = fs.ExampleSet.from_arrays(x, extras={"y": y})
    loader, x, y = Loader(data, batch_size=size), torch.from_numpy(x), torch.from_numpy(y)

    def indexed() -> Iterator[Any]:
        for index in torch.randperm(len(x)).split(size):
            yield x.index_select(0, index), y.index_select(0, index)

    two = Loader(data, batch_size=size, keys=["embedding", "y"])
    theirs = DataLoader(TensorDataset(x, y), size, shuffle=True)
    return {
        "Loader": lambda: ((batch["embedding"], batch["y"]) for batch in loader),
        "two keys": lambda: ((batch["embedding"], batch["y"]) for batch in two),
        "index_select": indexed,
        "DataLoader": lambda: theirs,
    }


def _bare(source: Pairs) -> Call:
    def epoch() -> None:
        for _ in source():
            pass

    return epoch


def _training(source: Pairs, width: int) -> Call:
    """A linear classifier: the lightest model, for which the batches matter most."""
    model = torch.nn.Linear(width, CLASSES)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def epoch() -> None:
        for x, y in source():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    return epoch


def _in_memory(bench: Bench, rows: int, width: int, size: int) -> None:
    case = f"{rows:,} rows, {width} wide, batch {size:,}"
    kinds = ("Loader", "Loader and DataLoader", "training loop", "Loader with two keys")
    cases = [f"{kind}, {case}" for kind in kinds]
    if not any(map(bench.wants, cases)):
        return
    sources = _sources(*_inputs(rows, width), size)
    ours, batches = sources.pop("Loader"), -(-rows // size)
    peer = {"index_select": _bare(sources["index_select"])}
    bench.compare(cases[0], _bare(ours), peer, per=batches)
    bench.compare(cases[3], _bare(sources["two keys"]), peer, per=batches)
    if (rows, width) == (100_000, 384):
        peer = {"DataLoader": _bare(sources["DataLoader"])}
        bench.compare(cases[1], _bare(ours), peer, per=batches, rounds=3)
        peer = {"index_select": _training(sources["index_select"], width)}
        bench.compare(cases[2], _training(ours, width), peer, per=batches, rounds=5)


def _on_disk(bench: Bench, rows: int, size: int) -> None:
    case = f"on disk, {rows:,} rows, 384 wide, batch {size:,}"
    if not bench.wants(case):
        return
    import datasets

    datasets.disable_progress_bars()
    x, y = _inputs(rows, 384)
    data = fs.ExampleSet.from_arrays(x, extras={"y": y}, storage="disk")
    batches, random = data.batches(batch_size=size), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        datasets.Dataset(data.to_arrow().select(["embedding", "y"])).save_to_disk(folder)
        saved = datasets.load_from_disk(folder).with_format("numpy")
        peers = {
            "datasets, shuffle and iter": _bare(
                lambda: saved.shuffle(generator=random, keep_in_memory=True).iter(size)
            ),
            "datasets, by index": _bare(
                lambda: map(saved.__getitem__, np.split(random.permutation(rows), starts))
            ),
        }
        starts = range(size, rows, size)
        ours = _bare(lambda: ((batch["embedding"], batch["y"]) for batch in batches))
        bench.compare(case, ours, peers, per=len(batches), rounds=3)


def run(bench: Bench) -> None:
    torch.set_num_threads(fs.get_num_threads())
    bench.heading("Batches with one label column, time per batch")
    for rows, width in (
        (100_000, 384),
        (2_000, 384),
        (1_000_000, 384),
        (300_000, 20),
        (30_000, 1536),
    ):
        for size in (32, 1024):
            _in_memory(bench, rows, width, size)
    for size in (32, 1024):
        _on_disk(bench, 100_000, size)
