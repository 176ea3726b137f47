"""A tokenizer step on two ranks of one thread each, beside one process."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .harness import Bench
from .inputs import make_examples

# Input width, code width, batch size and epochs.
SHAPES = [(384, 64, 32, 4), (768, 128, 256, 20), (768, 128, 2048, 20), (1536, 256, 4096, 10)]
ROWS = 8192


def _seconds(launcher: list[str], threads: int, arguments: list[Any]) -> float:
    command = [
        sys.executable,
        *launcher,
        "-m",
        "ferrostep",
        "train",
        "tokenizer",
        *map(str, arguments),
        "--json",
    ]
    environment = {**os.environ, "FERROSTEP_NUM_THREADS": str(threads)}
    return float(json.loads(subprocess.check_output(command, env=environment))["seconds"])


def run(bench: Bench) -> None:
    bench.heading("Two ranks (input, embed, batch)")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launches = {"ferrostep": (torchrun, 1), "one thread": ([], 1), "two threads": ([], 2)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data.arrow")
        for width, embed_dim, size, epochs in SHAPES:
            make_examples(ROWS, width).write(path)
            arguments = [
                path,
                "--embed-dim",
                embed_dim,
                "--batch-size",
                size,
                "--num-epochs",
                epochs,
                "--out",
                Path(folder, "model"),
            ]
            rounds = [
                {name: _seconds(*launch, arguments) for name, launch in launches.items()}
                for _ in range(2)
            ]
            steps = epochs * ROWS // size
            bench.report(
                f"{width}, {embed_dim}, {size}",
                {name: min(times[name] for times in rounds) / steps for name in launches},
            )
