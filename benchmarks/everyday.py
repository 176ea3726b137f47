"""The dull calls on records and sets, beside what a user would write instead."""

import collections
import dataclasses
import json
import pickle
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import ferrostep as fs
from ferrostep.examples.write_tables import parquet_options

from .harness import Bench, Cases, synced
from .inputs import make_examples


def _records() -> Cases:
    example, config = make_examples(1, 384)[0], fs.TrainingConfig()
    text, fields, vector = example.to_json(), json.loads(example.to_json()), example.embedding
    plain = dataclasses.make_dataclass("Example", list(fields))
    config_text, settings, array = config.to_json(), config.to_dict(), np.float32(vector)
    plain_config = dataclasses.make_dataclass("Config", list(settings))
    # As float32, so that orjson spells the same short numbers.
    arrayed = {**fields, "embedding": array}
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
        "example to_json": (
            example.to_json,
            "orjson",
            lambda: orjson.dumps(arrayed, option=orjson.OPT_SERIALIZE_NUMPY).decode(),
        ),
        "example from_json": (
            lambda: fs.TrainingExample.from_json(text),
            "orjson",
            lambda: plain(**orjson.loads(text)),
        ),
        "config to_json": (config.to_json, "orjson", lambda: orjson.dumps(settings).decode()),
        "config from_json": (
            lambda: fs.TrainingConfig.from_json(config_text),
            "orjson",
            lambda: plain_config(**orjson.loads(config_text)),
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

    group_rows = pq.read_metadata(folder / "ours.parquet").row_group(0).num_rows

    def select(rows: Any) -> Any:
        return {name: column[rows] for name, column in columns.items()}

    def built(*sets: fs.ExampleSet) -> Any:
        """A view copies nothing until it is used, so its columns are asked for."""
        return [each[name] for each in sets for name in columns]

    def to_arrays(table: Any) -> Any:
        """Checked arrays of the caller's own."""
        parts = [chunk.flatten().to_numpy() for chunk in table["embedding"].chunks]
        matrix = np.concatenate(parts).reshape(rows, -1)
        return (
            matrix,
            np.isfinite(matrix).all(),
            *(table[name].to_numpy() for name in ("quality", "reward", "weight")),
            table["route"].dictionary_encode(),
        )

    def to_table() -> Any:
        vectors = pa.FixedSizeListArray.from_arrays(x.ravel(), 384)
        absent = pa.nulls(rows, pa.list_(pa.float32()))
        empty = pa.ListArray.from_arrays(np.zeros(rows + 1, np.int32), pa.array([], pa.string()))
        rest = {"activations": absent, "attention": absent, "context": empty, "tags": empty}
        return pa.table({**columns, "embedding": vectors, **rest})

    def write_parquet(path: Path) -> None:
        table = to_table()
        pq.write_table(table, path, group_rows, **parquet_options(table.schema))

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
            "checked copy + factorize",
            lambda: (np.isfinite(x.copy()).all(), pd.factorize(routes)),
        ),
        "from_arrays, shared": (
            lambda: fs.ExampleSet.from_arrays(x, quality, routes, storage="shared"),
            "isfinite + factorize",
            lambda: (np.isfinite(x).all(), pd.factorize(routes)),
        ),
        "filter, to arrays": (
            lambda: built(data.filter(min_quality=0.5)),
            "mask",
            lambda: select(quality >= 0.5),
        ),
        "split, to arrays": (
            lambda: built(*data.split(0.2)),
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
            "pyarrow, same settings",
            synced(folder / "b.parquet", write_parquet),
        ),
        "read Parquet": (
            lambda: fs.ExampleSet.read(folder / "ours.parquet"),
            "pyarrow",
            lambda: to_arrays(
                pq.read_table(folder / "ours.parquet", page_checksum_verification=True)
            ),
        ),
    }
    frame, half = table.select(list(columns)).to_pandas(), data[: rows // 2]
    data.write(folder / "ours.arrow")

    def write_arrow(path: Path) -> None:
        table = to_table()
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)

    cases |= {
        "write Arrow": (
            lambda: data.write(folder / "a.arrow"),
            "pyarrow",
            synced(folder / "b.arrow", write_arrow),
        ),
        "read Arrow": (
            lambda: fs.ExampleSet.read(folder / "ours.arrow"),
            "pyarrow",
            lambda: to_arrays(
                pa.ipc.open_file(pa.memory_map(str(folder / "ours.arrow"))).read_all()
            ),
        ),
        "from pandas": (
            lambda: fs.ExampleSet.from_arrow(frame),
            "np.stack",
            lambda: (np.isfinite(np.stack(frame["embedding"])).all(), frame["route"].factorize()),
        ),
        "concat, to arrays": (
            lambda: built(fs.ExampleSet.concat([half, half])),
            "np.concatenate",
            lambda: [np.concatenate([c[: rows // 2]] * 2) for c in columns.values()],
        ),
        "a view's embedding": (lambda: data[::2].embedding, "copy", x[::2].copy),
        "summary": (
            data.summary,
            "NumPy",
            lambda: (
                collections.Counter(routes),
                [
                    np.quantile(c, [0, 0.25, 0.5, 0.75, 1])
                    for c in (quality, data.reward, data.weight)
                ],
            ),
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


def run(bench: Bench) -> None:
    bench.heading("Everyday calls, 384 wide")
    with tempfile.TemporaryDirectory() as folder:
        bench.compare_each(_records())
        bench.compare_each(_sets(1000, Path(folder)))
        bench.compare_each(_sets(100_000, Path(folder)))
