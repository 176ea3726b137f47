"""The optimizer against the reference and against candle, torch and optax."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .. import reference
from .._core import TrainingConfig
from ..optimizer import AdamW
from ..reference import Array
from . import recordings
from .results import Result

# Large enough to be shared among threads, and odd, so that the last vector is a partial one.
_LARGE_SIZE = 2**18 + 37


def path(param: Array, grads: Iterable[Any], config: TrainingConfig, **options: Any) -> Array:
    """A copy of `param` after each of ferrostep's steps."""
    param = param.copy()
    optimizer, seen = AdamW(param, config, **options), []
    for grad in grads:
        optimizer.step(grad)
        seen.append(param.copy())
    return np.array(seen)


def against_reference() -> Iterator[Result]:
    """Each storage type on a long run, and float32 on a large array."""
    config = TrainingConfig(learning_rate=0.01, weight_decay=0.1)
    for subject, (start, grads), tolerance in [
        ("AdamW float32", reference.probe(np.float32), None),
        ("AdamW float64", reference.probe(np.float64), None),
        # The arithmetic is float32's, so only the last rounding is float16's.
        ("AdamW float16", reference.probe(np.float16), float(np.finfo(np.float16).eps)),
        ("AdamW float32, large", reference.probe(size=_LARGE_SIZE, steps=4), None),
    ]:
        found = path(start, grads, config)
        outcome = reference.compare(found, start, grads, config, tolerance=tolerance)
        where = f"first at {outcome.mismatch}" if outcome.mismatch else ""
        yield Result(subject, "reference", outcome.largest_error, outcome.tolerance, where)


def against_recordings() -> Iterator[Result]:
    """For each library and type, the worst of the recorded cases."""
    about, arrays = recordings.load("adamw")
    steps = np.array(about["steps"])
    for library, source in about["sources"].items():
        for dtype in ("float32", "float64"):
            start, grads = arrays["start"].astype(dtype), arrays["grads"].astype(dtype)
            worst = []
            for name in source["cases"]:
                case = about["cases"][name]
                config = TrainingConfig.from_dict(case["config"])
                found = path(start, grads, config, **case["options"])[steps - 1]
                expected = arrays[f"{library}.{name}.{dtype}"]
                error = reference.errors(found, expected, steps, config.learning_rate)
                row, element = np.unravel_index(error.argmax(), error.shape)
                where = f"worst in case {name}, step {steps[row]}, element {element}"
                worst.append((float(error.max()), where))
            largest, where = max(worst)
            tolerance = reference.default_tolerance(dtype, len(grads))
            yield Result(f"AdamW {dtype}", source["version"], largest, tolerance, where)
