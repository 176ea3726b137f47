"""How long Ctrl-C takes to arrive in each long call."""

import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import ferrostep as fs

from .harness import Bench, Call, duration
from .inputs import make_examples


def _delay(call: Call, after: float) -> float:
    timer = threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT))
    started = time.perf_counter()
    timer.start()
    try:
        while time.perf_counter() < started + 30:
            call()
    except KeyboardInterrupt:
        return time.perf_counter() - started - after
    raise RuntimeError("Ctrl-C was lost")


def run(bench: Bench) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    data, wide = make_examples(500_000, 384), make_examples(20_000, 3072)
    large, whole = fs.ContinuousTokenizer(3072, 1024), fs.TrainingConfig(batch_size=len(wide))
    unrouted = fs.ExampleSet.from_arrays(wide.embedding, wide.quality)
    print("\n### Ctrl-C\n\n| Case | Longest of five waits |\n|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cases: dict[str, Call] = {
            "train": lambda: fs.Router().train(data, checkpoint=tempfile.mkdtemp(dir=folder)),
            "train, one huge batch": lambda: large.train(wide, whole),
            "evaluate": lambda: large.evaluate(wide),
            "encode": lambda: large.encode(wide),
            "default scorer": lambda: fs.Scorer().train(unrouted),
            "update": lambda: fs.Router().update(data),
        }
        for suffix in ("jsonl", "jsonl.gz", "parquet", "arrow"):
            path = folder / f"a.{suffix}"
            if bench.wants(f"read {suffix}"):
                data.write(path)
            cases[f"read {suffix}"] = lambda path=path: fs.ExampleSet.read(path)
            cases[f"write {suffix}"] = lambda path=path: data.write(path)
        for case, call in cases.items():
            if bench.wants(case):
                longest = max(_delay(call, 0.03 + 0.17 * turn) for turn in range(5))
                print(f"| {case} | {duration(longest)} |", flush=True)
