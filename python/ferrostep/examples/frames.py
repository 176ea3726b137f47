"""Reads other libraries' tables: Arrow's, pandas', Hugging Face's, and any that streams Arrow."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .from_arrow import TableReader
from .load_pyarrow import pa
from .loading import Loading, rows_per_piece
from .selection import Selection
from .to_arrow import numbers

_DATASET_ROWS_AT_ONCE = 4096


def _dataset_batches(dataset: Any) -> Iterator[Any]:
    # Iterating applies any shuffle or selection, which the data set's raw table lacks.
    for table in dataset.with_format("arrow").iter(_DATASET_ROWS_AT_ONCE):
        is_scattered = table.num_columns and table.column(0).num_chunks > 16
        yield from (table.combine_chunks() if is_scattered else table).to_batches()


def _from_datasets(dataset: Any) -> tuple[Any, Iterable[Any]]:
    if isinstance(dataset, dict):
        raise ValueError(f"this holds the splits {list(dataset)}; pass one of them")
    form = getattr(dataset, "format", {})
    if form.get("type") == "custom":
        transform = form["format_kwargs"]["transform"]
        raise ValueError(
            f"this data set has the transform {getattr(transform, '__name__', transform)}, which "
            "its table does not hold; apply it with .map(..., batched=True) in place of "
            "with_transform, or drop it with .with_format(None)"
        )
    if dataset.features is None:
        raise ValueError("this data set does not know its features; give them with .cast(...)")
    return dataset.features.arrow_schema, _dataset_batches(dataset)


def _series_array(series: Any) -> Any:
    items = series.tolist() if series.dtype == object else []
    if set(map(type, items)) == {np.ndarray}:
        # pandas' usual column of arrays of one shape, for which Arrow is slow.
        (shape, dtype), *others = set(map(operator.attrgetter("shape", "dtype"), items))
        if not others and shape and dtype.kind in "biuf" and dtype.isnative:
            return numbers(np.concatenate(items).reshape(len(items), *shape))
    try:
        return pa.array(series)
    except (pa.ArrowException, OverflowError) as error:
        raise ValueError(f"{series.name}: {error}") from None


def _frame_batches(frame: Any, names: list[str]) -> Iterator[Any]:
    columns = {name: frame[name] for name in names}
    first = [it.iloc[0] for it in columns.values() if it.dtype == object and len(it)]
    step = rows_per_piece(sum(8 * len(it) for it in first if isinstance(it, np.ndarray | list)))
    for start in range(0, len(frame), step):
        # Slicing a column takes longer than converting a short one.
        parts = [
            it if step >= len(it) else it.iloc[start : start + step] for it in columns.values()
        ]
        yield from pa.table(list(map(_series_array, parts)), names).to_batches()


def load(loading: Loading, selection: Selection, source: Any) -> None:
    libraries = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    batches: Iterable[Any] | None = None
    if "datasets" in libraries:
        schema, batches = _from_datasets(source)
    elif "pandas" in libraries and hasattr(source, "columns"):
        if levels := [n for n in source.index.names if n in selection.named and n not in source]:
            source = source.reset_index(levels)
        if not all(isinstance(name, str) for name in source.columns):
            source = source.rename(columns=str)
        schema = pa.schema([(name, pa.null()) for name in source.columns])
    elif isinstance(source, pa.Table):
        schema, batches = source.schema, source.to_batches()
    elif hasattr(source, "__arrow_c_stream__"):
        stream = pa.RecordBatchReader.from_stream(source)
        schema, batches = stream.schema, stream
    else:
        raise TypeError(
            f"expected an Arrow, pandas, polars or Hugging Face table, not {type(source).__name__}"
        )
    reader = TableReader(loading, selection, schema)
    # A DuckDB relation has a length too, but only by running its query again.
    if libraries & {"datasets", "pandas", "polars", "pyarrow"} and hasattr(source, "__len__"):
        loading.expect(len(source))
    for batch in _frame_batches(source, reader.names) if batches is None else batches:
        for piece in reader.pieces(batch):
            reader.add(piece)
