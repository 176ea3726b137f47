"""Turns Arrow's arrays into the flat columns that the core reads."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._arrays import Floats, as_float32
from .load_pyarrow import pa
from .loading import Loading, blank, rows_per_piece
from .selection import VECTOR_FIELDS, Selection

#: A field's metadata holds NumPy's name under this key, for a type that Arrow lacks.
DTYPE_KEY = b"numpy.dtype"
_STRINGS = pa.large_string()
_TEXT_TYPES = (_STRINGS, pa.string(), pa.string_view())


def _bits(buffer: Any, array: Any) -> Any:
    bits = np.unpackbits(
        np.frombuffer(buffer, np.uint8, offset=array.offset // 8),
        count=array.offset % 8 + len(array),
        bitorder="little",
    )
    return bits[array.offset % 8 :].view(bool)


def _is_present(array: Any) -> Any:
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    return _bits(array.buffers()[0], array)


def _values(array: Any, dtype: Any = None) -> Any:
    """Over the same memory, with anything where there is a null.

    pyarrow's own conversions import pandas, which takes long and can swallow a Ctrl-C.
    """
    if pa.types.is_boolean(array.type):
        return _bits(array.buffers()[1], array) if len(array) else np.empty(0, bool)
    kind, size = str(array.type), array.type.byte_width
    dtype = np.dtype(dtype or (kind if "int" in kind else f"f{size}"))
    if not len(array):
        return np.empty(0, dtype)
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * size)
    return values if values.flags.aligned else values.copy()


def _filled(array: Any, missing: float) -> Any:
    values = _values(array)
    return np.where(_is_present(array), values, missing) if array.null_count else values


def _plain(array: Any) -> Any:
    """Without an extension's or a dictionary's wrapping."""
    array = getattr(array, "storage", array)
    if not pa.types.is_dictionary(array.type):
        return array
    is_text = array.type.value_type in _TEXT_TYPES
    return (array.dictionary.cast(_STRINGS) if is_text else array.dictionary).take(array.indices)


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))


def _is_list(array: Any) -> bool:
    return hasattr(array, "value_lengths") and not pa.types.is_map(array.type)


def _floats(field: str, array: Any) -> Floats:
    """A null becomes NaN."""
    if not _is_number(array.type):
        tests = (pa.types.is_decimal, pa.types.is_null, pa.types.is_boolean)
        if not any(test(array.type) for test in tests):
            raise TypeError(f"{field} must hold numbers, not {array.type}")
        array = array.cast(pa.float64())
    return as_float32(field, _filled(array, np.nan))


def _lists(field: str, array: Any) -> tuple[Any, Any]:
    """The values and offsets of any kind of list array. A null list is empty."""
    if not _is_list(array):
        raise TypeError(f"{field} must hold lists, not {array.type}")
    offsets = np.zeros(len(array) + 1, np.int64)
    np.cumsum(_filled(array.value_lengths(), 0), out=offsets[1:])
    return _plain(array.flatten()), offsets


def _vectors(field: str, array: Any) -> Any:
    if pa.types.is_fixed_size_list(array.type) and not array.null_count:
        rows, width = len(array), array.type.list_size
        values = array.values.slice(array.offset * width, rows * width)
        return _floats(field, values).reshape(rows, width)
    values, offsets = _lists(field, array)
    return _floats(field, values), offsets, _is_present(array)


def _coded(field: str, array: Any, classes: list[str] | None) -> tuple[list[Any], Any]:
    """The distinct labels, and each item's position among them. The core says what each means."""
    if pa.types.is_decimal(array.type) or array.type == pa.float16():
        array = array.cast(pa.float64())
    elif array.type in (pa.null(), pa.string_view()):
        array = array.cast(_STRINGS)
    elif array.type not in _TEXT_TYPES and not _is_number(array.type):
        raise TypeError(f"{field} must hold strings or whole numbers, not {array.type}")
    encoded = array.dictionary_encode()
    labels = encoded.dictionary.to_pylist()
    if classes is not None and pa.types.is_integer(array.type):
        if unknown := [label for label in labels if not -1 <= label < len(classes)]:
            raise ValueError(f"{field} holds class {unknown[0]}, but there are {len(classes)}")
        labels = [None if label == -1 else classes[label] for label in labels]
    return labels, _filled(encoded.indices, -1)


def _text(array: Any) -> Any:
    array = array.cast(_STRINGS)
    _, offsets, content = array.buffers()
    offsets = np.array(np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset))
    content = np.frombuffer(content or b"", np.uint8)[offsets[0] : offsets[-1]]
    return content, offsets - offsets[0], _is_present(array)


def _extra(name: str, given: Any, dtype: str | None, loading: Loading) -> tuple[Any, ...]:
    array = _plain(given)
    if array.type in _TEXT_TYPES:
        return name, "text", (), _text(array)
    present, offsets = _is_present(array), np.arange(len(array) + 1)
    shape: list[int] = []
    if not present.any() and not _is_number(array.type):
        return name, None, (), len(array)
    while _is_list(array):
        array, inner = _lists(name, array)
        lengths = np.diff(inner)
        if not shape:
            # The core refuses or skips a row of another length.
            shape = loading.shapes.setdefault(name, [int(lengths[present][0])])[:1]
        else:
            shape.append(int(lengths[0]) if len(lengths) else 0)
            if (odd := lengths != shape[-1]).any():
                row = loading.row + np.searchsorted(offsets, odd.argmax(), "right") - 1
                raise ValueError(f"row {row}: {name} has inner lists of different lengths")
        offsets = inner[offsets]
    if isinstance(given.type, pa.FixedShapeTensorType):
        if (order := given.type.permutation or []) != sorted(order):
            raise TypeError(f"{name} holds tensors with permuted axes; make them contiguous first")
        shape = given.type.shape
    if pa.types.is_decimal(array.type) or pa.types.is_null(array.type):
        array = array.cast(pa.float64() if getattr(array.type, "scale", 1) > 0 else pa.int64())
    if dtype is not None and pa.types.is_fixed_size_binary(array.type):
        values = _values(array, f"V{array.type.byte_width}")
    elif _is_number(array.type) or pa.types.is_boolean(array.type):
        values = _filled(array, np.nan) if pa.types.is_floating(array.type) else _values(array)
        dtype = values.dtype.name
    else:
        raise TypeError(f"{name} must hold text, or numbers of one shape, not {given.type}")
    if array.null_count and not pa.types.is_floating(array.type):
        present = present & (np.diff(np.append(0, np.cumsum(~_is_present(array)))[offsets]) == 0)
    return name, dtype, shape, (values.view(np.uint8), offsets * values.itemsize, present)


def _size(array: Any) -> int:
    """In bytes. Before version 24, pyarrow knows only the whole buffers of a view type."""
    return int(array.get_total_buffer_size() if "_view" in str(array.type) else array.nbytes)


def _class_names(schema: Any) -> dict[str, list[str]]:
    """The names behind each column of Hugging Face's `ClassLabel`, or of lists of them."""
    description = (schema.metadata or {}).get(b"huggingface", "{}")
    features = json.loads(description).get("info", {}).get("features") or {}
    classes = {}
    for name, feature in features.items():
        item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(item, dict) and item.get("_type") == "ClassLabel":
            classes[name] = item["names"]
    return classes


class TableReader:
    """Adds the rows of one table or file."""

    def __init__(
        self,
        loading: Loading,
        selection: Selection,
        schema: Any,
        constants: Mapping[str, Any] | None = None,
    ) -> None:
        """`constants` are values that every row has, for columns that the schema lacks."""
        constants = {key: it for key, it in (constants or {}).items() if key not in schema.names}
        chosen = selection.choose([*schema.names, *constants])
        #: The schema's columns that are read.
        self.names = [name for name in chosen if name not in constants]
        self._constants = {key: value for key, value in constants.items() if key in chosen}
        self._loading, self._selection, self._classes = loading, selection, _class_names(schema)
        self._dtypes = {
            field.name: field.metadata[DTYPE_KEY].decode()
            for field in schema
            if DTYPE_KEY in (field.metadata or {})
        }

    def pieces(self, batch: Any) -> Iterator[Any]:
        """The columns that are read, in runs of rows that are small enough to convert at once."""
        batch, rows = batch.select(self.names), len(batch)
        step = max(rows, 1)
        if self._loading.storage != "shared" and rows:
            row_bytes = sum(map(_size, batch.columns)) / rows
            step = math.ceil(rows / math.ceil(rows / rows_per_piece(row_bytes)))
        return (batch.slice(start, step) for start in range(0, rows, step))

    def add(self, piece: Any, can_share: bool = True) -> None:
        rows, arrays = len(piece), dict(zip(piece.schema.names, piece.columns, strict=True))
        for key, value in self._constants.items():
            kind = pa.int32() if isinstance(value, int) else None
            arrays[key] = pa.repeat(pa.scalar(value, kind), rows)
        flat = blank(rows)
        for field, name in self._selection.fields.items():
            if name not in arrays:
                continue
            array, classes = _plain(arrays[name]), self._classes.get(name)
            if array.null_count == rows and field != "quality":
                continue
            if field in VECTOR_FIELDS:
                flat[field] = _vectors(field, array)
            elif field in ("quality", "reward", "weight"):
                is_null = ~_is_present(array) if array.null_count else None
                flat[field] = _floats(field, array), is_null
            elif field == "route":
                flat[field] = _coded(field, array, classes)
            elif not (hasattr(array, "values") and len(array.values) == 0):
                labels, offsets = _lists(field, array)
                flat[field] = *_coded(field, labels, classes), offsets
        flat["extras"] = [
            _extra(extra, arrays[name], self._dtypes.get(name), self._loading)
            for extra, name in self._selection.extras.items()
        ]
        self._loading.add(flat, rows, can_share)
