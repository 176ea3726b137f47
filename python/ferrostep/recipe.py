"""A whole training run from files to a saved model, as the command line and jobs describe it."""

# ruff: noqa: RUF009 (`_option` makes a `dataclasses.field`)

import dataclasses
import time
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

from . import _core
from ._core import BatchConfig, TrainingConfig
from ._files import StrPath, check_output
from .batches import Sampling
from .examples import ExampleSet
from .examples.formats import find_files
from .examples.loading import OnError, Storage
from .examples.selection import FIELDS
from .models import ContinuousTokenizer, Router, Scorer, load
from .models.distributed import Transport, launched_group, together
from .models.plots import plot_figure
from .models.trainable import AnyModel, Features, Setting
from .models.training import Epoch, exit_on_sigterm
from .optimizer.schedule import Decay, Schedule

Kind: TypeAlias = Literal["tokenizer", "router", "scorer"]
MODELS: tuple[Kind, ...] = typing.get_args(Kind)
_CONFIG = TrainingConfig()


class RunSummary(TypedDict):
    """What `Recipe.run` returns. `ferrostep train --json` prints all of it but `rank`."""

    model: Kind
    out: str
    rank: int
    rows: int
    skipped: int
    epochs: int
    stopped_early: bool
    loss: float
    seconds: float
    simd: str
    threads: int
    metrics: dict[str, Any]
    validation_metrics: NotRequired[dict[str, Any]]
    chosen: NotRequired[dict[str, Any]]


def _option(default: Any, text: str, **command_line: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": text, **command_line})


def _chosen(text: str, plain: float) -> Any:
    return _option(None, f"{text} (default: the model's choice if it chooses epochs, else {plain})")


@dataclass(frozen=True)
class Recipe:
    """Every choice in a training run, as flat, typed fields.

    The fields are the options of `ferrostep train`, and the hyperparameters of a job.

    Example:
        >>> import ferrostep as fs
        >>> fs.ExampleSet.from_arrays([[0, 1], [1, 0]] * 20, route=["a", "b"] * 20).write("a.jsonl")
        >>> Recipe("router").run(["a.jsonl"], "router.safetensors")["metrics"]["accuracy"]
        1.0
    """

    model: Kind
    embed_dim: int | None = _option(None, "the tokenizer's code width")
    features: Features = _option("embedding", "the vector that a router or scorer reads")
    seed: int = _option(0, "seeds the initial weights and the order of batches")
    learning_rate: float | None = _chosen("AdamW's step size", _CONFIG.learning_rate)
    weight_decay: float = _option(_CONFIG.weight_decay, "decoupled weight decay")
    beta1: float = _option(_CONFIG.beta1, "decay of the first moment")
    beta2: float = _option(_CONFIG.beta2, "decay of the second moment")
    eps: float = _option(_CONFIG.eps, "added to AdamW's denominator")
    num_epochs: int | None = _option(
        None,
        "passes over the data (default: a router or scorer chooses; a tokenizer, or a run with "
        f"early stopping, takes {_CONFIG.num_epochs})",
    )
    batch_size: int | None = _chosen("examples in a step, over all ranks", _CONFIG.batch_size)
    shuffle: bool = _option(True, "a new random order each epoch")
    drop_last: bool = _option(False, "leave out a short last batch")
    sampling: Sampling = _option("uniform", "how an epoch's rows are drawn")
    max_grad_norm: float | None = _option(None, "clip the gradient to this norm")
    warmup_steps: int = _option(0, "steps over which the learning rate rises")
    decay: Decay = _option("constant", "how the learning rate then falls")
    early_stopping_patience: int | None = _option(
        None, "stop after this many epochs with no improvement"
    )
    min_quality_improvement: float = _option(
        0.001, "the fraction by which the loss must fall to improve"
    )
    columns: Mapping[str, str | None] | None = _option(
        None,
        "the column or key that holds a field; with no NAME, its default",
        flag="--column",
        metavar="FIELD=NAME",
    )
    extras: Sequence[str] | None = _option(
        None, "a further column or key to keep", flag="--extra", metavar="NAME"
    )
    storage: Storage = _option("auto", "where the examples are kept")
    on_error: OnError = _option("raise", "skip leaves bad examples out and reports them")
    plot: str | None = _option(None, "draw the loss curves", metavar="IMAGE")
    hidden: Sequence[int] | None = _option(
        None, "the widths of a router's or scorer's hidden layers", metavar="N,N"
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, choices = getattr(self, field.name), typing.get_args(field.type)
            if typing.get_origin(field.type) is Literal and value not in choices:
                raise ValueError(f"{field.name} must be one of {', '.join(choices)}, got {value!r}")
        if self.model != "tokenizer" and self.embed_dim is not None:
            raise ValueError(f"embed_dim applies to a tokenizer, not a {self.model}")
        for name, is_given in [("features", self.features != "embedding"), ("hidden", self.hidden)]:
            if self.model == "tokenizer" and is_given:
                raise ValueError(f"{name} applies to a router or scorer, not a tokenizer")
        for name in self.columns or ():
            if name not in FIELDS:
                raise ValueError(f"columns: {_core.unknown_field_message(name, list(FIELDS))}")
        self._build(1)._settings(**self._arguments())

    def check_start(self, has_model: bool) -> None:
        """Refuse a recipe that cannot make its model, unless there is a saved one to start from."""
        if self.model == "tokenizer" and self.embed_dim is None and not has_model:
            raise ValueError("a tokenizer needs embed_dim (--embed-dim)")

    def _arguments(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        config, batching = (
            kind(**{name: given[name] for name in kind().to_dict() if name in given})
            for kind in (TrainingConfig, BatchConfig)
        )
        chooses = self.model != "tokenizer" and given.keys().isdisjoint(
            ["num_epochs", "early_stopping_patience"]
        )
        return {
            "config": config,
            "batching": batching,
            "choose": [name for name in typing.get_args(Setting) if chooses and name not in given],
            "schedule": Schedule(self.warmup_steps, self.decay),
            "sampling": self.sampling,
            "max_grad_norm": self.max_grad_norm,
        }

    def _build(self, width: int) -> AnyModel:
        if self.model == "tokenizer":
            embed_dim = 1 if self.embed_dim is None else self.embed_dim
            return ContinuousTokenizer(width, embed_dim, self.seed)
        kind = Router if self.model == "router" else Scorer
        return kind(
            self.seed, features=self.features, hidden=() if self.hidden is None else self.hidden
        )

    def _load(self, path: StrPath) -> AnyModel:
        model = load(path)
        if (kind := model._model.kind()) != self.model:
            raise ValueError(f"{path} holds a {kind}, not a {self.model}")
        for name in ("embed_dim", "features", "seed", "hidden"):
            if getattr(self, name) == getattr(Recipe, name):
                continue
            if (given := getattr(self._build(1), name, None)) != (
                saved := getattr(model, name, None)
            ):
                raise ValueError(f"{name} is {given}, but {path} has {saved}, and keeps it")
        return model

    def _read(self, files: Sequence[StrPath]) -> ExampleSet | None:
        if not files:
            return None
        return ExampleSet.read(
            files,
            columns=self.columns,
            extras=self.extras or (),
            storage=self.storage,
            on_error=self.on_error,
        )

    def run(
        self,
        data: Sequence[StrPath],
        out: StrPath,
        *,
        start_from: StrPath | None = None,
        validation: Sequence[StrPath] = (),
        checkpoint: StrPath | None = None,
        tensorboard: StrPath | None = None,
        plot: StrPath | None = None,
        sharded: bool = False,
        callback: Callable[[Epoch], object] | None = None,
        progress: bool | None = None,
        read: Callable[[Sequence[StrPath]], ExampleSet] | None = None,
        save_if_stopped: bool = True,
    ) -> RunSummary:
        """Read `data`, train, save the model at `out`, and return a summary.

        Under a launcher that sets WORLD_SIZE, the ranks train together and rank 0 writes. With
        `sharded`, each names only its own files, or none. SIGTERM raises `SystemExit(143)`, after
        a checkpoint and, with `save_if_stopped`, the model.

        Args:
            start_from: A saved model to train further. It may be `out`.
            plot: Where the plot goes, in place of the recipe's own `plot`.
            read: Reads files in place of the recipe's own reading options.
        """
        self.check_start(start_from is not None)
        plot = self.plot if plot is None else plot
        with exit_on_sigterm(), launched_group() as group:
            is_first = group is None or group.rank == 0
            shards = group if sharded else None
            with together(group):
                files, held_out = (
                    find_files(paths, shards is not None) if paths else []
                    for paths in (data, validation)
                )
                for path in (out, plot) if is_first else ():
                    if path is not None:
                        check_output(path, [*files, *held_out])
                if plot is not None:
                    plot_figure(plot)
                saved = None if start_from is None else self._load(start_from)
                sets = [(read if read and some else self._read)(some) for some in (files, held_out)]
            examples, validation_examples = (_as_shard(rows, shards) for rows in sets)
            if examples is None:
                raise ValueError("there are no examples to train on")
            model, started = saved or self._build(examples.width), time.perf_counter()
            try:
                history = model.train(
                    examples,
                    validation=validation_examples,
                    checkpoint=checkpoint,
                    tensorboard=tensorboard,
                    callback=callback,
                    progress=progress,
                    distributed=group is not None,
                    sharded=sharded,
                    **self._arguments(),
                )
            except SystemExit:
                if is_first and save_if_stopped and model.input_dim:
                    model.save(out)
                raise
            seconds = time.perf_counter() - started
            with together(group):
                if is_first:
                    model.save(out)
                    if plot is not None:
                        history.plot(plot)

            def metrics(rows: ExampleSet) -> dict[str, Any]:
                if not is_first and shards is None:
                    return {}
                return dataclasses.asdict(model.evaluate(rows, sharded=shards is not None))

            counts = shards.exchange(b"%d" % len(examples)) if shards else [len(examples)]
            summary: RunSummary = {
                "model": self.model,
                "out": str(out),
                "rank": group.rank if group else 0,
                "rows": sum(map(int, counts)),
                "skipped": history.skipped,
                "epochs": len(history.loss),
                "stopped_early": history.stopped_early,
                "loss": history.loss[-1],
                "seconds": round(seconds, 3),
                "simd": _core.simd_level(),
                "threads": _core.get_num_threads(),
                "metrics": metrics(examples),
            }
            if validation_examples is not None:
                summary["validation_metrics"] = metrics(validation_examples)
        if history.chosen is not None:
            chosen = dataclasses.asdict(history.chosen)
            summary["chosen"] = {name: value for name, value in chosen.items() if value}
        return summary


def parse_columns(pairs: Sequence[str]) -> dict[str, str | None]:
    """`Recipe.columns` from FIELD=NAME pairs. With no NAME, a field takes its default."""
    if malformed := [pair for pair in pairs if "=" not in pair]:
        raise ValueError(f"a column is named as FIELD=NAME, got {malformed[0]!r}")
    return {field: name or None for field, name in (pair.split("=", 1) for pair in pairs)}


def parse_widths(text: str) -> list[int]:
    """`Recipe.hidden` from text such as 256,64, which may be in brackets."""
    try:
        return [int(width) for width in text.strip("[]() ").split(",") if width.strip()]
    except ValueError:
        raise ValueError(f"must be whole numbers, such as 256,64, not {text!r}") from None


def _as_shard(examples: ExampleSet | None, shards: Transport | None) -> ExampleSet | None:
    """None if no rank has a file. A rank with none gets an empty set as wide as the others'."""
    if shards is None:
        return examples
    width = max(map(int, shards.exchange(b"%d" % (examples.width if examples else 0))))
    return examples or (ExampleSet._wrap(_core.Examples.empty(width)) if width else None)
