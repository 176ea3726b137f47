"""Batching, and reading and writing JSON Lines."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import polars as pl
import pyarrow.json
import torch

import ferrostep as fs

from .harness import Bench, Call, synced
from .inputs import make_examples

ROWS = {8: 1_000_000, 384: 100_000, 3072: 12_000}
# VmHWM, unlike getrusage, starts anew in a child.
PEAK_MEMORY = """
import re, sys, ferrostep as fs
data = fs.ExampleSet.read(sys.argv[1])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _batching(bench: Bench, data: fs.ExampleSet, size: int, sampling: str) -> None:
    batches = data.batches(batch_size=size, sampling=sampling)
    arrays = [
        np.array(column) for column in (data.embedding, data.quality, data.reward, data.weight)
    ]
    tensors = list(map(torch.from_numpy, arrays))
    random, rows = np.random.default_rng(0), len(data)
    chances = arrays[3] / arrays[3].sum(dtype=np.float64)

    def ours() -> Any:
        for batch in batches:
            kept = batch.embedding, batch.quality, batch.reward, batch.weight
        return kept

    def with_numpy() -> Any:
        order = (
            random.permutation(rows)
            if sampling == "uniform"
            else random.choice(rows, rows, p=chances)
        )
        a, b, c, d = arrays
        for start in range(0, rows, size):
            index = order[start : start + size]
            kept = a.take(index, 0), b.take(index), c.take(index), d.take(index)
        return kept

    def with_torch() -> Any:
        order = (
            torch.randperm(rows)
            if sampling == "uniform"
            else torch.multinomial(tensors[3], rows, True)
        )
        a, b, c, d = tensors
        for index in order.split(size):
            kept = (
                a.index_select(0, index),
                b.index_select(0, index),
                c.index_select(0, index),
                d.index_select(0, index),
            )
        return kept

    name = "shuffled" if sampling == "uniform" else sampling
    bench.compare(
        f"{name}, {data.width} wide, batch {size:,}",
        ours,
        {"np.take": with_numpy, "index_select": with_torch},
        per=rows,
    )


def _with_extras(
    bench: Bench, data: fs.ExampleSet, path: Path, schema: dict[str, Any], case: str
) -> None:
    rows = np.arange(len(data))
    extras = {"id": 2**60 + rows, "text": [f"the text of row {row}" for row in rows]}
    fs.ExampleSet.from_arrays(data.embedding, data.quality, data.route, extras=extras).write(path)
    schema = {**schema, "id": pl.Int64, "text": pl.String}
    peers = {
        "polars": lambda: pl.read_ndjson(path, schema=schema),
        "pyarrow": lambda: pyarrow.json.read_json(path),
    }
    bench.compare(case, lambda: fs.ExampleSet.read(path, extras=list(extras)), peers, rounds=3)


def _files(bench: Bench, data: fs.ExampleSet, folder: Path) -> None:
    path, copy = folder / "examples.jsonl", folder / "copy.jsonl"
    data.write(path)
    size = f"{data.width} wide, {path.stat().st_size / 1e6:.0f} MB"
    vector, texts = pl.List(pl.Float32), pl.List(pl.String)
    types = [vector, vector, vector, pl.Float32, pl.Float32, pl.String, texts, pl.Float32, texts]
    schema = dict(zip(data[0].to_dict(), types, strict=True))

    def with_orjson() -> Any:
        with path.open("rb") as file:
            return np.array([orjson.loads(line)["embedding"] for line in file], np.float32)

    peers = {
        "polars": lambda: pl.read_ndjson(path, schema=schema),
        "pyarrow": lambda: pyarrow.json.read_json(path),
        "orjson": with_orjson,
    }
    bench.compare(f"read, {size}", lambda: fs.ExampleSet.read(path), peers, rounds=3)

    if bench.wants(f"read with extras, {size}"):
        _with_extras(bench, data, copy, schema, f"read with extras, {size}")
    if not bench.wants(f"write, {size}"):
        return
    records = [
        {**example.to_dict(), "embedding": row}
        for example, row in zip(data, data.embedding, strict=True)
    ]
    frame = pl.read_ndjson(path, schema=schema)

    def to_file(write: Any) -> Call:
        def fill(path: Path) -> None:
            with path.open("wb") as file:
                write(file)

        return synced(copy, fill)

    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    peers = {
        "orjson": to_file(
            lambda file: file.writelines(orjson.dumps(record, option=options) for record in records)
        ),
        "polars": to_file(frame.write_ndjson),
    }
    bench.compare(f"write, {size}", lambda: data.write(copy), peers, rounds=5)


def _peak_memory(folder: Path) -> None:
    data, path = make_examples(220_000, 384), folder / "large.jsonl"
    data.write(path)
    peak = int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, path])) * 1024
    arrays = len(data) * (data.width + 3) * 4
    print(
        f"\nReading {path.stat().st_size / 1e9:.2f} GB into {arrays / 1e6:.0f} MB of arrays: "
        f"the process peaks at {peak / 1e6:.0f} MB"
    )


def run(bench: Bench) -> None:
    bench.heading("An epoch of batches, time per row")
    for width, rows in ROWS.items():
        data = make_examples(rows, width)
        for sampling in ("uniform", "weighted"):
            for size in (32, 1024):
                _batching(bench, data, size, sampling)
    bench.heading("JSON Lines")
    with tempfile.TemporaryDirectory() as folder:
        for width, rows in ROWS.items():
            _files(bench, make_examples(rows // 3, width), Path(folder))
        if bench.wants("peak memory"):
            _peak_memory(Path(folder))
