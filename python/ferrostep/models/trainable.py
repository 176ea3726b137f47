"""The three models, on one training loop."""

import contextlib
import json
from collections.abc import Callable, Iterable
from typing import Any, Self

from .. import _core
from .._arrays import Floats, read_only
from .._config import resolve
from .._core import BatchConfig, TrainingConfig, TrainingExample
from .._files import StrPath
from ..examples import ExampleSet
from ..optimizer.schedule import Schedule, schedule_fields
from .distributed import Transport
from .metrics import ReconstructionMetrics, RouterMetrics, ScorerMetrics
from .training import Epoch, History, exit_on_sigterm, progress_bar, tensorboard_log


class Model:
    """What the three models share."""

    __slots__ = ("__weakref__", "_model")
    _model: _core.Model

    @classmethod
    def _wrap(cls, engine: _core.Model) -> Self:
        model = cls.__new__(cls)
        model._model = engine
        return model

    def _examples(self, name: str, data: Any) -> _core.Examples:
        if isinstance(data, list | tuple) and data and isinstance(data[0], TrainingExample):
            data = ExampleSet(data)
        if not isinstance(data, ExampleSet):
            raise TypeError(f"{name} must be an ExampleSet, not {type(data).__name__}")
        return data._examples

    def _features(self, x: Any) -> Any:
        return x._examples.matrix(self._model.features()) if isinstance(x, ExampleSet) else x

    def train(
        self,
        data: Any,
        config: TrainingConfig | None = None,
        *,
        batching: BatchConfig | None = None,
        validation: Any = None,
        checkpoint: StrPath | None = None,
        callback: Callable[[Epoch], object] | None = None,
        progress: bool | None = None,
        sampling: str = "uniform",
        schedule: Schedule | None = None,
        max_grad_norm: float | None = None,
        tensorboard: StrPath | None = None,
        distributed: bool = False,
        sharded: bool = False,
    ) -> History:
        """Train from the present weights with a fresh AdamW, shuffling by the model's seed.

        Ctrl-C leaves the model at a whole step. Divergence raises `FloatingPointError` and puts
        it back to the start of the epoch.

        Args:
            data: An `ExampleSet`; for the tokenizer, also a 2-D array.
            config: The optimizer's settings, the epochs and the batch size.
            batching: If given, it decides the batch size, epochs, order and early stopping.
            validation: Data whose loss, measured after each epoch, decides early stopping.
            checkpoint: A folder to save to, and to resume from if it holds this same run.
            callback: Called with an `Epoch` after each. Raising `StopIteration` ends the run.
            progress: Whether to show a bar; by default, only in a terminal or a notebook.
            sampling: "uniform", "weighted" or "balanced", as in `ExampleSet.batches`.
            schedule: Warm-up and decay of the learning rate.
            max_grad_norm: Scale the gradient so that its norm is at most this.
            tensorboard: A folder for TensorBoard logs. Needs the `plot` extra.
            distributed: Share each batch among `torch.distributed`'s default group.
            sharded: With `distributed`: each rank's `data` is its own part, not the whole.
        """
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be callable, not {type(callback).__name__}")
        transport = Transport() if distributed else None
        is_first = transport is None or transport.rank == 0
        request = {
            "data": self._examples("data", data),
            "validation": None if validation is None else self._examples("validation", validation),
            "config": resolve(TrainingConfig, "config", config),
            "batching": None if batching is None else resolve(BatchConfig, "batching", batching),
            "sampling": sampling,
            "schedule": schedule_fields(schedule),
            "max_grad_norm": max_grad_norm,
            "checkpoint": checkpoint,
            "peers": transport and (transport.rank, transport.world_size, transport),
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
        return History(**json.loads(history))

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
        return f"<{type(self).__name__}: {f'{inputs} -> {outputs}' if inputs else 'untrained'}>"


class ContinuousTokenizer(Model):
    """A linear autoencoder with no bias, trained on the mean of (x @ encoder @ decoder - x)**2.

    The initial weights are normal with scale sqrt(2 / (input_dim + embed_dim)).
    """

    __slots__ = ()

    def __init__(self, input_dim: int, embed_dim: int, seed: int = 0) -> None:
        self._model = _core.Model.tokenizer(input_dim, embed_dim, seed)

    @classmethod
    def from_weights(cls, encoder: Any, decoder: Any, seed: int = 0) -> Self:
        """A tokenizer with copies of these weights."""
        return cls._wrap(_core.Model.tokenizer_from(encoder, decoder, seed))

    def _examples(self, name: str, data: Any) -> _core.Examples:
        is_rows = isinstance(data, list | tuple) and not (
            data and isinstance(data[0], TrainingExample)
        )
        is_matrix = is_rows or hasattr(data, "__array__")
        return super()._examples(name, ExampleSet.from_arrays(data) if is_matrix else data)

    @property
    def embed_dim(self) -> int:
        """The number of values in a code."""
        return self._model.shape()[1]

    @property
    def encoder(self) -> Floats:
        """A read-only copy, (input_dim, embed_dim)."""
        return read_only(self._model.tensors()[0])

    @property
    def decoder(self) -> Floats:
        """A read-only copy, (embed_dim, input_dim)."""
        return read_only(self._model.tensors()[1])

    def encode(self, x: Any) -> Floats:
        """`x @ encoder`, for a vector, a matrix of rows or an `ExampleSet`."""
        return self._model.encode(self._features(x))

    def decode(self, codes: Any) -> Floats:
        """`codes @ decoder`, for a vector or a matrix of rows."""
        return self._model.decode(codes)

    def evaluate(self, data: Any) -> ReconstructionMetrics:
        """The reconstruction error on an `ExampleSet` or a 2-D array."""
        return ReconstructionMetrics(*self._model.evaluate(self._examples("data", data)))

    def export_kizzasi(self, path: StrPath) -> None:
        """Write a checkpoint that the kizzasi-tokenizer crate opens."""
        self._model.export_kizzasi(path)


class _Linear(Model):
    __slots__ = ()

    def __init__(self, seed: int = 0, *, features: str = "embedding") -> None:
        self._model = _core.Model.linear(isinstance(self, Router), seed, features)

    @property
    def features(self) -> str:
        """The vector that the model reads: "embedding" or "activations"."""
        return self._model.features()

    @property
    def routes(self) -> list[str]:
        """The routes that it was trained on, sorted: the order of its outputs."""
        return self._model.routes()

    @property
    def weights(self) -> Floats:
        """A read-only copy, (input_dim, outputs). The outputs are `x @ weights + bias`."""
        return read_only(self._model.tensors()[0])

    @property
    def bias(self) -> Floats:
        """A read-only copy, (outputs,)."""
        return read_only(self._model.tensors()[1])


class Router(_Linear):
    """A linear softmax from an example's features to its route.

    Each example's loss is weighted by weight * quality, so it learns from good outcomes. Rows
    with no route are left out. The width and the routes come from the training data.
    """

    __slots__ = ()

    def predict(self, x: Any) -> Any:
        """The likeliest route: a list for a matrix or an `ExampleSet`, a string for a vector."""
        return self._model.choose_route(self._features(x))

    def predict_proba(self, x: Any) -> Floats:
        """The probability of each of `routes`, for each row."""
        return self._model.probabilities(self._features(x))

    def evaluate(self, data: ExampleSet) -> RouterMetrics:
        """The accuracy on the rows that have a route."""
        return RouterMetrics(*self._model.evaluate(self._examples("data", data)))


class Scorer(_Linear):
    """A linear prediction of an example's reward, or else its quality, weighted by weight.

    If the training data has routes there is one output for each, and rows with none are left out.
    """

    __slots__ = ()

    def predict(self, x: Any, route: str | Iterable[str] | None = None) -> Any:
        """Each row's predicted reward on `route`, which is one name or one for each row.

        With no `route`, a model that has routes gives a column for each of them.
        """
        return self._model.rewards(self._features(x), [route] if isinstance(route, str) else route)

    def best_route(self, x: Any) -> Any:
        """The route of highest predicted reward: a list, or for a vector a string."""
        return self._model.choose_route(self._features(x))

    def evaluate(self, data: ExampleSet) -> ScorerMetrics:
        """The squared error and R² of each row's prediction on its own route."""
        return ScorerMetrics(*self._model.evaluate(self._examples("data", data)))


def load(path: StrPath) -> Any:
    """Open a saved model, a checkpoint (file or folder), or a kizzasi-tokenizer checkpoint.

    Returns a `ContinuousTokenizer`, a `Router` or a `Scorer`.
    """
    engine = _core.Model.load(path)
    kinds: dict[str, type[Model]] = {
        "tokenizer": ContinuousTokenizer,
        "router": Router,
        "scorer": Scorer,
    }
    return kinds[engine.kind()]._wrap(engine)
