"""`evaluate` and `predict`."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from .. import _core
from .._json import result_to_json
from ..examples import ExampleSet
from ..models import ContinuousTokenizer, Router, Scorer, load
from .data import DATA_HELP, add_reading_options, read_examples
from .output import add_json_flag, printable, show

_ROWS_AT_ONCE = 8192
_VALUES_AT_ONCE = 1 << 20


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
        "route, or a scorer's reward (if it has routes, its best route and the reward on each). "
        "With --extra, each is an object that also holds those columns, such as an id."
    )
    _add_common_arguments(parser)
    parser.add_argument(
        "--cost",
        "--costs",
        action="append",
        dest="costs",
        metavar="ROUTE=X",
        help="for a scorer: a route's cost, which its reward must make up for; give one for each "
        "route, or a JSON object of them all",
    )
    parser.set_defaults(run=_predict)


def _parse_costs(texts: Sequence[str], routes: Sequence[str]) -> dict[str, float]:
    """A route's name may hold commas, so they separate pairs only where it is not a route's."""
    pairs: list[tuple[str, Any]] = []
    for text in texts:
        try:
            if text.rpartition("=")[0] not in routes and text.lstrip().startswith("{"):
                pairs += json.loads(text).items()
                continue
            for part in [text] if text.rpartition("=")[0] in routes else text.split(","):
                route, cost = part.rsplit("=", 1)
                pairs.append((route, float(cost)))
        except ValueError:
            raise ValueError(f"--cost takes ROUTE=X or a JSON object, got {text!r}") from None
    if len(dict(pairs)) < len(pairs):
        raise ValueError("--cost names a route twice")
    return dict(pairs)


def _results(
    model: Any, rows: ExampleSet, costs: dict[str, float] | None
) -> dict[str, Iterable[str]]:
    """Each part of the result, as JSON text for every row."""
    if isinstance(model, ContinuousTokenizer):
        return {"code": _core.rows_to_json(model.encode(rows))}
    if isinstance(model, Router):
        return {"route": map(json.dumps, model.predict(rows))}
    rewards = (row[1:-1] for row in _core.rows_to_json(model.predict(rows).reshape(len(rows), -1)))
    if not model.routes:
        return {"reward": rewards}
    each = _object_template(model.routes)
    return {
        "best_route": map(json.dumps, model.best_route(rows, costs)),
        "rewards": (each % tuple(row.split(",")) for row in rewards),
    }


def _object_template(keys: Iterable[str]) -> str:
    """A JSON object with `%s` for each value."""
    return "{" + ", ".join(json.dumps(key).replace("%", "%%") + ": %s" for key in keys) + "}"


def _lines(
    model: Any, rows: ExampleSet, costs: dict[str, float] | None, as_json: bool
) -> Iterable[str]:
    if isinstance(model, Router) and not as_json and not rows.extras:
        return map(printable, model.predict(rows))
    parts = _results(model, rows, costs)
    if len(parts) == 1 and not rows.extras:
        return next(iter(parts.values()))
    if clashes := parts.keys() & set(rows.extras):
        name = clashes.pop()
        raise ValueError(f"the result has its own {name}; rename the extra: --extra NEW={name}")
    for name in reversed(rows.extras):
        column = rows[name]
        values = column if isinstance(column, list) else column.tolist()
        parts = {name: map(result_to_json, values), **parts}
    return map(_object_template(parts).__mod__, zip(*parts.values(), strict=True))


def _predict(arguments: argparse.Namespace) -> None:
    model, costs = load(arguments.model), None
    if arguments.costs is not None:
        if not isinstance(model, Scorer):
            raise ValueError(f"--cost needs a scorer, and {arguments.model} is not one")
        costs = _parse_costs(arguments.costs, model.routes)
        model._model.costs(list(costs.items()))  # Refuse them before any data is read.
    examples = read_examples(arguments.data, arguments, inputs_only=True)
    opening, separator, closing = ("[", ",\n", "]\n") if arguments.json else ("", "\n", "\n")
    values = 1 if isinstance(model, Router) else model._model.shape()[1]
    step = max(1, min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // values))
    for start in range(0, len(examples), step):
        lines = _lines(model, examples[start : start + step], costs, arguments.json)
        sys.stdout.write((separator if start else opening) + separator.join(lines))
    sys.stdout.write(closing)
