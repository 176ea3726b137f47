"""The network's training against scikit-learn's MLP."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .. import _core
from ..reference import Array
from . import recordings
from .results import Result

# scikit-learn's run is in float64, and ours in float32.
TOLERANCE = 1e-4


def _train(case: Mapping[str, Any], arrays: Mapping[str, Array]) -> tuple[list[float], list[Array]]:
    """Each epoch's loss, and the last weights and biases, from the recorded start."""
    x, y, widths, settings = arrays["x"], arrays["y"], case["widths"], case["settings"]
    depth, size = len(widths) - 1, settings["batch_size"]
    orders: list[Any] = _core.Perceptron.best_orders(depth, False) + ["C"] * depth
    params = [arrays[f"start{at}"].astype(np.float32, order) for at, order in enumerate(orders)]
    state = [(param, np.zeros_like(param), np.zeros_like(param)) for param in params]
    network = _core.Perceptron(widths, orders, settings["activation"], case["loss"], size, False, 0)
    adam = [settings[name] for name in ("learning_rate_init", "beta_1", "beta_2", "epsilon")]
    plan, rows = (size, (*adam, 0, settings["alpha"], np.inf), 0), np.arange(len(x), dtype=np.uintp)
    outputs, losses = widths[-1] if case["loss"] == "squared" else 1, []
    for _ in range(settings["max_iter"]):
        loss, penalty, _ = network.epoch(x, y, None, rows, state, plan, _core.get_num_threads())
        losses.append(loss / outputs + penalty)
    return losses, params


def against_recording() -> Iterator[Result]:
    """A recorded run for each loss, with the rows in their order."""
    about, everything = recordings.load("network")
    for name, case in about["cases"].items():
        arrays = {key.removeprefix(f"{name}."): array for key, array in everything.items()}
        losses, params = _train(case, arrays)
        errors = {"the loss": np.abs(losses / arrays["loss"] - 1).max()}
        for at, param in enumerate(params):
            theirs = arrays[f"end{at}"]
            errors[f"array {at}"] = np.abs(param - theirs).max() / np.abs(theirs).max()
        worst = list(errors)[np.argmax(list(errors.values()))]
        where = f"worst in {worst}"
        yield Result(f"network {name}", about["version"], float(errors[worst]), TOLERANCE, where)
