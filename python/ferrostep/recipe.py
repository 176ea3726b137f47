"""A whole training run from files to a saved model, as the command line and jobs describe it."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import _core
from ._core import BatchConfig, TrainingConfig
from ._files import StrPath, check_output
from .examples import ExampleSet
from .examples.formats import find_files
from .models import ContinuousTokenizer, Router, Scorer
from .models.distributed import Transport, launched_group
from .models.training import Epoch, exit_on_sigterm, plot_figure
from .optimizer import Schedule

MODELS = ("tokenizer", "router", "scorer")
_CONFIG = TrainingConfig()


def _option(default: Any, text: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Recipe:
    """Every choice in a training run, as flat, typed fields."""

    model: str
    embed_dim: int | None = _option(None, "the tokenizer's code width")
    features: str = _option("embedding", "what a router or scorer reads: embedding or activations")
    seed: int = _option(0, "seeds the initial weights and the order of batches")
    learning_rate: float = _option(_CONFIG.learning_rate, "AdamW's step size")
    weight_decay: float = _option(_CONFIG.weight_decay, "decoupled weight decay")
    beta1: float = _option(_CONFIG.beta1, "decay of the first moment")
    beta2: float = _option(_CONFIG.beta2, "decay of the second moment")
    eps: float = _option(_CONFIG.eps, "added to AdamW's denominator")
    num_epochs: int = _option(_CONFIG.num_epochs, "passes over the data")
    batch_size: int = _option(_CONFIG.batch_size, "examples in a step, over all ranks")
    shuffle: bool = _option(True, "a new random order each epoch")
    drop_last: bool = _option(False, "leave out a short last batch")
    sampling: str = _option("uniform", "uniform, weighted or balanced")
    max_grad_norm: float | None = _option(None, "clip the gradient to this norm")
    warmup_steps: int = _option(0, "steps over which the learning rate rises")
    decay: str = _option("constant", "how the learning rate then falls: constant, linear or cosine")
    early_stopping_patience: int | None = _option(
        None, "stop after this many epochs with no improvement"
    )
    min_quality_improvement: float = _option(
        0.001, "the fraction by which the loss must fall to improve"
    )

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise ValueError(f"model must be one of {', '.join(MODELS)}, got {self.model!r}")
        if self.model == "tokenizer" and self.embed_dim is None:
            raise ValueError("a tokenizer needs embed_dim (--embed-dim)")
        if self.model != "tokenizer" and self.embed_dim is not None:
            raise ValueError(f"embed_dim applies to a tokenizer, not a {self.model}")
        if self.model == "tokenizer" and self.features != "embedding":
            raise ValueError("features applies to a router or scorer, not a tokenizer")
        # The engine is the one judge of values. A step on one row asks it before any data is read.
        trial = self._arguments()
        trial["batching"] = BatchConfig()
        trial["schedule"] = None
        self._build(1).train(ExampleSet.from_arrays([[0.0]], route=""), progress=False, **trial)

    def _arguments(self) -> dict[str, Any]:
        shared = {name: getattr(self, name) for name in BatchConfig().to_dict() if name != "epochs"}
        return {
            "config": TrainingConfig(**{name: getattr(self, name) for name in _CONFIG.to_dict()}),
            "batching": BatchConfig(epochs=self.num_epochs, **shared),
            "schedule": Schedule(self.warmup_steps, self.decay),
            "sampling": self.sampling,
            "max_grad_norm": self.max_grad_norm,
        }

    def _build(self, width: int) -> ContinuousTokenizer | Router | Scorer:
        if self.embed_dim is not None:
            return ContinuousTokenizer(width, self.embed_dim, self.seed)
        return (Router if self.model == "router" else Scorer)(self.seed, features=self.features)

    def run(
        self,
        data: Sequence[StrPath],
        out: StrPath,
        *,
        validation: Sequence[StrPath] = (),
        checkpoint: StrPath | None = None,
        tensorboard: StrPath | None = None,
        plot: StrPath | None = None,
        sharded: bool = False,
        callback: Callable[[Epoch], object] | None = None,
        progress: bool | None = None,
        read: Callable[[Sequence[StrPath]], ExampleSet] = ExampleSet.read,
        save_if_stopped: bool = True,
    ) -> dict[str, Any]:
        """Read `data`, train, save the model at `out`, and return a summary.

        Under a launcher that sets WORLD_SIZE, the ranks train together and rank 0 writes. With
        `sharded`, each names only its own files, or none; the metrics are then of its own rows.
        SIGTERM raises `SystemExit(143)`, after a checkpoint and, with `save_if_stopped`, the model.
        """
        with exit_on_sigterm(), launched_group() as group:
            is_first = group is None or group.rank == 0
            shards = group if sharded else None
            files, held_out = (
                find_files(paths, shards is not None) if paths else []
                for paths in (data, validation)
            )
            for path in (out, plot) if is_first else ():
                if path is not None:
                    check_output(path, [*files, *held_out])
            if plot is not None:
                plot_figure(plot)
            examples = _read(read, files, shards)
            validation_examples = _read(read, held_out, shards)
            if examples is None:
                raise ValueError("there are no examples to train on")
            model, started = self._build(examples.width), time.perf_counter()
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
            if is_first:
                model.save(out)
                if plot is not None:
                    history.plot(plot)

        def metrics(rows: ExampleSet | None) -> dict[str, Any]:
            if rows is None or not is_first:
                return {}
            try:
                return dataclasses.asdict(model.evaluate(rows))
            except ValueError:
                # One rank's shard may hold no row that can be scored.
                if shards is None:
                    raise
                return {}

        summary = {
            "model": self.model,
            "out": str(out),
            "rank": group.rank if group else 0,
            "rows": len(examples),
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
        return summary


def _read(
    read: Callable[[Sequence[StrPath]], ExampleSet],
    files: Sequence[StrPath],
    shards: Transport | None,
) -> ExampleSet | None:
    """None if no rank has a file. A rank with none gets an empty set as wide as the others'."""
    examples = read(files) if files else None
    if shards is None:
        return examples
    width = max(map(int, shards.exchange(b"%d" % (examples.width if examples else 0))))
    return examples or (ExampleSet._wrap(_core.Examples.empty(width)) if width else None)
