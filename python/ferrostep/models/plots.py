"""Figures that are saved as files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._extras import require
from .._files import StrPath, replacing


def plot_figure(path: StrPath) -> Any:
    """An empty figure, if it could be saved under this name."""
    figure = require("matplotlib.figure", "plot").Figure(
        figsize=(7, 4), dpi=120, layout="constrained"
    )
    formats = figure.canvas.get_supported_filetypes()
    if Path(path).suffix[1:].lower() not in formats:
        raise ValueError(f"{path}: a plot's name must end in one of .{', .'.join(formats)}")
    return figure


@contextlib.contextmanager
def saved_axes(path: StrPath) -> Iterator[Any]:
    """Axes to draw labelled curves on, which then replace the file at `path`."""
    figure = plot_figure(path)
    axes = figure.subplots()
    yield axes
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    with replacing(path) as temporary:
        figure.savefig(temporary.path, format=Path(path).suffix[1:].lower())
