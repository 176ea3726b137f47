"""Reads and writes Parquet and Arrow files."""

import io
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from .. import _core
from .._extras import require
from .._files import StrPath, replacing
from .arrow import ColumnNames, choose_columns, pa, to_columns, to_table

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# In parts, so that Ctrl-C is heard and pyarrow's buffers stay small.
_VALUES_AT_ONCE = 2**21
_ROWS_AT_ONCE = 8192
_BYTES_AT_ONCE = 2**23


def _read_parquet(source: Any, columns: ColumnNames | None) -> Any:
    open_file = require("pyarrow.parquet", "arrow").ParquetFile
    file = open_file(source, page_checksum_verification=True)
    names = list(dict.fromkeys(choose_columns(file.schema_arrow.names, columns).values()))
    is_over = threading.Event()

    def read_group(number: int) -> list[Any]:
        own = open_file(source, metadata=file.metadata, page_checksum_verification=True)
        batches = own.iter_batches(_ROWS_AT_ONCE, [number], names, use_threads=False)
        return list(itertools.takewhile(lambda _: not is_over.is_set(), batches))

    if file.num_row_groups < 2:
        parts = list(file.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False))
    else:
        # pyarrow gives each column a thread, and nearly all of our bytes are in one.
        with ThreadPoolExecutor(_core.get_num_threads()) as pool:
            try:
                parts = list(itertools.chain(*pool.map(read_group, range(file.num_row_groups))))
            finally:
                is_over.set()
    return pa.Table.from_batches(parts) if parts else file.read(names)


def _read_arrow(source: Any) -> Any:
    is_stream = source.read_at(6, 0) != b"ARROW1"
    table = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(source).read_all()
    if is_stream and source.read_at(8, max(source.size() - 8, 0)) != _END_OF_STREAM:
        raise ValueError("the Arrow stream has no end marker; it may be truncated")
    # pyarrow trusts a file's offsets unless asked.
    table.validate(full=True)
    return table


def read(
    path: Path, is_parquet: bool, columns: ColumnNames | None, on_error: str
) -> tuple[_core.Examples, int, list[str]]:
    # File trouble surfaces here. pyarrow also raises OSError for bad content.
    path.open("rb").close()
    try:
        # An open file, because pyarrow would take a name such as "s3:x" for a URI.
        source = pa.memory_map(str(path.absolute()))
        table = _read_parquet(source, columns) if is_parquet else _read_arrow(source)
        examples, count, reasons = _core.Examples.from_columns(to_columns(table, columns), on_error)
    except MemoryError:
        raise
    except (ValueError, TypeError, OSError, pa.ArrowException) as error:
        raise ValueError(f"{path}: {error}") from None
    return examples, count, [f"{path}: {reason}" for reason in reasons]


class _Sink(io.RawIOBase):
    """A replacement as a file for pyarrow. It writes in pieces, between which Ctrl-C is heard."""

    def __init__(self, replacement: _core.Replacement) -> None:
        self._replacement = replacement

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        content = np.frombuffer(data, np.uint8)
        for start in range(0, len(content), _BYTES_AT_ONCE):
            self._replacement.append(content[start : start + _BYTES_AT_ONCE])
        return len(content)


def _parquet_writer(file: Any, schema: Any) -> Any:
    # Embeddings neither repeat nor compress, and trying takes most of the time.
    texts = ["route", "context.list.element", "tags.list.element"]
    return require("pyarrow.parquet", "arrow").ParquetWriter(
        file,
        schema,
        use_dictionary=texts,
        compression=dict.fromkeys(texts, "snappy"),
        write_statistics=["quality", "reward", "weight", "route"],
        write_page_checksum=True,
    )


def write(examples: _core.Examples, path: StrPath, is_parquet: bool) -> None:
    flat = examples.to_columns()
    # A borrowed array may have changed, and the file must be one that opens.
    _core.Examples.from_columns(flat, "raise")
    table = to_table(flat)
    with replacing(path) as temporary, _Sink(temporary) as file:
        if is_parquet:
            rows, writer = max(_VALUES_AT_ONCE // (examples.width() + 8), 1), _parquet_writer
        else:
            # One batch, so that the mapped embeddings are one matrix.
            rows, writer = None, pa.ipc.new_file
        with writer(file, table.schema) as out:
            out.write_table(table, rows)
