"""The three models, on one training loop."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar, get_args, overload

import numpy as np
from numpy.typing import ArrayLike

from .. import _core
from .._arrays import Floats, read_only
from .._config import resolve
from .._core import BatchConfig, TrainingConfig, TrainingExample
from .._files import StrPath
from ..batches import Sampling
from ..examples import ExampleSet
from ..optimizer.schedule import Schedule, schedule_fields
from .costs import CostCurve, Costs, Outcomes, named, sweep
from .distributed import Transport, together
from .metrics import ReconstructionMetrics, RouterMetrics, ScorerMetrics
from .training import Chosen, Epoch, History, exit_on_sigterm, progress_bar, tensorboard_log

Features: TypeAlias = Literal["embedding", "activations"]
Setting: TypeAlias = Literal["num_epochs", "learning_rate", "batch_size"]
Examples: TypeAlias = ExampleSet | Sequence[TrainingExample]
Vector: TypeAlias = Sequence[float] | np.ndarray[tuple[int], Any]
Rows: TypeAlias = ExampleSet | Sequence[Vector] | np.ndarray[tuple[int, int], Any]
Data = TypeVar("Data")


def _rows(x: Any) -> Any:
    return x._examples if isinstance(x, ExampleSet) else x


class Model(Generic[Data]):
    """What the three models share."""

    __slots__ = ("__weakref__", "_model")
    _model: _core.Model

    @classmethod
    def _wrap(cls, engine: _core.Model) -> Self:
        model = cls.__new__(cls)
        model._model = engine
        return model

    def _examples(self, name: str, data: object) -> _core.Examples:
        if isinstance(data, list | tuple) and data and isinstance(data[0], TrainingExample):
            data = ExampleSet(data)
        if not isinstance(data, ExampleSet):
            raise TypeError(f"{name} must be an ExampleSet, not {type(data).__name__}")
        return data._examples

    def _evaluate(self, data: Data, sharded: bool) -> tuple[Any, ...]:
        shards = Transport() if sharded else None
        with together(shards):
            examples = self._examples("data", data)
        return self._model.evaluate(examples, shards)

    def _settings(
        self,
        config: TrainingConfig | None,
        batching: BatchConfig | None,
        choose: Collection[Setting] | None,
        sampling: Sampling,
        schedule: Schedule | None,
        max_grad_norm: float | None,
    ) -> dict[str, Any]:
        """`train`'s settings for the engine, which has checked them."""
        if choose is None:
            is_free = config is None and batching is None and isinstance(self, _Layered)
            choose = get_args(Setting) if is_free else ()
        settings = {
            "config": resolve(TrainingConfig, "config", config),
            "batching": None if batching is None else resolve(BatchConfig, "batching", batching),
            "choose": choose,
            "sampling": sampling,
            "schedule": schedule_fields(schedule),
            "max_grad_norm": max_grad_norm,
        }
        self._model.check(settings)
        return settings

    def train(
        self,
        data: Data,
        config: TrainingConfig | None = None,
        *,
        batching: BatchConfig | None = None,
        choose: Collection[Setting] | None = None,
        validation: Data | None = None,
        checkpoint: StrPath | None = None,
        callback: Callable[[Epoch], object] | None = None,
        progress: bool | None = None,
        sampling: Sampling = "uniform",
        schedule: Schedule | None = None,
        max_grad_norm: float | None = None,
        tensorboard: StrPath | None = None,
        distributed: bool = False,
        sharded: bool = False,
    ) -> History:
        """Fit the model to `data`, from its present weights.

        Given neither `config` nor `batching`, a router or a scorer decides how far to fit, and
        says in `History.chosen` what it decided. Otherwise a fresh AdamW runs as they say.

        Ctrl-C leaves the model at a whole step. Divergence raises `FloatingPointError` and puts
        it back to the start of the epoch.

        Args:
            data: An `ExampleSet`; for the tokenizer, also a 2-D array.
            config: The optimizer's settings, the epochs and the batch size.
            batching: The order and early stopping. A `batch_size` or `epochs` that it was given
                overrides `config`'s.
            choose: The settings that a router or a scorer decides in place of `config`'s. Any but
                an empty list must hold "num_epochs".
            validation: Data whose loss is measured after each epoch. Early stopping watches it.
            checkpoint: A folder to save to, and to resume from if it holds this same run.
            callback: Called with an `Epoch` after each. Raising `StopIteration` ends the run.
            progress: Whether to show a bar; by default, only in a terminal or a notebook.
            sampling: "uniform", "weighted" or "balanced", as in `ExampleSet.batches`.
            schedule: Warm-up and decay of the learning rate.
            max_grad_norm: Scale the gradient so that its norm is at most this.
            tensorboard: A folder for TensorBoard logs. Needs the `plot` extra.
            distributed: Share each batch among `torch.distributed`'s default group.
            sharded: With `distributed`: each rank's `data` is its own part, not the whole.

        Example:
            >>> import ferrostep as fs
            >>> data = fs.ExampleSet.from_arrays([[0, 1], [1, 0]] * 20, route=["a", "b"] * 20)
            >>> fs.Router().train(data).chosen.method
            'held_out'
            >>> len(fs.Router().train(data, fs.TrainingConfig(num_epochs=5)).loss)
            5
        """
        transport = Transport() if distributed else None
        is_first = transport is None or transport.rank == 0
        with together(transport):
            if callback is not None and not callable(callback):
                raise TypeError(f"callback must be callable, not {type(callback).__name__}")
            held_out = None if validation is None else self._examples("validation", validation)
            request = {
                "data": self._examples("data", data),
                "validation": held_out,
                "settings": self._settings(
                    config, batching, choose, sampling, schedule, max_grad_norm
                ),
                "checkpoint": checkpoint,
                "peers": transport,
                "sharded": sharded and distributed,
            }
        with (
            contextlib.nullcontext() if checkpoint is None else exit_on_sigterm(),
            progress_bar(is_first and progress) as on_step,
            tensorboard_log(tensorboard if is_first else None) as log,
        ):
            hooks = [hook for hook in (log, callback) if hook is not None]

            def on_epoch(*fields: Any) -> None:
                for hook in hooks:
                    hook(Epoch(*fields))

            history = self._model.train(
                {**request, "on_step": on_step, "on_epoch": on_epoch if hooks else None}
            )
        fields = json.loads(history)
        return History(**{**fields, "chosen": fields["chosen"] and Chosen(**fields["chosen"])})

    def update(
        self, data: Data | TrainingExample, config: TrainingConfig | None = None
    ) -> float | None:
        """Learn from one example or a set, in one pass, carrying on from the last update.

        New routes are added. Other threads go on predicting from the model as it was until the
        update is whole, and one that fails changes nothing. `save` and pickle keep the updates'
        state, and `train` starts it afresh.

        Args:
            data: A `TrainingExample`, or whatever `train` takes.
            config: AdamW's settings and the batch size. With none, a linear router or scorer sizes
                its own steps, and a tokenizer uses `TrainingConfig()`. Hidden layers need one.

        Returns:
            The mean of each row's loss just before it was learnt, or None if no row has weight.

        Example:
            >>> import ferrostep as fs
            >>> scorer = fs.Scorer()
            >>> for route, quality in [("weak", 0.25), ("strong", 1.0)]:
            ...     loss = scorer.update(fs.TrainingExample([0.6, 0.8], quality, route=route))
            >>> scorer.best_route([0.6, 0.8])
            'strong'
        """
        return self._model.update(
            data if isinstance(data, TrainingExample) else self._examples("data", data),
            None if config is None else resolve(TrainingConfig, "config", config),
        )

    @property
    def seed(self) -> int:
        """The seed of the initial weights and of the order of batches."""
        return self._model.seed()

    @property
    def input_dim(self) -> int:
        """The number of values in an input row; 0 for a router or scorer not yet trained."""
        return self._model.shape()[0]

    def save(self, path: StrPath) -> None:
        """Write a safetensors file, atomically, for `ferrostep.load`."""
        self._model.save(path)

    def __getstate__(self) -> bytes:
        return self._model.to_bytes()

    def __setstate__(self, saved: bytes) -> None:
        self._model = _core.Model.from_bytes(saved)

    def __repr__(self) -> str:
        inputs, outputs = self._model.shape()
        widths = " -> ".join(map(str, [inputs, *self._model.hidden(), outputs]))
        return f"<{type(self).__name__}: {widths if inputs else 'untrained'}>"


class ContinuousTokenizer(Model[Examples | ArrayLike]):
    """A linear autoencoder with no bias, trained on the mean of (x @ encoder @ decoder - x)**2.

    The initial weights are normal with scale sqrt(2 / (input_dim + embed_dim)).

    Example:
        >>> import ferrostep as fs, numpy as np
        >>> x = np.random.default_rng(0).normal(size=(100, 8))
        >>> tokenizer = fs.ContinuousTokenizer(8, 3)
        >>> history = tokenizer.train(x)
        >>> tokenizer.encode(x).shape
        (100, 3)
    """

    __slots__ = ()

    def __init__(self, input_dim: int, embed_dim: int, seed: int = 0) -> None:
        self._model = _core.Model.tokenizer(input_dim, embed_dim, seed)

    @classmethod
    def from_weights(cls, encoder: ArrayLike, decoder: ArrayLike, seed: int = 0) -> Self:
        """A tokenizer with copies of these weights."""
        return cls._wrap(_core.Model.tokenizer_from(encoder, decoder, seed))

    def _examples(self, name: str, data: Any) -> _core.Examples:
        is_rows = isinstance(data, list | tuple) and not (
            data and isinstance(data[0], TrainingExample)
        )
        is_matrix = is_rows or hasattr(data, "__array__")
        return super()._examples(
            name, ExampleSet.from_arrays(data, storage="shared") if is_matrix else data
        )

    @property
    def embed_dim(self) -> int:
        """The number of values in a code."""
        return self._model.shape()[1]

    @property
    def encoder(self) -> Floats:
        """A read-only copy, (input_dim, embed_dim)."""
        return read_only(self._model.matrices()[0])

    @property
    def decoder(self) -> Floats:
        """A read-only copy, (embed_dim, input_dim)."""
        return read_only(self._model.matrices()[1])

    def encode(self, x: ExampleSet | ArrayLike) -> Floats:
        """`x @ encoder`, for a vector, a matrix of rows or an `ExampleSet`."""
        return self._model.encode(_rows(x))

    def decode(self, codes: ArrayLike) -> Floats:
        """`codes @ decoder`, for a vector or a matrix of rows."""
        return self._model.decode(codes)

    def evaluate(
        self, data: Examples | ArrayLike, *, sharded: bool = False
    ) -> ReconstructionMetrics:
        """The reconstruction error on `data`; with `sharded`, on every rank's `data` together."""
        return ReconstructionMetrics(*self._evaluate(data, sharded))

    def export_kizzasi(self, path: StrPath) -> None:
        """Write a checkpoint that the kizzasi-tokenizer crate opens."""
        self._model.export_kizzasi(path)


class _Layered(Model[Examples]):
    __slots__ = ()

    def __init__(
        self, seed: int = 0, *, features: Features = "embedding", hidden: int | Sequence[int] = ()
    ) -> None:
        widths = [hidden] if isinstance(hidden, int | np.integer) else hidden
        self._model = _core.Model.layered(isinstance(self, Router), seed, features, widths)

    @property
    def hidden(self) -> tuple[int, ...]:
        """The widths of the hidden layers. With none, the model is linear."""
        return tuple(self._model.hidden())

    @property
    def layers(self) -> list[tuple[Floats, Floats]]:
        """Read-only copies of each layer's weights and bias, for `x @ weights + bias`.

        ReLU comes between the layers.
        """
        return [(read_only(weights), read_only(bias)) for weights, bias in self._model.layers()]

    def _only_layer(self) -> list[Floats]:
        if self.hidden:
            raise AttributeError(
                "a model with hidden layers has its weights and biases in `layers`"
            )
        return self._model.layers()[0]

    @property
    def features(self) -> Features:
        """The vector that the model reads: "embedding" or "activations"."""
        return self._model.features()

    @property
    def routes(self) -> list[str]:
        """The routes in the order of its outputs: whole numbers by value, then the rest, sorted."""
        return self._model.routes()

    @property
    def weights(self) -> Floats:
        """A read-only copy, (input_dim, outputs). The outputs are `x @ weights + bias`."""
        return read_only(self._only_layer()[0])

    @property
    def bias(self) -> Floats:
        """A read-only copy, (outputs,)."""
        return read_only(self._only_layer()[1])


class Router(_Layered):
    """A softmax from an example's features to its route.

    Each example's loss is weighted by weight * quality, so it learns from good outcomes. Rows
    with no route are left out. The width and the routes come from the training data. It is linear,
    unless `hidden` gives the widths of ReLU layers to put before the softmax.

    Example:
        >>> import ferrostep as fs
        >>> data = fs.ExampleSet.from_arrays([[0, 1], [1, 0]] * 20, route=["chat", "code"] * 20)
        >>> router = fs.Router()
        >>> history = router.train(data)
        >>> router.predict([0.9, 0.2]), router.evaluate(data).accuracy
        ('code', 1.0)
    """

    __slots__ = ()

    @overload
    def predict(self, x: Vector) -> str: ...
    @overload
    def predict(self, x: Rows) -> list[str]: ...
    @overload
    def predict(self, x: ArrayLike) -> str | list[str]: ...
    def predict(self, x: Rows | ArrayLike) -> str | list[str]:
        """The likeliest route: a list for a matrix or an `ExampleSet`, a string for a vector."""
        return self._model.choose_route(_rows(x))

    def predict_proba(self, x: ExampleSet | ArrayLike) -> Floats:
        """The probability of each of `routes`, for each row."""
        return self._model.probabilities(_rows(x))

    def evaluate(self, data: Examples, *, sharded: bool = False) -> RouterMetrics:
        """The accuracy on the rows that have a route; with `sharded`, on every rank's together."""
        return RouterMetrics(*self._evaluate(data, sharded))


class Scorer(_Layered):
    """A prediction of an example's reward, or else its quality, weighted by weight.

    If the training data has routes there is one output for each, and rows with none are left out.
    It is linear, unless `hidden` gives the widths of ReLU layers to put before the outputs.

    Example:
        >>> import ferrostep as fs, numpy as np
        >>> x = np.linspace(0, 1, 50)[:, None]  # How hard each prompt is.
        >>> outcomes = {"weak": 0.9 - 0.8 * x[:, 0], "strong": np.ones(50)}
        >>> scorer = fs.Scorer()
        >>> history = scorer.train(fs.ExampleSet.from_outcomes(x, outcomes))
        >>> scorer.best_route([[0.1], [0.9]], costs={"weak": 0.0, "strong": 0.5})
        ['weak', 'strong']
    """

    __slots__ = ()

    @overload
    def predict(self, x: Vector, route: str) -> float: ...
    @overload
    def predict(self, x: Rows, route: str | Iterable[str] | None = None) -> Floats: ...
    @overload
    def predict(self, x: ArrayLike, route: str | Iterable[str] | None = None) -> Floats | float: ...
    def predict(
        self, x: Rows | ArrayLike, route: str | Iterable[str] | None = None
    ) -> Floats | float:
        """Each row's predicted reward on `route`, which is one name or one for each row.

        With no `route`, a model that has routes gives a column for each of them.
        """
        return self._model.rewards(_rows(x), [route] if isinstance(route, str) else route)

    @overload
    def best_route(self, x: Vector, costs: Costs | None = None) -> str: ...
    @overload
    def best_route(self, x: Rows, costs: Costs | None = None) -> list[str]: ...
    @overload
    def best_route(self, x: ArrayLike, costs: Costs | None = None) -> str | list[str]: ...
    def best_route(self, x: Rows | ArrayLike, costs: Costs | None = None) -> str | list[str]:
        """The route of highest predicted reward minus cost: a list, or for a vector a string.

        Args:
            x: A vector, a matrix of rows or an `ExampleSet`.
            costs: Every route's cost, in the rewards' units. An infinite one rules its route out.
        """
        return self._model.choose_route(_rows(x), None if costs is None else named("costs", costs))

    def cost_curve(self, x: ExampleSet | ArrayLike, outcomes: Outcomes, costs: Costs) -> CostCurve:
        """What `best_route` would have cost and earned, as a factor on the costs is swept.

        Args:
            x: Inputs that the scorer was not trained on, one row for each.
            outcomes: Each route's real reward on each row. Rows with a NaN are left out.
            costs: Every route's cost, in any unit.

        Example:
            >>> import ferrostep as fs, numpy as np
            >>> x = np.linspace(0, 1, 50)[:, None]
            >>> outcomes = {"weak": 0.9 - 0.8 * x[:, 0], "strong": np.ones(50)}
            >>> scorer = fs.Scorer()
            >>> history = scorer.train(fs.ExampleSet.from_outcomes(x, outcomes))
            >>> curve = scorer.cost_curve(x, outcomes, {"weak": 0, "strong": 10})
            >>> scorer.best_route(x, costs=curve.costs_for(budget=2)).count("strong")
            10
        """
        prices, routes = self._model.costs(named("costs", costs)), self.routes
        return sweep(routes, np.atleast_2d(self.predict(x)), outcomes, prices)

    def evaluate(self, data: Examples, *, sharded: bool = False) -> ScorerMetrics:
        """The squared error and R² on each row's own route; with `sharded`, over every rank's."""
        return ScorerMetrics(*self._evaluate(data, sharded))


AnyModel: TypeAlias = ContinuousTokenizer | Router | Scorer


def load(path: StrPath) -> AnyModel:
    """Open a saved model, a checkpoint (file or folder), or a kizzasi-tokenizer checkpoint.

    Example:
        >>> import ferrostep as fs
        >>> fs.ContinuousTokenizer(8, 3).save("tokenizer.safetensors")
        >>> fs.load("tokenizer.safetensors")
        <ContinuousTokenizer: 8 -> 3>
    """
    engine = _core.Model.load(path)
    kinds: dict[str, type[AnyModel]] = {
        "tokenizer": ContinuousTokenizer,
        "router": Router,
        "scorer": Scorer,
    }
    return kinds[engine.kind()]._wrap(engine)
