"""How time and peak memory grow when one size of the input grows tenfold. Linux only."""

import multiprocessing
import pickle
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ferrostep as fs

from .harness import Bench, Call, duration
from .inputs import make_examples

ONCE = fs.TrainingConfig(num_epochs=1)
Make = Callable[[int, Path], Call]


def _rows(use: Callable[[fs.ExampleSet], Any]) -> Make:
    def make(rows: int, _: Path) -> Call:
        data = make_examples(rows, 64)
        return lambda: use(data)

    return make


def _labelled(count: int, folder: Path) -> Call:
    names = [f"name-{number}" for number in range(count)]
    lists = [[name, "en"] for name in names]

    def use() -> Any:
        data = fs.ExampleSet.from_arrays(np.ones((count, 2), np.float32), route=names, tags=lists)
        data.write(folder / "a.jsonl")
        data = fs.ExampleSet.read(folder / "a.jsonl")
        parts = data.filter(route=names).split(0.5, stratify=True)
        return data.summary(), parts, list(data.batches(sampling="balanced"))

    return use


def _file(name: str, width: int | None = None) -> Make:
    def make(size: int, folder: Path) -> Call:
        data = make_examples(size, width) if width else make_examples(20, size)
        return lambda: (data.write(folder / name), fs.ExampleSet.read(folder / name))

    return make


def _files(count: int, folder: Path) -> Call:
    text = make_examples(1, 64)[0].to_json()
    for number in range(count):
        (folder / f"{number}.jsonl").write_text(text)
    return lambda: fs.ExampleSet.read(folder)


def _views(count: int, _: Path) -> Call:
    data = make_examples(10 * count, 8)
    return lambda: fs.ExampleSet.concat(data[10 * at : 10 * at + 10] for at in range(count))


def _optimizer(arrange: Callable[[int], list[Any]], is_grouped: bool = False) -> Make:
    def make(size: int, folder: Path) -> Call:
        params, grads = arrange(size), arrange(size)

        def use() -> None:
            optimizer = fs.AdamW([{"params": p} for p in params] if is_grouped else params)
            optimizer.step(grads)
            optimizer.save(folder / "state")
            optimizer.load(folder / "state")
            optimizer.load_state_dict(optimizer.state_dict())

        return use

    return make


def _tiny(count: int) -> list[Any]:
    return [np.ones(7, np.float32) for _ in range(count)]


def _routes(count: int, _: Path) -> Call:
    data = make_examples(20_000, 64, count)

    def use() -> Any:
        model = fs.Router()
        model.train(data, ONCE)
        return model.evaluate(data), model.predict(data)

    return use


def _epochs(count: int, folder: Path) -> Call:
    data, config = make_examples(64, 8), fs.TrainingConfig(num_epochs=count)
    return lambda: fs.Scorer().train(
        data, config, checkpoint=tempfile.mkdtemp(dir=folder), callback=lambda _: None
    )


CASES: dict[str, tuple[int, Make]] = {
    "rows: JSON Lines, written and read": (100_000, _file("a.jsonl", 64)),
    "rows: gzipped JSON array": (20_000, _file("a.json.gz", 64)),
    "rows: Parquet": (100_000, _file("a.parquet", 64)),
    "rows: Arrow": (100_000, _file("a.arrow", 64)),
    "rows: pickle": (200_000, _rows(lambda data: pickle.loads(pickle.dumps(data)))),
    "rows: split and summary": (200_000, _rows(lambda data: (data.split(0.2), data.summary()))),
    "rows: weighted epoch": (
        200_000,
        _rows(lambda d: sum(map(len, d.batches(sampling="weighted")))),
    ),
    "rows: training": (200_000, _rows(lambda data: fs.Router().train(data, ONCE))),
    "width: JSON Lines": (100_000, _file("a.jsonl")),
    "width: Parquet": (100_000, _file("a.parquet")),
    "distinct routes and tags": (50_000, _labelled),
    "files in a folder": (1000, _files),
    "views joined by concat": (300, _views),
    "a router's routes": (200, _routes),
    "epochs, with a checkpoint": (5000, _epochs),
    "parameters: make, step, save, load": (5_000_000, _optimizer(lambda n: [np.ones(n, "f")])),
    "tensors": (2000, _optimizer(_tiny)),
    "groups": (2000, _optimizer(_tiny, is_grouped=True)),
    "columns of one matrix as tensors": (300, _optimizer(lambda n: list(np.ones((100, n), "f").T))),
}


def _kilobytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _cost(case: str, size: int) -> tuple[float, float]:
    """The best of three times, and the megabytes that the first run adds to the peak."""
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as folder:
        CASES[case][1](10, Path(small))()
        call, times = CASES[case][1](size, Path(folder)), []
        Path("/proc/self/clear_refs").write_text("5")
        before = _kilobytes("VmRSS")
        for _ in range(3):
            started = time.perf_counter()
            call()
            times.append((time.perf_counter() - started, (_kilobytes("VmHWM") - before) / 1000))
    return min(times)[0], times[0][1]


def run(bench: Bench) -> None:
    print("\n### Growth\n\n| What grows tenfold | From | Time | Factor | Added memory |")
    print("|---|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for case, (size, _) in CASES.items():
            if bench.wants(case):
                (short, little), (long, much) = (
                    fresh.apply(_cost, (case, n)) for n in (size, 10 * size)
                )
                print(
                    f"| {case} | {size:,} | {duration(short)} → {duration(long)} "
                    f"| {long / short:.1f} | {little:.0f} → {much:.0f} MB |",
                    flush=True,
                )
