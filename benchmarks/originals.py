"""Beside the published crates: candle-nn's AdamW and kizzasi-tokenizer's trainer."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ferrostep as fs
from ferrostep.parity.tokenizer import in_file_order
from tests.parity.originals_client import Originals, training_arguments

from .harness import Bench, Call

K, M = 2**10, 2**20
# Tensor sizes, and enough steps in a request to hide its trip through the pipe.
STEPS = {
    "1k": ([K], 5000),
    "64k": ([64 * K], 200),
    "200 tensors of 4k": ([4 * K] * 200, 20),
    "1M": ([M], 10),
    "16M": ([16 * M], 1),
}
# Input width, code width, batch size, and steps in an epoch.
EPOCHS = [(64, 16, 32, 2000), (384, 64, 32, 400), (768, 128, 256, 40), (1536, 256, 1024, 8)]
# candle allocates a tensor for each operation. These stop glibc from handing each back to the
# system, whose page faults would otherwise be much of the peer's time.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}


@contextlib.contextmanager
def _peers(name: str, request: str, **arguments: Any) -> Iterator[dict[str, Call]]:
    """The original on as many threads as we have, and on one, which is faster for small work."""
    with contextlib.ExitStack() as stack:
        peers: dict[str, Call] = {}
        for threads in sorted({1, fs.get_num_threads()}):
            process = Originals(RAYON_NUM_THREADS=str(threads), **KEEP_FREED_MEMORY)
            stack.callback(process.close)
            process.ask(request, **arguments)
            label = f"{name} on {threads} thread{'s' * (threads > 1)}"
            peers[label] = functools.partial(process.ask, "run_prepared")
        yield peers


def _adamw(bench: Bench, case: str, sizes: list[int], steps: int) -> None:
    random, config = np.random.default_rng(0), fs.TrainingConfig()
    params, grads = ([random.standard_normal(size, np.float32) for size in sizes] for _ in range(2))
    # candle does not look for NaN either.
    optimizer = fs.AdamW(params, config, check_finite=False)

    def ours() -> None:
        for _ in range(steps):
            optimizer.step(grads)

    arguments = {"config": config.to_dict(), "sizes": sizes, "steps": steps}
    with _peers("candle", "prepare_steps", **arguments) as peers:
        bench.compare(case, ours, peers, per=steps)


def _tokenizer(bench: Bench, case: str, width: int, embed_dim: int, size: int, steps: int) -> None:
    rows = np.random.default_rng(0).standard_normal((size * steps, width), np.float32)
    data, model = fs.ExampleSet.from_arrays(rows), fs.ContinuousTokenizer(width, embed_dim)
    config = fs.TrainingConfig(num_epochs=1, batch_size=size)

    def ours() -> None:
        model.train(data, config, batching=in_file_order(config), progress=False)

    with tempfile.TemporaryDirectory() as folder:
        start = Path(folder, "start")
        model.export_kizzasi(start)
        arguments = training_arguments(start, rows, config)
        with _peers("kizzasi", "prepare_training", **arguments) as peers:
            bench.compare(case, ours, peers, per=steps)


def run(bench: Bench) -> None:
    bench.heading("AdamW step, beside candle-nn")
    for name, (sizes, steps) in STEPS.items():
        if bench.wants(case := f"candle {name}"):
            _adamw(bench, case, sizes, steps)
    bench.heading("Tokenizer step (input, embed, batch), beside kizzasi-tokenizer")
    for shape in EPOCHS:
        if bench.wants(case := "kizzasi {}, {}, {}".format(*shape)):
            _tokenizer(bench, case, *shape)
