"""Between Arrow tables and the flat columns that the core reads and writes."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _core
from .._arrays import Floats, as_float32
from .._extras import require
from . import columns as _columns

pa: Any = require("pyarrow", "arrow")

FIELDS = tuple(_core.TrainingExample([0.0], 0.0).to_dict())
_VECTOR_FIELDS = ("embedding", "activations", "attention")
_FLOAT32 = pa.float32()
_STRINGS = pa.large_string()
_NAME_TYPES = (_STRINGS, pa.string(), pa.string_view(), pa.null())
ColumnNames = Mapping[str, str | None]


def as_table(source: Any) -> Any:
    library = type(source).__module__.partition(".")[0]
    if library == "datasets" and hasattr(source, "features"):
        # Slicing applies any shuffle or selection, which the data set's raw table lacks.
        return source.with_format("arrow")[:]
    if library == "pandas" and hasattr(source, "columns"):
        return source
    if not hasattr(source, "__arrow_c_stream__"):
        raise TypeError(
            f"expected an Arrow, pandas, polars or Hugging Face table, not {type(source).__name__}"
        )
    return source if isinstance(source, pa.Table) else pa.table(source)


def choose_columns(names: list[Any], columns: ColumnNames | None) -> dict[str, str]:
    """The table's column for each field that it has."""
    columns = dict(columns or {})
    for field, name in columns.items():
        if field not in FIELDS:
            raise ValueError(f"columns: {_core.unknown_field_message(str(field), list(FIELDS))}")
        if name is not None and name not in names:
            raise ValueError(f"there is no column {name!r} for {field}; the columns are {names}")
    for name in [name for name in names if name not in FIELDS]:
        plain = "".join(str(name).split()).lower()
        if plain in FIELDS and plain not in columns and name not in columns.values():
            raise ValueError(f"unknown column {name!r}; did you mean {plain!r}?")
    wanted = {field: columns.get(field, field) for field in FIELDS}
    chosen = {field: name for field, name in wanted.items() if name is not None and name in names}
    for field in ("embedding", "quality"):
        if field not in chosen and (field == "embedding" or field not in columns):
            hint = ", or {'quality': None} for all 1" if field == "quality" else ""
            raise ValueError(
                f"there is no {field} column among {names}; "
                f"name one with columns={{{field!r}: ...}}{hint}"
            )
    if repeated := [name for name in chosen.values() if names.count(name) > 1]:
        raise ValueError(f"there are two columns named {repeated[0]!r}")
    return chosen


def _is_present(array: Any) -> Any:
    if not array.null_count:
        return np.ones(len(array), bool)
    bits = np.unpackbits(
        np.frombuffer(array.buffers()[0], np.uint8, offset=array.offset // 8),
        count=array.offset % 8 + len(array),
        bitorder="little",
    )
    return bits[array.offset % 8 :].view(bool)


def _numbers(array: Any, missing: float) -> Any:
    """Over the same memory, unless there are nulls.

    pyarrow's own conversions import pandas, which takes long and can swallow a Ctrl-C.
    """
    kind, size = str(array.type), array.type.byte_width
    dtype = np.dtype(kind if "int" in kind else f"f{size}")
    if not len(array):
        return np.empty(0, dtype)
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * size)
    if array.null_count:
        return np.where(_is_present(array), values, missing)
    return values if values.flags.aligned else values.copy()


def _floats(field: str, array: Any) -> Floats:
    """A null becomes NaN."""
    if not (pa.types.is_floating(array.type) or pa.types.is_integer(array.type)):
        tests = (pa.types.is_decimal, pa.types.is_null, pa.types.is_boolean)
        if not any(test(array.type) for test in tests):
            raise TypeError(f"{field} must hold numbers, not {array.type}")
        array = array.cast(pa.float64())
    return as_float32(field, _numbers(array, np.nan))


def _lists(field: str, array: Any) -> tuple[Any, Any]:
    """The values and offsets of any kind of list array. A null list is empty."""
    if not hasattr(array, "value_lengths") or pa.types.is_map(array.type):
        raise TypeError(f"{field} must hold lists, not {array.type}")
    offsets = np.zeros(len(array) + 1, np.int64)
    np.cumsum(_numbers(array.value_lengths(), 0), out=offsets[1:])
    return array.flatten(), offsets


def _vectors(field: str, chunk: Any) -> Any:
    chunk = getattr(chunk, "storage", chunk)
    if chunk.null_count == len(chunk):
        return len(chunk)
    if pa.types.is_fixed_size_list(chunk.type) and not chunk.null_count:
        rows, width = len(chunk), chunk.type.list_size
        return _floats(field, chunk.values.slice(chunk.offset * width, rows * width)).reshape(
            rows, width
        )
    values, offsets = _lists(field, chunk)
    return _floats(field, values), offsets, _is_present(chunk)


def _strings(field: str, array: Any) -> tuple[list[str], Any]:
    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    if kind not in _NAME_TYPES and not pa.types.is_integer(kind):
        raise TypeError(f"{field} must hold strings, not {array.type}")
    if pa.types.is_dictionary(array.type):
        array = array.dictionary.cast(_STRINGS).take(array.indices)
    encoded = (array if array.type == _STRINGS else array.cast(_STRINGS)).dictionary_encode()
    return encoded.dictionary.to_pylist(), _numbers(encoded.indices, -1)


def _stacked(field: str, series: Any) -> Floats | None:
    """pandas' usual column of float arrays of one length, for which Arrow is slow; or else None."""
    items = series.tolist() if series.dtype == object else []
    if set(map(type, items)) != {np.ndarray}:
        return None
    (shape, dtype), *others = set(map(operator.attrgetter("shape", "dtype"), items))
    if others or len(shape) != 1 or dtype.kind != "f":
        return None
    return as_float32(field, np.concatenate(items).reshape(len(items), *shape))


def to_columns(table: Any, columns: ColumnNames | None) -> dict[str, Any]:
    """float32 vectors stay where they are, chunk by chunk."""
    is_frame = not isinstance(table, pa.Table)
    chosen = choose_columns(list(table.columns) if is_frame else table.schema.names, columns)
    rows = len(table)
    flat: dict[str, Any] = {
        "activations": [rows],
        "attention": [rows],
        "context": None,
        "tags": None,
    }
    for field, name in chosen.items():
        column = table[name] if is_frame else table.column(name)
        if is_frame and field in _VECTOR_FIELDS and (matrix := _stacked(field, column)) is not None:
            flat[field] = [matrix]
            continue
        if is_frame:
            column = pa.array(column)
            column = column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
        if field in _VECTOR_FIELDS:
            flat[field] = [_vectors(field, chunk) for chunk in column.chunks]
            continue
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if field in ("quality", "weight"):
            flat[field] = _floats(field, array)
        elif array.null_count == rows:
            continue
        elif field == "reward":
            is_missing = array.null_count > 0 and ~_is_present(array)
            flat[field] = _columns.mark_missing(_floats(field, array), is_missing)
        elif field == "route":
            flat[field] = _strings(field, array)
        elif not (hasattr(array, "values") and len(array.values) == 0):
            values, offsets = _lists(field, array)
            flat[field] = (*_strings(field, values), offsets)
    for field, value in ("quality", 1), ("weight", 1), ("reward", np.nan):
        if field not in flat:
            flat[field] = np.full(rows, value, np.float32)
    if "route" not in flat:
        flat["route"] = _columns.routes(None, rows)
    return flat


def _list_array(values: Any, offsets: Any, validity: Any = None) -> Any:
    buffers = [validity, pa.py_buffer(offsets)]
    return pa.Array.from_buffers(
        pa.large_list(values.type), len(offsets) - 1, buffers, children=[values]
    )


def _empty_lists(kind: Any, rows: int, are_null: bool) -> Any:
    zeros = np.zeros(rows + 1, np.int64)
    return _list_array(pa.nulls(0, kind), zeros, pa.py_buffer(zeros) if are_null else None)


def _validity(is_null: Any) -> Any:
    return pa.py_buffer(np.packbits(~is_null, bitorder="little"))


def _float_array(values: Floats, validity: Any = None) -> Any:
    """Over the same memory, and several times quicker than `pa.array`."""
    return pa.Array.from_buffers(_FLOAT32, values.size, [validity, pa.py_buffer(values.ravel())])


def _vector_array(chunk: Any) -> Any:
    if isinstance(chunk, np.ndarray) and chunk.shape[1]:
        return pa.FixedSizeListArray.from_arrays(_float_array(chunk), chunk.shape[1])
    if isinstance(chunk, np.ndarray):
        return _empty_lists(_FLOAT32, len(chunk), are_null=False)
    values, offsets, present = chunk
    return _list_array(_float_array(values), offsets, _validity(~present))


def _string_array(names: list[str], codes: Any) -> Any:
    text, offsets = map(pa.py_buffer, _core.spell_out(names, codes))
    return pa.Array.from_buffers(_STRINGS, len(codes), [_validity(codes < 0), offsets, text])


def to_table(flat: dict[str, Any]) -> Any:
    rows = len(flat["quality"])
    absent = _empty_lists(_FLOAT32, rows, are_null=True)
    unlabelled = _empty_lists(_STRINGS, rows, are_null=False)
    arrays = {"route": _string_array(*flat["route"])}
    for field in _VECTOR_FIELDS:
        (chunk,) = flat[field]
        arrays[field] = absent if isinstance(chunk, int) else _vector_array(chunk)
    for field in ("quality", "weight"):
        arrays[field] = _float_array(flat[field])
    arrays["reward"] = _float_array(flat["reward"], _validity(np.isnan(flat["reward"])))
    for field in ("context", "tags"):
        arrays[field] = unlabelled
        if flat[field]:
            names, codes, offsets = flat[field]
            arrays[field] = _list_array(_string_array(names, codes), offsets)
    return pa.Table.from_batches(
        [pa.RecordBatch.from_arrays([arrays[field] for field in FIELDS], FIELDS)]
    )
