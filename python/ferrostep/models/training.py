"""What surrounds the Rust training loop: its results, progress bar and signals."""

import contextlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .._extras import require
from .._files import StrPath
from .plots import saved_axes


@dataclass(frozen=True)
class Epoch:
    """What `train` gives its callback. `epoch` counts from 1."""

    epoch: int
    loss: float
    validation_loss: float | None


@dataclass(frozen=True)
class Chosen:
    """What a router or a scorer decided for itself.

    Attributes:
        method: "ridge" if a scorer was solved for directly, or "held_out" if rows that were held
            out decided the number of epochs.
        num_epochs: The epochs on all the rows. A direct fit counts as one.
        learning_rate: That of the last epoch, before any decay.
        batch_size: The examples in a step.
        held_out_rows: How many rows were held out, over all folds; 0 if they were too few.
        held_out_loss: Those rows' loss before training, and then after each epoch.
        penalty: For a direct fit, each route's ridge penalty, in the units of scikit-learn's
            `alpha`.
    """

    method: Literal["ridge", "held_out"]
    num_epochs: int = 1
    learning_rate: float | None = None
    batch_size: int | None = None
    held_out_rows: int = 0
    held_out_loss: list[float] = field(default_factory=list, repr=False)
    penalty: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class History:
    """The course of a training run, resumed parts included.

    Attributes:
        loss: One value an epoch.
        validation_loss: One value an epoch, or empty with no validation data.
        best_epoch: The epoch, from 1, of the lowest validation loss or, with none, training loss.
            It is 0 if early stopping went back to the starting weights.
        stopped_early: Whether early stopping or the callback ended the run.
        skipped: How many rows were left out because they have no route.
        chosen: What the model decided for itself, if anything.
    """

    loss: list[float]
    validation_loss: list[float]
    best_epoch: int | None
    stopped_early: bool
    skipped: int
    chosen: Chosen | None = None

    def plot(self, path: StrPath) -> None:
        """Draw the loss curves in the image format that `path` names. Needs the `plot` extra."""
        with saved_axes(path) as axes:
            curves = {"training": self.loss, "validation": self.validation_loss}
            if self.chosen is not None:
                curves["held out, while choosing"] = self.chosen.held_out_loss[1:]
            for label, values in curves.items():
                if values:
                    marker = "o" if len(values) <= 20 else None
                    axes.plot(range(1, len(values) + 1), values, label=label, marker=marker)
            everything = self.loss + self.validation_loss
            if everything and 0 < 10 * min(everything) < max(everything):
                axes.set_yscale("log")
            axes.set(xlabel="epoch", ylabel="loss")
            axes.xaxis.get_major_locator().set_params(integer=True)


@contextlib.contextmanager
def progress_bar(
    is_wanted: bool | None,
) -> Iterator[Callable[[int, int, float | None], None] | None]:
    """A hook for the steps done. Unless told, it shows only in a terminal or a notebook."""
    if is_wanted is None:
        is_wanted = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not is_wanted:
        yield None
        return
    with warnings.catch_warnings():
        # Without ipywidgets a notebook gets the text bar, which needs no warning.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
    bar: Any = None
    # tqdm draws nothing in a terminal that reports no size, as containers' often do.
    size = {"ncols": 80, "nrows": 24} if os.isatty(2) and 0 in os.get_terminal_size(2) else {}

    def show(done: int, total: int, loss: float | None) -> None:
        nonlocal bar
        if bar is None or (bar.total or 0) != total:
            if bar is not None:
                bar.close()
            # A total of 0 means that the epochs are still being chosen.
            name = "training" if total else "choosing epochs"
            bar = tqdm(desc=name, total=total or None, initial=done, unit="step", **size)
        if loss is not None:
            bar.set_postfix(loss=f"{loss:.4g}", refresh=False)
        bar.update(done - bar.n)

    try:
        yield show
    finally:
        if bar is not None:
            bar.close()


@contextlib.contextmanager
def tensorboard_log(folder: StrPath | None) -> Iterator[Callable[[Epoch], None] | None]:
    """A callback that logs each epoch's losses."""
    if folder is None:
        yield None
        return
    # An absolute path, because the library takes names such as "s3:x" for cloud storage.
    writer = require("tensorboardX", "plot").SummaryWriter(
        str(Path(folder).absolute()), flush_secs=5
    )

    def log(epoch: Epoch) -> None:
        writer.add_scalar("loss/training", epoch.loss, epoch.epoch)
        if epoch.validation_loss is not None:
            writer.add_scalar("loss/validation", epoch.validation_loss, epoch.epoch)

    with contextlib.closing(writer):
        yield log


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit(143)`, so that work is saved, unless the program handles it."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
