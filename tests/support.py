"""Helpers that several test files share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import ferrostep as fs

ROOT = Path(__file__).parents[1]
DIGITS = ROOT / "examples" / "digits.jsonl"


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def python_command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def python(code, *arguments, **environment):
    """What `code` prints in a new process, which must succeed."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **environment}
    done = subprocess.run(
        python_command(code, *arguments),
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def varied_examples(count=30):
    """Every field in use, the optional ones on some rows only."""
    return [
        fs.TrainingExample(
            normal(4, seed=row),
            (row % 11) / 10,
            activations=normal(3, seed=row + 1) if row % 2 else None,
            attention=normal(row % 5, seed=row + 2) if row % 3 else None,
            reward=-1.5 * row if row % 4 else None,
            route=[None, "small", 'gr"oß\n},{', ""][row % 4],
            context=[f"turn {row}", "日本語"][: row % 3],
            weight=row % 7,
            tags=["en", "😀"][: (row + 1) % 3],
        )
        for row in range(count)
    ]


def clustered(rows=300, width=12, routes="abc", seed=0, **fields):
    """Rows around one centre for each route."""
    labels = np.random.default_rng(seed).integers(len(routes), size=rows)
    embedding = 2 * normal(len(routes), width, seed=99)[labels] + normal(rows, width, seed=seed)
    return fs.ExampleSet.from_arrays(embedding, **{"route": [routes[n] for n in labels], **fields})


def weights_of(model):
    if isinstance(model, fs.ContinuousTokenizer):
        return [model.encoder, model.decoder]
    return [array for layer in model.layers for array in layer]


def bits_of(model):
    return b"".join(array.tobytes() for array in weights_of(model))


MODELS = {
    "tokenizer": lambda width=12, seed=0: fs.ContinuousTokenizer(width, max(width // 6, 3), seed),
    "router": lambda width=12, seed=0: fs.Router(seed),
    "scorer": lambda width=12, seed=0: fs.Scorer(seed),
}
