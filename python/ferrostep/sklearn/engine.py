"""Hands a scikit-learn model's arrays to the network engine, and decides its threads."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.utils._openmp_helpers import _openmp_effective_n_threads

from .. import _core

Array: TypeAlias = NDArray[Any]

_LOSSES = {"softmax": "softmax", "logistic": "logistic", "identity": "squared", "exp": "poisson"}
_fits: set[object] = set()


@contextlib.contextmanager
def sharing_threads() -> Iterator[None]:
    """Count a fit as running, so that fits in other threads divide the cores with it."""
    _fits.add(token := object())
    try:
        yield
    finally:
        _fits.remove(token)


def threads() -> int:
    """This thread's share of what OMP_NUM_THREADS, joblib and threadpoolctl allow."""
    share = _core.get_num_threads() // max(len(_fits), 1)
    return max(min(int(_openmp_effective_n_threads()), share), 1)


def readable(x: Any) -> Any:
    """A matrix of floats as the engine reads it, which is in place for all but odd layouts."""
    if issparse(x):
        x = x.tocsr()
        return tuple(np.require(part, None, ["C", "A"]) for part in (x.indptr, x.indices, x.data))
    return x if x.flags.aligned and min(x.strides) >= 0 else x.copy()


def best_orders(model: Any, x: Any) -> list[Any]:
    """The order in memory that trains fastest, for each of `coefs_` and then of `intercepts_`."""
    depth = len(model.coefs_)
    return _core.Perceptron.best_orders(depth, isinstance(x, tuple)) + ["C"] * depth


def singles(arrays: Sequence[Array], orders: Sequence[Any]) -> list[Array]:
    """Each array as float32 in its order. It is copied unless it can be trained in place."""
    pairs = zip(arrays, orders, strict=True)
    return [array.astype(np.float32, order, copy=not array.flags.behaved) for array, order in pairs]


def network(
    model: Any, x: Any, orders: Sequence[str], batch_size: int, dropout: float | None = None
) -> _core.Perceptron:
    """The engine for a model that has weights, and for inputs like the `readable` x."""
    widths = [model.n_features_in_, *map(len, model.intercepts_)]
    shapes = [weights.shape for weights in model.coefs_]
    if shapes != list(pairwise(widths)):
        raise ValueError(f"coefs_ has the shapes {shapes}, which do not fit the widths {widths}")
    loss = _LOSSES[model.out_activation_]
    return _core.Perceptron(
        widths, orders, model.activation, loss, batch_size, isinstance(x, tuple), dropout
    )


@dataclass
class Rows:
    """Some rows of a matrix, with the whole matrix's targets and weights."""

    x: Any
    y: Array
    weights: Array | None
    numbers: Array
