"""Whole commands, beside the script that one would write instead."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import ferrostep as fs

from .harness import Bench, Call, Cases
from .inputs import make_examples


def python(*arguments: Any) -> Call:
    return lambda: subprocess.run(
        [sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL
    )


def _commands(folder: Path, rows: int) -> Cases:
    path, model = folder / "data.jsonl", folder / "router"
    make_examples(rows, 384).write(path)

    python("-m", "ferrostep", "train", "router", path, "--num-epochs", "1", "--out", model)()
    fs.ContinuousTokenizer(384, 64).save(tokenizer := folder / "tokenizer")
    reading = f"""
import orjson, numpy as np
rows = [orjson.loads(line) for line in open({str(path)!r}, "rb")]
x, routes = np.array([r["embedding"] for r in rows], np.float32), [r["route"] for r in rows]
"""
    predicting = f"""{reading}
import safetensors.numpy
model = safetensors.numpy.load_file({str(model)!r})
best = (x @ model["weights"] + model["bias"]).argmax(1)
"""
    encoding = f"""{reading}
import sys, safetensors.numpy
codes = x @ safetensors.numpy.load_file({str(tokenizer)!r})["encoder"]
options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
sys.stdout.buffer.writelines(orjson.dumps(code, option=options) for code in codes)
"""
    converting = f"""
import pyarrow.json, pyarrow.parquet
pyarrow.parquet.write_table(pyarrow.json.read_json({str(path)!r}), {str(folder / "b.parquet")!r})
"""
    commands = {
        "predict": ((model, path), f"{predicting}print(*best, sep=chr(10))"),
        "predict codes": ((tokenizer, path), encoding),
        "evaluate": (
            (model, path),
            f"{predicting}print(np.mean(best == np.unique(routes, return_inverse=True)[1]))",
        ),
        "inspect": ((path,), f"{reading}print(x.shape, np.unique(routes, return_counts=True))"),
        "convert": ((path, folder / "a.parquet"), converting),
    }
    return {
        f"ferrostep {name}, {rows:,} rows": (
            python("-m", "ferrostep", name.split()[0], *arguments),
            "a script",
            python("-c", script),
        )
        for name, (arguments, script) in commands.items()
    }


START: Cases = {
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
}


def run(bench: Bench) -> None:
    bench.heading("Commands, 384 wide")
    with tempfile.TemporaryDirectory() as folder:
        bench.compare_each(START)
        bench.compare_each(_commands(Path(folder), 300))
        bench.compare_each(_commands(Path(folder), 30_000))
