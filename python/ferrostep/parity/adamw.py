"""The optimizer against the reference and against candle, torch and optax."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .. import reference
from .._core import TrainingConfig
from ..optimizer import AdamW, Rows
from ..reference import Array
from . import recordings
from .results import Result

# Large enough to be shared among threads, and odd, so that the last vector is a partial one.
_LARGE_SIZE = 2**18 + 37
_CONFIG = TrainingConfig(learning_rate=0.01, weight_decay=0.1)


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
    config = _CONFIG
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


def other_rules() -> Iterator[Result]:
    """The rules of the torch classes `Adam` and `SparseAdam`, and sparse gradients."""
    config, (start, grads) = _CONFIG, reference.probe(size=12 * 7)
    param = start.copy()
    optimizer, found = AdamW(param, config), []
    for grad in grads:
        optimizer._engine.step([grad], "adam")
        found.append(param.copy())
    outcome = reference.compare(found, start, grads, config, rule="adam")
    yield Result("Adam with L2", "reference", outcome.largest_error, outcome.tolerance, "")

    # Each step names half as many rows as there are, some of them twice.
    index = np.random.default_rng(0).integers(12, size=(len(grads), 6))
    values = np.take_along_axis(grads.reshape(-1, 12, 7), index[:, :, None], axis=1)
    for subject, name, rule, is_lazy, config in [
        ("AdamW, rows", "adamw", reference.step, False, _CONFIG),
        ("AdamW, lazy rows", "adamw", reference.step, True, _CONFIG),
        (
            "SparseAdam",
            "sparse_adam",
            reference.sparse_adam_step,
            True,
            _CONFIG.replace(weight_decay=0),
        ),
    ]:
        param = start.reshape(12, 7).copy()
        optimizer, worst = AdamW(param, config, lazy=is_lazy), (0.0, 0)
        state = (param.astype(np.float64), np.zeros(param.shape), np.zeros(param.shape))
        for t, (rows, grad) in enumerate(zip(index, values, strict=True), 1):
            optimizer._engine.step([Rows(rows, grad)], name)
            if not is_lazy:
                rows, grad = np.r_[rows, 0:12], np.r_[grad, np.zeros_like(param)]
            state = reference.lazy_step(state, rows, grad, t, config, rule)
            error = reference.errors(param[None], state[0][None], [t], config.learning_rate)
            worst = max(worst, (float(error.max()), t))
        tolerance = reference.default_tolerance(np.float32)
        yield Result(subject, "reference", worst[0], tolerance, f"worst at step {worst[1]}")


def compact_moments() -> Iterator[Result]:
    """These are approximations, so each may be off by a code of its moments, and as much again."""
    start, grads = reference.probe(size=1037)
    expected = reference.trajectory(start, grads, _CONFIG)
    steps = np.arange(1, len(grads) + 1)
    for moments, tolerance in [("bf16", 2**-6), ("8bit", 2**-3)]:
        error = reference.errors(
            path(start, grads, _CONFIG, moments=moments), expected, steps, _CONFIG.learning_rate
        )
        step, element = np.unravel_index(error.argmax(), error.shape)
        where = f"worst at step {step + 1}, element {element}"
        yield Result(f"AdamW, {moments} moments", "reference", float(error.max()), tolerance, where)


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
