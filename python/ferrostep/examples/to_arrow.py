"""Turns a set's rows into Arrow's arrays."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _core
from .from_arrow import DTYPE_KEY
from .load_pyarrow import pa
from .selection import FIELDS, VECTOR_FIELDS

_FLOAT32 = pa.float32()
_STRINGS = pa.large_string()


def _bitmap(bits: Any) -> Any:
    return pa.py_buffer(np.packbits(bits, bitorder="little"))


def _lists(values: Any, offsets: Any, validity: Any = None) -> Any:
    buffers = [validity, pa.py_buffer(offsets)]
    return pa.Array.from_buffers(
        pa.large_list(values.type), len(offsets) - 1, buffers, children=[values]
    )


def _empty_lists(kind: Any, rows: int, are_null: bool) -> Any:
    zeros = np.zeros(rows + 1, np.int64)
    return _lists(pa.nulls(0, kind), zeros, pa.py_buffer(zeros) if are_null else None)


def _arrow_has(dtype: Any) -> bool:
    return bool(dtype.kind in "biuf" and dtype.itemsize <= 8)


def numbers(array: Any, validity: Any = None) -> Any:
    """Over the same memory, and several times quicker than `pa.array`. Axes become lists."""
    flat, dtype = array.ravel(), array.dtype
    kind = pa.from_numpy_dtype(dtype) if _arrow_has(dtype) else pa.binary(dtype.itemsize)
    content = _bitmap(flat) if dtype.kind == "b" else pa.py_buffer(flat.view(np.uint8))
    values = pa.Array.from_buffers(kind, flat.size, [validity, content])
    for axis in range(array.ndim - 1, 0, -1):
        if array.shape[axis]:
            values = pa.FixedSizeListArray.from_arrays(values, array.shape[axis])
        else:
            values = _empty_lists(values.type, math.prod(array.shape[:axis]), are_null=False)
    return values


def _vectors(chunk: Any, is_uniform: bool) -> Any:
    if isinstance(chunk, int):
        return _empty_lists(_FLOAT32, chunk, are_null=True)
    if isinstance(chunk, tuple):
        values, offsets, present = chunk
        return _lists(numbers(values), offsets, _bitmap(present))
    if is_uniform:
        return numbers(chunk)
    return _lists(numbers(chunk.ravel()), np.arange(len(chunk) + 1) * chunk.shape[1])


def _text(content: Any, offsets: Any, present: Any) -> Any:
    buffers = [_bitmap(present), pa.py_buffer(offsets), pa.py_buffer(content)]
    return pa.Array.from_buffers(_STRINGS, len(present), buffers)


def uniform_fields(examples: _core.Examples) -> dict[str, bool]:
    """Whether each vector field has one width on every row, which decides its type."""
    return {field: bool(examples.own_width(field)) for field in VECTOR_FIELDS}


def to_batch(examples: _core.Examples, is_uniform: Mapping[str, bool]) -> Any:
    """`is_uniform` is of the whole set, so that all its slices have one schema."""
    flat, unlabelled = examples.to_columns(), _empty_lists(_STRINGS, len(examples), are_null=False)
    arrays: dict[str, Any] = {
        field: _vectors(flat[field], is_uniform[field]) for field in VECTOR_FIELDS
    }
    arrays["route"] = _text(*_core.spell_out(*flat["route"]))
    for field in ("quality", "reward", "weight"):
        values, is_null = flat[field]
        arrays[field] = numbers(values, None if is_null is None else _bitmap(~is_null))
    for field in ("context", "tags"):
        arrays[field] = unlabelled
        if flat[field]:
            names, codes, offsets = flat[field]
            arrays[field] = _lists(_text(*_core.spell_out(names, codes)), offsets)
    columns = [arrays[field] for field in FIELDS]
    fields = [pa.field(field, arrays[field].type) for field in FIELDS]
    for name in examples.extras():
        extra = examples.flat_extra(name)
        columns.append(_text(*extra) if isinstance(extra, tuple) else numbers(extra))
        is_opaque = not isinstance(extra, tuple) and not _arrow_has(extra.dtype)
        metadata = {DTYPE_KEY: extra.dtype.name} if is_opaque else None
        fields.append(pa.field(name, columns[-1].type, metadata=metadata))
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))


def to_table(examples: _core.Examples) -> Any:
    return pa.Table.from_batches([to_batch(examples, uniform_fields(examples))])
