"""A sparse gradient."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Rows:
    """A gradient for some rows of a parameter. Values for the same row add up.

    Args:
        index: Row numbers, from 0, in any order and of any shape.
        values: One row for each number, so of shape `index.shape + param.shape[1:]`.

    Example:
        >>> import numpy as np, ferrostep as fs
        >>> table = np.zeros((4, 2), np.float32)
        >>> optimizer = fs.AdamW(table, learning_rate=0.5, lazy=True)
        >>> optimizer.step(fs.Rows([3, 0, 3], np.ones((3, 2), np.float32)))
        >>> table[:, 0].round(3).tolist()
        [-0.5, 0.0, 0.0, -0.5]
    """

    __slots__ = {"index": "The row numbers, as an array.", "values": "The rows, as an array."}

    def __init__(self, index: ArrayLike, values: ArrayLike) -> None:
        self.index: NDArray[np.integer[Any]] = np.asanyarray(index)
        self.values: NDArray[np.floating[Any]] = np.asanyarray(values)

    def _flattened(self) -> tuple[NDArray[np.int64], NDArray[Any]]:
        """What the engine reads. A step calls it, so arrays may be refilled between steps."""
        index, values = self.index, self.values
        if index.size and (index.dtype.kind not in "iu" or hasattr(index, "mask")):
            found = "a masked array" if hasattr(index, "mask") else index.dtype
            raise TypeError(f"the index of Rows must hold integers, not {found}")
        if values.shape[: index.ndim] != index.shape:
            raise ValueError(
                f"the index of Rows has shape {index.shape}, so the shape of its values must "
                f"start with that, but it is {values.shape}"
            )
        flat = np.asarray(index, np.int64).reshape(-1)
        return flat, values.reshape(index.size, *values.shape[index.ndim :])

    def __repr__(self) -> str:
        return f"Rows({self.index!r}, {self.values!r})"
