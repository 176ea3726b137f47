"""Users' values as float32 arrays."""

from typing import Any, TypeAlias

import numpy as np

Floats: TypeAlias = np.ndarray[Any, np.dtype[np.float32]]


def as_float32(field: str, value: object) -> Floats:
    """No copy if it is one already. A value too large becomes infinite, for the core to refuse."""
    is_subclass = isinstance(value, np.ndarray) and type(value) is not np.ndarray
    if is_subclass and np.any(getattr(value, "mask", False)):
        raise ValueError(f"{field} has masked values; fill them first")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{field} has rows of different lengths ({error})") from None
    if array.dtype == np.float32:
        return array
    if array.dtype.kind == "O" and array.ndim == 1 and array.size:
        # What pandas makes of a column of vectors.
        items = array.tolist()
        if all(isinstance(item, np.ndarray | list) for item in items):
            return as_float32(field, items)
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        found = f"{array.dtype} values" if array.ndim else type(value).__name__
        raise TypeError(f"{field} must hold real numbers, not {found}")
    with np.errstate(over="ignore"):
        return array.astype(np.float32, order="C")


def as_contiguous_float32(field: str, value: object) -> Floats:
    return np.require(as_float32(field, value), requirements=["C", "A"])


def read_only(array: Floats) -> Floats:
    """For a copy of our own data, so that a write to it is an error and not silently lost."""
    array.flags.writeable = False
    return array
