"""The epochs of a fit with Adam, with scikit-learn's batches, split and stopping rule."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neural_network._stochastic_optimizers import AdamOptimizer

from . import engine
from .engine import Array, Rows

# These are scikit-learn's own messages, which programs filter by and tests match.
_NOT_FINITE = (
    "Solver produced non-finite parameter weights. The input data may contain large values and "
    "need to be preprocessed."
)
_TOO_FEW = (
    "The validation set is too small. Increase 'validation_fraction' or the size of your dataset."
)
_CLIPPED = "Got `batch_size` less than 1 or larger than sample size. It is going to be clipped"
_UNFINISHED = (
    "Stochastic Optimizer: Maximum iterations (%d) reached and the optimization hasn't converged "
    "yet."
)
_AUTO_BATCH = 200
_ADVICE = "Lower learning_rate_init, or scale the inputs and the targets."
# A loss this many times that of both the first weights and all-zero outputs has run away.
_RUNAWAY = 100


class Validation:
    """Held-out rows, scored by accuracy or R². scikit-learn's metrics take longer than an epoch."""

    def __init__(self, model: Any, rows: Rows, orders: list[str]) -> None:
        self._model, self._rows, self._y = model, rows, rows.y[rows.numbers]
        self._weights = None if rows.weights is None else rows.weights[rows.numbers]
        self._network = engine.network(model, rows.x, orders, len(rows.numbers))
        if not is_classifier(model):
            self._variance = self._mean((self._y - self._mean(self._y)) ** 2)

    def _mean(self, values: Array) -> Any:
        return np.average(values, axis=0, weights=self._weights)

    def score(self) -> float:
        model, rows = self._model, self._rows
        arrays = model.coefs_ + model.intercepts_
        outputs = self._network.outputs(rows.x, rows.numbers, arrays, engine.threads())
        if not np.isfinite(outputs).all():
            return math.nan
        if model.out_activation_ == "softmax":
            return float(self._mean(outputs.argmax(axis=1) == self._y))
        if is_classifier(model):
            is_right = ((outputs > 0) == self._y).all(axis=1)
            return float(self._mean(is_right | (len(model.classes_) == 1)))
        with np.errstate(all="ignore"):
            predicted = outputs.astype(np.float64)
            predicted = np.exp(predicted) if model.out_activation_ == "exp" else predicted
            error = self._mean((predicted - self._y) ** 2)
            return float(
                np.where(self._variance > 0, 1 - error / self._variance, error == 0).mean()
            )


def rows_of(model: Any, x: Any, y: Array, weights: Array | None) -> Rows:
    """All the rows, from the inputs and the matrix of targets that scikit-learn has checked."""
    if y.shape[1] != (outputs := len(model.intercepts_[-1])):
        raise ValueError(f"y has {y.shape[1]} columns, but the model has {outputs} outputs")
    if model.out_activation_ == "softmax":
        y = y.argmax(axis=1).astype(np.uint32)
    else:
        y = engine.readable(y if y.dtype in (np.float32, np.float64) else y.astype(np.float32))
    if model.out_activation_ == "exp" and y.min() < 0:
        raise ValueError(f"loss='poisson' needs targets of at least 0, but y holds {y.min()}")
    if weights is not None:
        if not weights.any():
            raise ValueError("Sample weights must contain at least one non-zero number.")
        weights = np.require(weights, np.float64, ["C", "A"])
    return Rows(engine.readable(x), y, weights, np.arange(len(y), dtype=np.uintp))


def _split(model: Any, rows: Rows) -> tuple[Rows, Rows]:
    is_binary = is_classifier(model) and model.n_outputs_ == 1
    kept, held = train_test_split(
        rows.numbers,
        random_state=model._random_state,
        test_size=model.validation_fraction,
        stratify=rows.y.astype(bool) if is_binary else None,
    )
    return replace(rows, numbers=kept), replace(rows, numbers=held)


def _merged(rows: Rows) -> Rows:
    """Each distinct row once, with the weight of all its copies, in the order of their bytes.

    A batch of all the rows then has the same bits whether a row is repeated or weighted, as
    scikit-learn asks of its estimators.
    """
    if isinstance(rows.x, tuple):
        starts, columns, values = rows.x
        spans = [slice(starts[row], starts[row + 1]) for row in rows.numbers]
        inputs = (columns[span].tobytes() + values[span].tobytes() for span in spans)
    else:
        inputs = (rows.x[row].tobytes() for row in rows.numbers)
    firsts, weights = dict[bytes, int](), np.zeros(len(rows.y))
    for row, key in zip(rows.numbers.tolist(), inputs, strict=True):
        first = firsts.setdefault(key + rows.y[row].tobytes(), row)
        weights[first] += 1 if rows.weights is None else rows.weights[row]
    kept = [row for _, row in sorted(firsts.items()) if weights[row]]
    return replace(rows, weights=weights, numbers=np.array(kept, np.uintp))


def _batch_size(model: Any, rows: int) -> int:
    if model.batch_size == "auto":
        return min(_AUTO_BATCH, rows)
    if model.batch_size > rows:
        warnings.warn(_CLIPPED, stacklevel=1)
    return min(int(model.batch_size), rows)


@contextlib.contextmanager
def _in_float32(model: Any, orders: list[str]) -> Iterator[None]:
    """Give the model weights that the engine can train meanwhile."""

    def convert(change: Callable[[list[Array]], list[Array]]) -> None:
        # After early stopping, scikit-learn's best weights are the very ones that it trains on.
        are_best = getattr(model, "_best_coefs", None) is model.coefs_
        arrays, depth = change(model.coefs_ + model.intercepts_), len(model.coefs_)
        model.coefs_, model.intercepts_ = arrays[:depth], arrays[depth:]
        if are_best:
            model._best_coefs, model._best_intercepts = model.coefs_, model.intercepts_

    dtype = np.result_type(model.coefs_[0].dtype, np.float32)
    convert(lambda arrays: engine.singles(arrays, orders))
    try:
        yield
    finally:
        convert(lambda arrays: [array.astype(dtype, "C", copy=False) for array in arrays])


def fit(model: Any, rows: Rows, held_out: Rows | None, dtype: Any, incremental: bool) -> None:
    """Train `model` in place. `dtype` is that in which scikit-learn would compute."""
    if model.early_stopping and incremental:
        raise ValueError("partial_fit does not support early_stopping=True")
    if model.early_stopping and held_out is None:
        rows, held_out = _split(model, rows)
    if held_out is not None and len(held_out.numbers) < 2:
        raise ValueError(_TOO_FEW)
    # A warm start may watch the other measure than the fit before it did.
    if held_out is not None and model.validation_scores_ is None:
        model.validation_scores_, model.best_validation_score_ = [], -np.inf
        model.best_loss_ = None
    elif held_out is None and model.best_loss_ is None:
        model.best_loss_ = np.inf

    orders = engine.best_orders(model, rows.x)
    with engine.sharing_threads(), _in_float32(model, orders):
        if not incremental or not hasattr(model, "_optimizer"):
            settings = model.learning_rate_init, model.beta_1, model.beta_2, model.epsilon
            model._optimizer = AdamOptimizer(model.coefs_ + model.intercepts_, *settings)
        validation = None if held_out is None else Validation(model, held_out, orders)
        try:
            is_sound = _epochs(model, rows, validation, np.dtype(dtype), incremental)
        except KeyboardInterrupt:
            is_sound = True
            warnings.warn("Training interrupted by user.", stacklevel=1)
        if validation is not None:
            model.coefs_, model.intercepts_ = model._best_coefs, model._best_intercepts

    if not is_sound:
        diverged = f"The fit diverged in iteration {model.n_iter_ + 1}"
        if validation is None or not np.isfinite(model.best_validation_score_):
            raise ValueError(f"{_NOT_FINITE} {diverged}, beyond float32's range. {_ADVICE}")
        message = f"{diverged}, and keeps its best weights from before. {_ADVICE}"
        warnings.warn(message, ConvergenceWarning, stacklevel=1)


def _epochs(
    model: Any, rows: Rows, validation: Validation | None, dtype: np.dtype[Any], incremental: bool
) -> bool:
    """Returns whether the numbers have stayed finite."""
    adam, count = model._optimizer, len(rows.numbers)
    orders = engine.best_orders(model, rows.x)
    adam.ms, adam.vs = engine.singles(adam.ms, orders), engine.singles(adam.vs, orders)
    arrays = list(zip(model.coefs_ + model.intercepts_, adam.ms, adam.vs, strict=True))
    batch_size = _batch_size(model, count)
    batches = rows
    if batch_size == count <= _AUTO_BATCH and not (incremental or model.dropout):
        batches = _merged(rows)
        batch_size = max(len(batches.numbers), 1)
    network = engine.network(model, rows.x, orders, batch_size, model.dropout)
    network.steps = adam.t
    # scikit-learn clips probabilities at the precision of their type.
    ceiling = -math.log(np.finfo(dtype).eps)
    loss_type = np.float64 if is_classifier(model) else dtype.type
    settings = adam.learning_rate_init, adam.beta_1, adam.beta_2, adam.epsilon
    seed = model._random_state.randint(2**63, dtype=np.uint64) if model.dropout else 0
    plan = batch_size, (*settings, model.weight_decay, model.alpha, ceiling), seed
    outputs = model.n_outputs_ if model.out_activation_ == "identity" else 1
    model.n_iter_, first = 0, math.inf
    while True:
        if model.shuffle:
            model._random_state.shuffle(rows.numbers)
        try:
            loss, penalty, before = network.epoch(
                rows.x, rows.y, batches.weights, batches.numbers, arrays, plan, engine.threads()
            )
        finally:
            adam.t = network.steps
        if not math.isfinite(loss + penalty):
            return False
        first = before if before is not None and not model.n_iter_ else first
        model.n_iter_ += 1
        model.t_ += count
        model.loss_ = loss_type(loss / outputs + penalty)
        model.loss_curve_.append(model.loss_)
        if model.verbose:
            print(f"Iteration {model.n_iter_}, loss = {model.loss_:.8f}")
        model._update_no_improvement_count(validation is not None, validation, None, None)
        if model._no_improvement_count > model.n_iter_no_change:
            watched = "Training loss" if validation is None else "Validation score"
            adam.trigger_stopping(
                f"{watched} did not improve more than tol={model.tol:f} for "
                f"{model.n_iter_no_change:d} consecutive epochs.",
                model.verbose,
            )
            break
        if incremental:
            break
        if model.n_iter_ == model.max_iter:
            warnings.warn(_UNFINISHED % model.max_iter, ConvergenceWarning, stacklevel=1)
            break
    has_risen = validation is None and loss > _RUNAWAY * first
    if has_risen and model.loss_ > _RUNAWAY * np.mean(np.square(rows.y, dtype=np.float64)):
        message = (
            f"The fit diverged: its loss rose from {first / outputs:.3g} to {model.loss_:.3g}."
        )
        warnings.warn(f"{message} {_ADVICE}", ConvergenceWarning, stacklevel=1)
    # A second moment that has overflowed would stop its weight for ever.
    return all(math.isfinite(squares.max()) for squares in adam.vs)
