"""Atomic replacement, for files that Python libraries write."""

import contextlib
import os
from collections.abc import Iterator
from typing import TypeAlias

from . import _core

StrPath: TypeAlias = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[_core.Replacement]:
    """A temporary file that replaces `path` if the block succeeds, and vanishes if not."""
    replacement = _core.Replacement(path)
    try:
        yield replacement
    except BaseException:
        replacement.close(False)
        raise
    replacement.close(True)


def check_output(path: StrPath, inputs: list[StrPath]) -> None:
    """Fail now, and not after long work, if `path` cannot be written or is one of the inputs."""
    if os.path.exists(path) and any(
        os.path.exists(p) and os.path.samefile(path, p) for p in inputs
    ):
        raise ValueError(f"{path} is an input; writing there would destroy it")
    _core.Replacement(path).close(False)
