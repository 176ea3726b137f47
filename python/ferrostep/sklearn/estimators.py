"""Subclasses of scikit-learn's two networks, which keep its checks and replace its Adam."""

import copy
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn import neural_network
from sklearn.base import BaseEstimator
from sklearn.neural_network._base import ACTIVATIONS
from sklearn.neural_network._stochastic_optimizers import AdamOptimizer
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import unique_labels
from sklearn.utils.validation import _check_sample_weight, check_X_y, validate_data

from . import adam, engine
from .engine import Array, Rows

Activation: TypeAlias = Literal["identity", "logistic", "tanh", "relu"]
Solver: TypeAlias = Literal["lbfgs", "sgd", "adam"]
RateSchedule: TypeAlias = Literal["constant", "invscaling", "adaptive"]

_PICKLE_VERSION = 1
_FLOATS = (np.float64, np.float32)
_ADDED = {
    "dropout": [Interval(Real, 0, 1, closed="left")],
    "weight_decay": [Interval(Real, 0, None, closed="left")],
}
# The engine first rounds the weights to float32. That pays once each first weight is used so often.
_DENSE_USES, _SPARSE_USES = 64, 1
# Up to this many values, scikit-learn's check of an array takes longer than the prediction.
_FEW_VALUES = 1 << 16


class _Network(BaseEstimator):
    """What the two classes share. It comes before scikit-learn's own class among their bases."""

    _plain: ClassVar[Any]
    _held_out: tuple[Any, Any, Any] | None = None

    def _take(self, arguments: Mapping[str, Any]) -> None:
        # Its defaults stand for any argument that a later scikit-learn adds.
        self._plain.__init__(self)
        self.__dict__.update({name: arguments[name] for name in arguments.keys() - {"self"}})

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: ArrayLike | None = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: ArrayLike | None = None,
    ) -> Self:
        """Fit the model to the inputs `X` and the targets `y`.

        Args:
            X: An array, a frame or a sparse matrix, with a row for each sample.
            y: The samples' labels or values.
            sample_weight: The samples' weights in the loss.
            X_val: Rows to stop early on, whatever `early_stopping` says. All of `X` is trained on.
            y_val: Their labels or values.
            sample_weight_val: Their weights in the score.
        """
        if X_val is None and y_val is None and sample_weight_val is None:
            self._plain.fit(self, X, y, sample_weight)
            return self
        if X_val is None or y_val is None:
            raise ValueError("validation rows need both X_val and y_val")
        self._held_out = X_val, y_val, sample_weight_val
        try:
            self._plain.fit(self, X, y, sample_weight)
        finally:
            del self._held_out
        return self

    def to_sklearn(self) -> Any:
        """A copy as scikit-learn's own class, whose pickle opens where ferrostep is not installed.

        It predicts as this model does. Further training has none of the added arguments.
        """
        plain, added = self._plain(), {*_ADDED, "class_weight"}
        kept = {name: value for name, value in vars(self).items() if name not in added}
        vars(plain).update(copy.deepcopy(kept))
        return plain

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_ferrostep_format": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("_ferrostep_format")) > _PICKLE_VERSION:
            raise ValueError(f"the model is in format {version}, which needs a newer ferrostep")
        super().__setstate__(state)

    def _class_weights(self, y: Array, incremental: bool) -> Array | None:
        """The factor on the weights of each class's rows, if there are such factors."""
        return None

    def _encode(self, y: Array) -> Array:
        """Validation targets as the matrix that `_validate_input` makes of the training ones."""
        return np.asarray(y, np.float64).reshape(len(y), -1)

    def _validation_rows(self, factors: Array | None) -> Rows | None:
        if self._held_out is None:
            return None
        x, y, weights = self._held_out
        x = validate_data(self, x, accept_sparse="csr", dtype=_FLOATS, reset=False)
        y = self._encode(check_X_y(x, y, accept_sparse=True, multi_output=True)[1])
        weights = None if weights is None else _check_sample_weight(weights, x)
        return adam.rows_of(self, x, y, _weighed(y, weights, factors))

    def _refuse_additions(self) -> None:
        given = [name for name in _ADDED if getattr(self, name)]
        if given or self._held_out is not None:
            raise ValueError(f"{(given or ['X_val'])[0]} needs solver='adam', not {self.solver!r}")

    def _fit_lbfgs(self, X: Any, y: Array, sample_weight: Array | None, *rest: Any) -> None:
        self._refuse_additions()
        weights = _weighed(y, sample_weight, self._class_weights(y, False))
        self._plain._fit_lbfgs(self, X, y, weights, *rest)

    def _fit_stochastic(self, X: Any, y: Array, sample_weight: Array | None, *rest: Any) -> None:
        incremental = rest[-1]
        factors = self._class_weights(y, incremental)
        weights = _weighed(y, sample_weight, factors)
        # `partial_fit` goes on with the optimizer that it finds, whatever the solver now is.
        if incremental and hasattr(self, "_optimizer"):
            is_adam = isinstance(self._optimizer, AdamOptimizer)
        else:
            is_adam = self.solver == "adam"
        if is_adam:
            rows, held_out = adam.rows_of(self, X, y, weights), self._validation_rows(factors)
            dtype = np.result_type(X.dtype, y.dtype, self.coefs_[0].dtype)
            adam.fit(self, rows, held_out, dtype, incremental)
        else:
            self._refuse_additions()
            self._plain._fit_stochastic(self, X, y, weights, *rest)

    def _score(self, X: Any, y: Any, sample_weight: Array | None = None) -> Any:
        if isinstance(X, adam.Validation):
            return X.score()
        return self._plain._score(self, X, y, sample_weight)

    def _is_valid(self, X: Any) -> bool:
        """True only of a small array that scikit-learn's check would pass as it is."""
        return (
            type(X) is np.ndarray
            and X.shape[1:] == (getattr(self, "n_features_in_", None),)
            and 0 < X.size <= _FEW_VALUES
            and X.dtype in _FLOATS
            and not hasattr(self, "feature_names_in_")
            and bool(np.isfinite(X).all())
        )

    def _forward_pass_fast(self, X: Any, check_input: bool = True) -> Any:
        if check_input and not self._is_valid(X):
            X = validate_data(self, X, accept_sparse=["csr", "csc"], reset=False)
        uses = _SPARSE_USES if issparse(X) else _DENSE_USES
        is_worth_it = len(self.coefs_) > 1 and X.size >= uses * X.shape[1]
        if is_worth_it and self.solver == "adam" and X.dtype in _FLOATS:
            x, numbers = engine.readable(X), np.arange(X.shape[0], dtype=np.uintp)
            arrays = self.coefs_ + self.intercepts_
            orders = ["C"] * len(arrays)
            network = engine.network(self, x, orders, len(numbers))
            outputs = network.outputs(x, numbers, engine.singles(arrays, orders), engine.threads())
            # What overflows float32 may still fit the model's own type.
            if np.isfinite(outputs).all():
                outputs = outputs.astype(np.result_type(X.dtype, self.coefs_[0].dtype), copy=False)
                ACTIVATIONS[self.out_activation_](outputs)
                return outputs
        return self._plain._forward_pass_fast(self, X, check_input=False)


class MLPClassifier(_Network, neural_network.MLPClassifier):
    """scikit-learn's `MLPClassifier`, with its arguments and attributes, and three more arguments.

    With the same `random_state` it trains the same model, in float32. The solvers "sgd" and
    "lbfgs" are left to scikit-learn.

    Args:
        dropout: The chance that a hidden unit is left out for a row in training.
        weight_decay: AdamW's decay of the weights. Like `alpha`, it spares the intercepts.
        class_weight: A factor on each class's `sample_weight`, or "balanced".

    Example:
        >>> model = MLPClassifier((8,), learning_rate_init=0.1, random_state=0)
        >>> model = model.fit([[0, 0], [0, 1], [1, 0], [1, 1]], ["no", "yes", "yes", "no"])
        >>> model.predict([[1, 0]])
        array(['yes'], dtype='<U3')
    """

    _plain = neural_network.MLPClassifier
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **_plain._parameter_constraints,
        **_ADDED,
        "class_weight": [dict, StrOptions({"balanced"}), None],
    }

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: Activation = "relu",
        *,
        solver: Solver = "adam",
        alpha: float = 0.0001,
        batch_size: int | Literal["auto"] = "auto",
        learning_rate: RateSchedule = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = None,
        tol: float = 1e-4,
        verbose: bool | int = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        dropout: float = 0.0,
        weight_decay: float = 0.0,
        class_weight: dict[Any, float] | Literal["balanced"] | None = None,
    ) -> None:
        self._take(locals())

    def _predict(self, X: Any, check_input: bool = True) -> Any:
        if self.out_activation_ != "softmax":
            return super()._predict(X, check_input)
        # The label binarizer's checks take longer than a small prediction.
        return self.classes_[self._forward_pass_fast(X, check_input).argmax(axis=1)]

    def _encode(self, y: Array) -> Array:
        if len(unknown := np.setdiff1d(unique_labels(y), self.classes_)):
            raise ValueError(f"y_val has classes that y lacks: {unknown}")
        return np.asarray(self._label_binarizer.transform(y), bool)

    def _class_weights(self, y: Array, incremental: bool) -> Array | None:
        if self.class_weight is None:
            return None
        if self._label_binarizer.y_type_.startswith("multilabel"):
            raise ValueError("class_weight needs one label for each row; use sample_weight")
        if incremental and self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all the rows, which partial_fit does not see; give "
                "it a dict, as from sklearn.utils.class_weight.compute_class_weight"
            )
        labels = self.classes_[_class_numbers(y)]
        factors: Array = compute_class_weight(self.class_weight, classes=self.classes_, y=labels)
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError(f"class_weight must be finite and at least 0, got {self.class_weight}")
        return factors


class MLPRegressor(_Network, neural_network.MLPRegressor):
    """scikit-learn's `MLPRegressor`, with its arguments and attributes, and two more arguments.

    With the same `random_state` it trains the same model, in float32. The solvers "sgd" and
    "lbfgs" are left to scikit-learn.

    Args:
        dropout: The chance that a hidden unit is left out for a row in training.
        weight_decay: AdamW's decay of the weights. Like `alpha`, it spares the intercepts.

    Example:
        >>> x = np.linspace(-1, 1, 100)[:, None]
        >>> model = MLPRegressor(learning_rate_init=0.01, random_state=0).fit(x, x[:, 0] ** 2)
        >>> model.score(x, x[:, 0] ** 2) > 0.95
        True
    """

    _plain = neural_network.MLPRegressor
    _parameter_constraints: ClassVar[dict[str, Any]] = {**_plain._parameter_constraints, **_ADDED}

    def __init__(
        self,
        loss: Literal["squared_error", "poisson"] = "squared_error",
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: Activation = "relu",
        *,
        solver: Solver = "adam",
        alpha: float = 0.0001,
        batch_size: int | Literal["auto"] = "auto",
        learning_rate: RateSchedule = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = None,
        tol: float = 1e-4,
        verbose: bool | int = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        dropout: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        self._take(locals())


def _class_numbers(y: Array) -> Array:
    """Each row's position in `classes_`, from a matrix of binarized labels."""
    numbers: Array = y.argmax(axis=1) if y.shape[1] > 1 else y[:, 0].astype(np.intp)
    return numbers


def _weighed(y: Array, weights: Array | None, factors: Array | None) -> Array | None:
    if factors is None:
        return weights
    return factors[_class_numbers(y)] * (1.0 if weights is None else weights)
