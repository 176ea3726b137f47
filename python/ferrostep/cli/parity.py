"""`parity`."""

import argparse
import dataclasses
import sys

from .._core import __version__, get_num_threads, simd_level
from .output import add_json_flag, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Prints the largest error of each check, and exits with 1 if one is too large."
    add_json_flag(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from .. import parity

    machine = {"version": __version__, "simd": simd_level(), "threads": get_num_threads()}
    results = parity.run()
    failures = [result for result in results if not result.passed]
    if arguments.json:
        checks = {
            f"{result.subject} against {result.against}": {
                **dataclasses.asdict(result),
                "passed": result.passed,
            }
            for result in results
        }
        show({**machine, "passed": not failures, "checks": checks}, as_json=True)
    else:
        print("ferrostep {version}, {simd}, threads: {threads}\n".format(**machine))
        print(f"{'check':<24}{'against':<26}{'largest error':<15}tolerance")
        for result in results:
            print(
                f"{result.subject:<24}{result.against:<26}{result.largest_error:<15.1e}"
                f"{result.tolerance:<11.1e}{'ok' if result.passed else 'MISMATCH'}"
            )
    for result in failures:
        message = f"{result.subject} differs from {result.against}: {result.where}"
        print(f"ferrostep: error: {message}", file=sys.stderr)
    return 1 if failures else 0
