"""Runs ferrostep and its peers in turns, and prints each case as a row of a Markdown table."""

import gc
import math
import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

Call = Callable[[], object]
# Our call, a peer's name, and its call.
Cases = dict[str, tuple[Call, str, Call]]

# Longer than OpenMP's and OpenBLAS's workers spin, so that nobody runs beside another's threads.
SETTLE_SECONDS = 0.15


def _time(call: Call, repeats: int) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - started) / repeats


def measure(calls: Mapping[str, Call], rounds: int = 7, seconds: float = 0.1) -> dict[str, float]:
    """Each call's median time over `rounds` turns of about `seconds` each, after a warm-up."""
    repeats = {}
    for name, call in calls.items():
        call()  # It may import or compile.
        once = _time(call, 1)
        once = once if once > 0.01 else _time(call, 5)
        repeats[name] = max(1, math.ceil(seconds / once))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            gc.collect(1)
            time.sleep(SETTLE_SECONDS)
            for _ in range(repeats[name] // 4):
                call()
            times[name].append(_time(call, repeats[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def synced(path: Path, write: Callable[[Path], object]) -> Call:
    """For a peer: replaces the file as safely as we do."""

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


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


@dataclass
class Bench:
    """Prints rows whose name holds `only`."""

    only: str = ""
    banking77: str | None = None
    csv: str | None = None

    def wants(self, case: str) -> bool:
        return any(part in case for part in self.only.split("|"))

    def heading(self, title: str) -> None:
        print(
            f"\n### {title}\n\n| Case | ferrostep | Peers | Ratio |\n|---|---|---|---|", flush=True
        )

    def compare(
        self, case: str, ours: Call, peers: Mapping[str, Call], *, per: int = 1, rounds: int = 7
    ) -> None:
        """The ratio is the fastest peer's time over ours. Times are divided by `per`."""
        if self.wants(case):
            times = measure({"ferrostep": ours, **peers}, rounds)
            self.report(case, {name: value / per for name, value in times.items()})

    def compare_each(self, cases: Cases) -> None:
        for case, (ours, peer, theirs) in cases.items():
            self.compare(case, ours, {peer: theirs}, rounds=5)

    def report(self, case: str, times: Mapping[str, float]) -> None:
        peers = sorted((value, name) for name, value in times.items() if name != "ferrostep")
        ratio = peers[0][0] / times["ferrostep"]
        listed = ", ".join(f"{name} {duration(value)}" for value, name in peers)
        print(
            f"| {case} | {duration(times['ferrostep'])} | {listed} | {ratio:.2f} |",
            flush=True,
        )
