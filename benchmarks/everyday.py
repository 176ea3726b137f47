"""The dull calls and commands, beside what a user would write instead."""

import dataclasses
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
import torch

import ferrostep as fs

from .examples import make_examples
from .harness import Bench, Call

Cases = dict[str, tuple[Call, str, Call]]


def _synced(path: Path, write: Any) -> Call:
    """Replaces the file as safely as we do."""

    def sync(path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)

    def run() -> None:
        temporary = path.with_suffix(".tmp")
        write(temporary)
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)

    return run


def _records() -> Cases:
    example, config = make_examples(1, 384)[0], fs.TrainingConfig()
    text, fields, vector = example.to_json(), json.loads(example.to_json()), example.embedding
    plain = dataclasses.make_dataclass("Example", list(fields))
    config_text, settings, array = config.to_json(), config.to_dict(), np.float32(vector)
    return {
        "example from a list": (
            lambda: fs.TrainingExample(vector, 0.5),
            "np.array",
            lambda: np.array(vector, np.float32),
        ),
        "example from an array": (
            lambda: fs.TrainingExample(array, 0.5),
            "checked copy",
            lambda: np.isfinite(array.copy()).all(),
        ),
        "example to_json": (example.to_json, "json", lambda: json.dumps(fields)),
        "example from_json": (
            lambda: fs.TrainingExample.from_json(text),
            "orjson",
            lambda: plain(**orjson.loads(text)),
        ),
        "config to_json": (config.to_json, "json", lambda: json.dumps(settings)),
        "config from_json": (
            lambda: fs.TrainingConfig.from_json(config_text),
            "json",
            lambda: json.loads(config_text),
        ),
    }


def _sets(rows: int, folder: Path) -> Cases:
    data = make_examples(rows, 384)
    x, quality, routes = np.array(data.embedding), data.quality, np.array(data.route, dtype=object)
    columns = {
        "embedding": x,
        "quality": quality,
        "reward": data.reward,
        "weight": data.weight,
        "route": routes,
    }
    examples, records = (
        list(data),
        [{name: column[row] for name, column in columns.items()} for row in range(rows)],
    )
    random, table, batches = np.random.default_rng(0), data.to_arrow(), data.batches(batch_size=64)
    data.write(folder / "ours.parquet")

    def select(rows: Any) -> Any:
        return {name: column[rows] for name, column in columns.items()}

    def to_arrays(table: Any) -> Any:
        matrix = table["embedding"].combine_chunks().flatten().to_numpy().reshape(rows, -1)
        return (
            matrix,
            np.isfinite(matrix).all(),
            *(table[name].to_numpy() for name in ("quality", "reward", "weight")),
            table["route"].to_pylist(),
        )

    def to_table() -> Any:
        vectors = pa.FixedSizeListArray.from_arrays(x.ravel(), 384)
        absent = pa.nulls(rows, pa.list_(pa.float32()))
        empty = pa.ListArray.from_arrays(np.zeros(rows + 1, np.int32), pa.array([], pa.string()))
        rest = {"activations": absent, "attention": absent, "context": empty, "tags": empty}
        return pa.table({**columns, "embedding": vectors, **rest})

    def routes_by_batch() -> Any:
        return [
            (x.take(index, 0).size, routes.take(index).tolist())
            for index in np.array_split(random.permutation(rows), len(batches))
        ]

    cases: Cases = {
        "set from objects": (
            lambda: fs.ExampleSet(examples),
            "np.array",
            lambda: [np.array([r[name] for r in records]) for name in columns],
        ),
        "from_arrays": (
            lambda: fs.ExampleSet.from_arrays(x, quality, routes),
            "isfinite + np.unique",
            lambda: (np.isfinite(x).all(), np.unique(routes, return_inverse=True)),
        ),
        "filter": (lambda: data.filter(min_quality=0.5), "mask", lambda: select(quality >= 0.5)),
        "split": (
            lambda: data.split(0.2),
            "permutation",
            lambda: list(map(select, np.split(random.permutation(rows), [rows // 5]))),
        ),
        "data[i]": (lambda: data[rows // 2], "dict of columns", lambda: select(rows // 2)),
        "routes in batches": (
            lambda: [(batch.embedding.size, batch.route) for batch in batches],
            "np.take",
            routes_by_batch,
        ),
        "pickle round trip": (
            lambda: pickle.loads(pickle.dumps(data, 5)),
            "dict of arrays",
            lambda: pickle.loads(pickle.dumps(columns, 5)),
        ),
        "to_arrow": (data.to_arrow, "pa.table", to_table),
        "from_arrow": (
            lambda: fs.ExampleSet.from_arrow(table),
            "to_numpy",
            lambda: to_arrays(table),
        ),
        "write Parquet": (
            lambda: data.write(folder / "a.parquet"),
            "pyarrow",
            _synced(folder / "b.parquet", lambda path: pq.write_table(to_table(), path)),
        ),
        "read Parquet": (
            lambda: fs.ExampleSet.read(folder / "ours.parquet"),
            "pyarrow",
            lambda: to_arrays(pq.read_table(folder / "ours.parquet")),
        ),
    }
    tokenizer, router = fs.ContinuousTokenizer(384, 64), fs.Router()
    router.train(data, fs.TrainingConfig(num_epochs=1), progress=False)
    encoder, decoder, weights, bias = (
        tokenizer.encoder,
        tokenizer.decoder,
        router.weights,
        router.bias,
    )
    labels = np.unique(routes, return_inverse=True)[1]

    def errors() -> Any:
        error = x @ encoder @ decoder - x
        return np.mean(error**2), np.mean(abs(error)), np.mean(x**2)

    cases["tokenizer evaluate"] = (lambda: tokenizer.evaluate(data), "NumPy", errors)
    cases["router evaluate"] = (
        lambda: router.evaluate(data),
        "NumPy",
        lambda: np.mean((x @ weights + bias).argmax(1) == labels),
    )
    return {f"{name}, {rows:,} rows": case for name, case in cases.items()}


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
        "model save": (
            lambda: model.save(ours),
            "safetensors",
            _synced(theirs, lambda path: safetensors.numpy.save_file(arrays, path)),
        ),
        "model load": (
            lambda: fs.load(ours),
            "safetensors",
            lambda: safetensors.numpy.load_file(theirs),
        ),
        "optimizer save, 5M": (
            lambda: optimizer.save(state),
            "torch.save",
            _synced(peer_state, lambda path: torch.save(peer.state_dict(), path)),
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


def _commands(folder: Path) -> Cases:
    path, model = folder / "data.jsonl", folder / "router"
    make_examples(3000, 384).write(path)

    def python(*arguments: Any) -> Call:
        return lambda: subprocess.run(
            [sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL
        )

    python("-m", "ferrostep", "train", "router", path, "--num-epochs", "1", "--out", model)()
    script = f"""
import orjson, numpy as np, safetensors.numpy
x = np.array([orjson.loads(line)["embedding"] for line in open({str(path)!r}, "rb")], np.float32)
model = safetensors.numpy.load_file({str(model)!r})
print(*(x @ model["weights"] + model["bias"]).argmax(1), sep="\\n")
"""
    return {
        "import ferrostep": (
            python("-c", "import ferrostep"),
            "import numpy",
            python("-c", "import numpy"),
        ),
        "ferrostep --version": (
            python("-m", "ferrostep", "--version"),
            "import numpy",
            python("-c", "import numpy, argparse"),
        ),
        "ferrostep predict, 3,000 rows": (
            python("-m", "ferrostep", "predict", model, path),
            "a script",
            python("-c", script),
        ),
    }


def run(bench: Bench) -> None:
    bench.heading("Everyday calls, 384 wide")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for make in (
            _records,
            lambda: _sets(1000, folder),
            lambda: _sets(100_000, folder),
            lambda: _saving(folder),
            lambda: _commands(folder),
        ):
            for case, (ours, peer, theirs) in make().items():
                bench.compare(case, ours, {peer: theirs}, rounds=3)
