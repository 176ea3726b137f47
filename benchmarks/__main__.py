"""python -m benchmarks [SUITE ...] [--only TEXT] [--banking77 TRAIN.jsonl]"""

import argparse
import importlib

import ferrostep as fs

from .harness import Bench

SUITES = [
    "optimizer",
    "sparse",
    "examples",
    "loader",
    "models",
    "networks",
    "everyday",
    "saving",
    "commands",
    "jobs",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        default=SUITES,
        help=f"{', '.join(SUITES)}; on request growth, interrupts, ranks, iterations, originals",
    )
    parser.add_argument(
        "--only", default="", help="run the cases whose name holds this; | separates several"
    )
    parser.add_argument("--banking77", help="Banking77's training set as embedded JSON Lines")
    parser.add_argument(
        "--csv", help="Banking77's training set as text, for networks and iterations"
    )
    arguments = parser.parse_args()

    print(f"ferrostep {fs.__version__}, {fs.simd_level()}, {fs.get_num_threads()} threads")
    bench = Bench(arguments.only, arguments.banking77, arguments.csv)
    for suite in arguments.suites:
        importlib.import_module(f"{__package__}.{suite}").run(bench)
