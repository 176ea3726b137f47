"""`evaluate` and `predict`."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterable
from typing import Any

from .. import _core
from ..examples import ExampleSet
from ..models import ContinuousTokenizer, Router, load
from .data import DATA_HELP, add_reading_options, read_examples
from .output import add_json_flag, printable, show

_ROWS_AT_ONCE = 8192


def _add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a saved model or a checkpoint")
    parser.add_argument("data", nargs="+", metavar="DATA", help=DATA_HELP)
    add_reading_options(parser)
    add_json_flag(parser)


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_common_arguments(parser)
    parser.set_defaults(run=_evaluate)


def _evaluate(arguments: argparse.Namespace) -> None:
    metrics = load(arguments.model).evaluate(read_examples(arguments.data, arguments))
    show(dataclasses.asdict(metrics), arguments.json)


def add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Prints a line for each example, or with --json one array: a tokenizer's code, a router's "
        "route, or a scorer's reward (if it has routes, its best route and the reward on each)."
    )
    _add_common_arguments(parser)
    parser.set_defaults(run=_predict)


def _predictions(model: Any, rows: ExampleSet, as_json: bool) -> Iterable[str]:
    if isinstance(model, ContinuousTokenizer):
        return _core.rows_to_json(model.encode(rows))
    if isinstance(model, Router):
        return map(json.dumps if as_json else printable, model.predict(rows))
    rewards = _core.rows_to_json(model.predict(rows).reshape(len(rows), -1))
    if not model.routes:
        return (row[1:-1] for row in rewards)
    routes = model.routes
    return (
        json.dumps({"best_route": best, "rewards": dict(zip(routes, json.loads(row), strict=True))})
        for best, row in zip(model.best_route(rows), rewards, strict=True)
    )


def _predict(arguments: argparse.Namespace) -> None:
    model, examples = load(arguments.model), read_examples(arguments.data, arguments)
    opening, separator, closing = ("[", ",\n", "]\n") if arguments.json else ("", "\n", "\n")
    for start in range(0, len(examples), _ROWS_AT_ONCE):
        lines = _predictions(model, examples[start : start + _ROWS_AT_ONCE], arguments.json)
        sys.stdout.write((separator if start else opening) + separator.join(lines))
    sys.stdout.write(closing)
