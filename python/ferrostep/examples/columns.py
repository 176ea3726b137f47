"""Turns `from_arrays`' arguments into the flat columns that the core reads."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .._arrays import Floats, as_float32


def matrix(field: str, value: object) -> Floats:
    """No copy for float32 rows that are each contiguous, however far apart."""
    array = as_float32(field, value)
    if array.ndim != 2:
        raise ValueError(f"{field} must have the shape (rows, width), but has {array.shape}")
    is_usable = array.flags.aligned and array.strides[1] == 4 and array.strides[0] >= 0
    return array if is_usable else np.array(array, order="C")


def _per_row(field: str, value: Any, rows: int) -> list[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{field} must have one entry for each row, not be {type(value).__name__}")
    items: list[Any] = value.tolist() if hasattr(value, "tolist") else list(value)
    _check_rows(field, len(items), rows)
    return items


def _check_rows(field: str, found: int, rows: int) -> None:
    if found != rows:
        raise ValueError(f"{field} has {found} rows, but embedding has {rows}")


def _offsets(lengths: list[int]) -> Any:
    return np.cumsum([0, *lengths], dtype=np.int64)


def scalars(field: str, value: object, rows: int) -> Floats:
    array = as_float32(field, value)
    if array.ndim > 1:
        raise ValueError(
            f"{field} must be one number, or one for each row, but has shape {array.shape}"
        )
    if array.ndim == 1:
        _check_rows(field, len(array), rows)
    return np.array(np.broadcast_to(array, (rows,)))


def mark_missing(rewards: Floats, is_missing: Any) -> Floats:
    """The core takes NaN for "no reward", so a user's NaN becomes an infinity to refuse."""
    if is_missing is False and not np.isnan(rewards).any():
        return rewards
    return np.where(
        is_missing, np.float32("nan"), np.where(np.isnan(rewards), np.float32("inf"), rewards)
    )


def rewards(value: Any, rows: int) -> Floats:
    if value is None:
        return np.full(rows, np.nan, np.float32)
    is_missing: Any = False
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        is_missing = [item is None for item in value]
        value = [0.0 if item is None else item for item in value]
    return mark_missing(scalars("reward", value, rows), is_missing)


def optional_vectors(field: str, value: Any, rows: int) -> Any:
    if value is None:
        return rows
    if getattr(value, "ndim", None) == 2:
        _check_rows(field, len(value), rows)
        return matrix(field, value)
    items = _per_row(field, value, rows)
    vectors = [
        as_float32(f"row {row}: {field}", () if item is None else item)
        for row, item in enumerate(items)
    ]
    if any(vector.ndim != 1 for vector in vectors):
        raise ValueError(f"{field} must have one vector, or None, for each row")
    present = np.array([item is not None for item in items], dtype=bool)
    return np.concatenate(vectors), _offsets([len(vector) for vector in vectors]), present


def _encode(field: str, items: list[Any], may_be_none: bool) -> tuple[list[str], Any]:
    try:
        names = [name for name in dict.fromkeys(items) if not (may_be_none and name is None)]
    except TypeError:
        names = items
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{field} must hold strings, not {type(name).__name__}")
    codes = {None: -1, **{name: code for code, name in enumerate(names)}}
    return names, np.fromiter(map(codes.__getitem__, items), np.int32, len(items))


def routes(value: Any, rows: int) -> tuple[list[str], Any]:
    if value is None or isinstance(value, str):
        names, code = _encode("route", [value], may_be_none=True)
        return names, code.repeat(rows)
    return _encode("route", _per_row("route", value, rows), may_be_none=True)


def string_lists(field: str, value: Any, rows: int) -> Any:
    if value is None:
        return None
    lists = [() if item is None else item for item in _per_row(field, value, rows)]
    if any(isinstance(item, str) or not hasattr(item, "__len__") for item in lists):
        raise TypeError(f"{field} must have a list of strings for each row")
    names, codes = _encode(field, [name for item in lists for name in item], may_be_none=False)
    return names, codes, _offsets([len(item) for item in lists])
