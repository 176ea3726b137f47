"""Reads Parquet and Arrow files, piece by piece."""

import contextlib
import functools
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import _core
from .._extras import require
from .folders import partition_of
from .from_arrow import TableReader
from .load_pyarrow import pa
from .loading import PIECE_BYTES, Loading, rows_per_piece
from .read_ahead import read_ahead
from .selection import Selection

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# Each thread holds a few pieces of Parquet, so these bound the memory that reading needs.
_MOST_THREADS = 4
_PARQUET_PIECE_BYTES = 2**21


@contextlib.contextmanager
def _reading(loading: Loading, path: Path) -> Iterator[None]:
    """Whatever is wrong with the content becomes a `ValueError` that names the file."""
    loading.begin(path)
    try:
        yield
    except (ValueError, TypeError, OSError, pa.ArrowException) as error:
        # pyarrow also raises OSError for bad content, but then with no number.
        is_trouble = isinstance(error, MemoryError) or getattr(error, "errno", None)
        if is_trouble or str(error).startswith(f"{path}: "):
            raise
        raise ValueError(f"{path}: {error}") from None


@contextlib.contextmanager
def _parquet(path: Path, metadata: Any = None) -> Iterator[Any]:
    # An open file, because pyarrow would take a name such as "s3:x" for a URI.
    with pa.OSFile(str(path.absolute())) as source:
        yield require("pyarrow.parquet", "arrow").ParquetFile(
            source,
            metadata=metadata,
            buffer_size=2**20,
            pre_buffer=False,
            page_checksum_verification=True,
        )


def _row_group(path: Path, metadata: Any, number: int, names: list[str]) -> Iterator[Any]:
    group = metadata.row_group(number)
    values = sum(group.column(at).num_values for at in range(group.num_columns))
    # Values that repeat take far less room in the file than once they are read.
    row_bytes = max(group.total_byte_size, 4 * values) / max(group.num_rows, 1)
    with _parquet(path, metadata) as file:
        rows = rows_per_piece(row_bytes, _PARQUET_PIECE_BYTES)
        yield from file.iter_batches(rows, [number], names, use_threads=False)


def load_parquet(loading: Loading, selection: Selection, paths: list[Path]) -> None:
    files, is_small = [], sum(path.stat().st_size for path in paths) < PIECE_BYTES
    for path in paths:
        with _reading(loading, path), _parquet(path) as file:
            # A part with no rows need not even have the columns.
            if file.metadata.num_rows:
                reader = TableReader(loading, selection, file.schema_arrow, partition_of(path))
                files.append((path, file.metadata, reader))
    loading.expect(sum(metadata.num_rows for _, metadata, _ in files))
    # pyarrow gives each column a thread, and nearly all of our bytes are in one.
    groups = (
        functools.partial(_row_group, path, metadata, number, reader.names)
        for path, metadata, reader in files
        for number in range(metadata.num_row_groups)
    )
    threads = 1 if is_small else min(_core.get_num_threads(), _MOST_THREADS)
    with contextlib.closing(read_ahead(groups, threads)) as read:
        for path, metadata, reader in files:
            with _reading(loading, path):
                for _ in range(metadata.num_row_groups):
                    for batch in next(read):
                        reader.add(batch, can_share=False)


def _ipc_batches(file: Any) -> Iterator[Any]:
    is_stream = not hasattr(file, "get_batch")
    yield from file if is_stream else map(file.get_batch, range(file.num_record_batches))


def _load_ipc(loading: Loading, selection: Selection, path: Path, total_bytes: int) -> None:
    with path.open("rb") as opened:
        mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    is_stream, content = mapped[:6] != b"ARROW1", pa.py_buffer(mapped)
    open_file = pa.ipc.open_stream if is_stream else pa.ipc.open_file
    schema = open_file(content).schema
    if is_stream and mapped[-8:] != _END_OF_STREAM:
        raise ValueError("the Arrow stream has no end marker; it may be truncated")
    try:
        reader = TableReader(loading, selection, schema, partition_of(path))
    except ValueError:
        # A part with no rows need not even have the columns.
        if any(map(len, _ipc_batches(open_file(content)))):
            raise
        return
    # pyarrow's threads would each keep the memory of the columns that they unpack.
    file = open_file(content, options=pa.ipc.IpcReadOptions(use_threads=False))

    def forget_pages() -> None:
        # Pages that stay mapped count as the process's memory until the file is closed.
        if loading.storage != "shared" and hasattr(mapped, "madvise"):
            mapped.madvise(mmap.MADV_DONTNEED)

    for batch in _ipc_batches(file):
        if total_bytes and not is_stream:
            loading.expect(len(batch) * file.num_record_batches * total_bytes // len(mapped))
        total_bytes = 0
        # pyarrow trusts a file's offsets unless asked.
        batch.select(reader.names).validate(full=True)
        for piece in reader.pieces(batch):
            forget_pages()
            reader.add(piece)
        # A compressed batch is unpacked whole, and must go before the next one comes.
        is_large, batch, piece = batch.get_total_buffer_size() > 2 * PIECE_BYTES, None, None
        if is_large:
            pa.default_memory_pool().release_unused()


def load_arrow(loading: Loading, selection: Selection, paths: list[Path]) -> None:
    total_bytes = sum(path.stat().st_size for path in paths)
    for number, path in enumerate(paths):
        with _reading(loading, path):
            _load_ipc(loading, selection, path, 0 if number else total_bytes)
