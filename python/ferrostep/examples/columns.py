"""Turns arrays and lists into the flat columns that the core reads."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._arrays import Floats, as_float32
from .loading import Flat, Loading, blank, rows_per_piece


def _has_contiguous_rows(array: Any) -> bool:
    return bool(array.flags.aligned and array.strides[1] == 4 and array.strides[0] >= 0)


def _matrix(field: str, value: object) -> Floats:
    """No copy for float32 rows that are each contiguous, however far apart."""
    array = as_float32(field, value)
    return array if _has_contiguous_rows(array) else np.array(array, order="C")


def _offsets(lengths: Iterable[int], count: int) -> Any:
    offsets = np.zeros(count + 1, np.int64)
    np.cumsum(np.fromiter(lengths, np.int64, count), out=offsets[1:])
    return offsets


def _with_nones(value: Any) -> Any:
    """A pandas, polars or Arrow column that has nulls, as a list. NumPy would make floats of it."""
    if hasattr(value, "isna") and value.ndim == 1 and value.isna().any():
        return [None if gap else item for item, gap in zip(value, value.isna(), strict=True)]
    if hasattr(value, "has_nulls") and value.has_nulls():
        return value.to_list()
    return value.to_pylist() if hasattr(value, "to_pylist") and value.null_count else value


def _per_row(field: str, value: Any, rows: int) -> Any:
    """An array or a list, with one entry for each row."""
    items = _with_nones(value)
    if hasattr(items, "__array__") and not isinstance(items, np.ndarray):
        items = np.asarray(items)
    is_one = isinstance(items, str | bytes | Mapping) or getattr(items, "ndim", 1) == 0
    if is_one or not isinstance(items, Iterable):
        raise TypeError(f"{field} must have one entry for each row, not be {type(value).__name__}")
    if not isinstance(items, np.ndarray | list):
        items = list(items)
    if len(items) != rows:
        raise ValueError(f"{field} has {len(items)} rows, but embedding has {rows}")
    return items


def _listed(items: Any) -> list[Any]:
    return items if isinstance(items, list) else items.tolist()


def numbers(field: str, value: Any, rows: int) -> tuple[Floats, Any]:
    """A value for each row, and which of them are null."""
    value, is_null = _with_nones(value), None
    is_objects = getattr(value, "dtype", None) == np.dtype(object) and np.ndim(value) == 1
    if isinstance(value, list | tuple) or is_objects:
        is_null = np.fromiter((item is None for item in value), bool, len(value))
        value = [np.nan if item is None else item for item in value]
    array = as_float32(field, value)
    if array.ndim > 1:
        raise ValueError(
            f"{field} must be one number, or one for each row, but has shape {array.shape}"
        )
    if array.ndim == 0:
        return np.full(rows, array), None
    return np.require(_per_row(field, array, rows), requirements=["C", "A"]), is_null


def _vectors(field: str, items: Any, first_row: int) -> Any:
    if getattr(items, "ndim", None) == 2:
        return _matrix(field, items)
    vectors = [
        as_float32(f"row {row}: {field}", () if item is None else item)
        for row, item in enumerate(items, first_row)
    ]
    if any(vector.ndim != 1 for vector in vectors):
        raise ValueError(f"{field} must have one vector, or None, for each row")
    present = np.array([item is not None for item in items], dtype=bool)
    return np.concatenate(vectors), _offsets(map(len, vectors), len(vectors)), present


def _coded(items: Any) -> tuple[list[Any], Any]:
    """The distinct labels, and each item's position among them. The core says what each means."""
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype.kind in "iuf":
        labels, positions = np.unique(items, return_inverse=True)
        return labels.tolist(), positions.astype(np.int32)
    items = _listed(items)
    codes: dict[Any, int] = collections.defaultdict(itertools.count().__next__)
    try:
        positions = np.fromiter(map(codes.__getitem__, items), np.int32, len(items))
    except TypeError:
        return items, np.arange(len(items), dtype=np.int32)
    return list(codes), positions


def _label_lists(field: str, items: Any) -> Any:
    lists = [() if item is None else item for item in _listed(items)]
    if any(isinstance(item, str) or not hasattr(item, "__len__") for item in lists):
        raise TypeError(f"{field} must have a list of strings for each row")
    labels = [label for item in lists for label in item]
    return *_coded(labels), _offsets(map(len, lists), len(lists))


def _stacked(name: str, items: list[Any]) -> Any:
    try:
        array = np.asarray(items)
    except ValueError:
        raise ValueError(f"{name} must have the same shape on every row") from None
    if array.dtype == np.float64 and (abs(array) >= 2**53).any():
        # NumPy makes floats of integers that share a list with a float, or fit no one type.
        given = np.asarray(items, object).ravel().tolist()
        if all(isinstance(item, int | np.integer) and item >= 0 for item in given):
            return np.asarray(items, np.uint64)
        if any(isinstance(item, int | np.integer) and int(item) != float(item) for item in given):
            raise ValueError(f"{name}: no one type of number holds these values exactly")
    return array


def as_bytes(array: Any) -> Any:
    """Each row's bytes, over the same memory if that is contiguous and in the machine's order."""
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return native.reshape(len(array), array[:1].size).view(np.uint8)


def extra(name: str, items: Any) -> tuple[Any, ...]:
    """An array of numbers, or a list of text or numbers with None for a null."""
    is_masked = isinstance(items, np.ndarray) and hasattr(items, "mask")
    if isinstance(items, np.ndarray) and items.dtype.kind not in "OUT" and not is_masked:
        if items.dtype.kind in "SmM":
            raise TypeError(f"{name} must hold numbers or text, not {items.dtype}")
        return name, items.dtype.name, items.shape[1:], as_bytes(items)
    items = _listed(items)
    given = [item for item in items if item is not None]
    present = np.fromiter((item is not None for item in items), bool, len(items))
    if not given:
        return name, None, (), len(items)
    if all(issubclass(kind, str) for kind in set(map(type, given))):
        texts = [b"" if item is None else item.encode() for item in items]
        content = np.frombuffer(b"".join(texts), np.uint8)
        return name, "text", (), (content, _offsets(map(len, texts), len(texts)), present)
    array = _stacked(name, given)
    if array.dtype.kind in "OUSmM":
        raise TypeError(f"{name} must hold either one text or numbers of up to 64 bits on each row")
    rows = as_bytes(array)
    offsets = np.append(0, np.cumsum(present)) * rows.shape[1]
    return name, array.dtype.name, array.shape[1:], (rows.ravel(), offsets, present)


def _extra_items(name: str, value: Any, rows: int) -> Any:
    # A NaN among floats is a value like any other, and the floats keep their type.
    is_floats = isinstance(getattr(value, "dtype", None), np.dtype) and value.dtype.kind == "f"
    is_plain = is_floats and not isinstance(value, np.ndarray)
    return _per_row(name, np.asarray(value) if is_plain else value, rows)


def load(loading: Loading, fields: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
    """Add `from_arrays`' arguments. A field that is None is left out."""
    embedding = fields["embedding"]
    if not (isinstance(embedding, np.ndarray) and embedding.ndim == 2):
        embedding = as_float32("embedding", embedding)
    if embedding.ndim != 2:
        raise ValueError(f"embedding must have the shape (rows, width), but has {embedding.shape}")
    rows = len(embedding)
    if rows == 0:
        raise ValueError("there are no examples: embedding has no rows")
    given = {field: value for field, value in fields.items() if value is not None}
    given["embedding"] = embedding
    for field, value in given.items():
        if field in ("quality", "reward", "weight"):
            given[field] = numbers(field, value, rows)
        elif field == "route" and (isinstance(value, str) or not isinstance(value, Iterable)):
            given[field] = [value], np.zeros(rows, np.int32)
        else:
            given[field] = _per_row(field, value, rows)
    own = {name: _extra_items(name, value, rows) for name, value in extras.items()}

    arrays = [value for value in (*given.values(), *own.values()) if isinstance(value, np.ndarray)]
    row_bytes = sum(array.nbytes for array in arrays) / rows
    step = rows if loading.storage == "shared" else rows_per_piece(row_bytes)
    loading.expect(rows)
    for start in range(0, rows, step):
        piece, count = slice(start, start + step), min(step, rows - start)
        flat: Flat = blank(count)
        for field, value in given.items():
            if isinstance(value, tuple):
                flat[field] = tuple(it[piece] if isinstance(it, np.ndarray) else it for it in value)
            elif field == "route":
                flat[field] = _coded(value[piece])
            elif field in ("context", "tags"):
                flat[field] = _label_lists(field, value[piece])
            else:
                flat[field] = _vectors(field, value[piece], start)
        flat["extras"] = [extra(name, items[piece]) for name, items in own.items()]
        loading.add(flat, count)
