"""Writes Parquet and Arrow files, piece by piece."""

import io
from typing import Any

import numpy as np

from .. import _core
from .._extras import require
from .._files import StrPath, replacing
from .load_pyarrow import pa
from .loading import PIECE_BYTES, rows_per_piece
from .to_arrow import to_batch, uniform_fields

# A batch whose embeddings need no copy may be far longer than a piece, so that a file that is
# read in place is mostly one matrix. Arrow counts a batch's values in 32 bits.
_MOST_ROWS, _MOST_VALUES = 2**17, 2**30


class _Sink(io.RawIOBase):
    """A replacement as a file for pyarrow. It writes in pieces, between which Ctrl-C is heard."""

    def __init__(self, replacement: _core.Replacement) -> None:
        self._replacement = replacement

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        content = np.frombuffer(data, np.uint8)
        for start in range(0, len(content), PIECE_BYTES):
            self._replacement.append(content[start : start + PIECE_BYTES])
        return len(content)


def parquet_options(schema: Any) -> dict[str, Any]:
    """Vectors neither repeat nor compress, and trying takes most of the time."""
    single = [field.name for field in schema if not pa.types.is_nested(field.type)]
    packed = [name for name in single if name not in ("quality", "reward", "weight")]
    packed += ["context.list.element", "tags.list.element"]
    return {
        "use_dictionary": packed,
        "compression": dict.fromkeys(packed, "snappy"),
        "write_statistics": single,
        "write_page_checksum": True,
    }


def write(examples: _core.Examples, path: StrPath, is_parquet: bool) -> None:
    is_uniform, row_bytes = uniform_fields(examples), examples.row_bytes()
    schema = to_batch(examples.slice(0, 1), is_uniform).schema
    step = rows_per_piece(row_bytes)
    if not is_parquet and examples.is_contiguous():
        rest = rows_per_piece(row_bytes - 4 * examples.width())
        step = max(step, min(rest, _MOST_ROWS, _MOST_VALUES // examples.width()))
    with replacing(path) as temporary, _Sink(temporary) as file:
        if is_parquet:
            parquet = require("pyarrow.parquet", "arrow")
            writer = parquet.ParquetWriter(file, schema, **parquet_options(schema))
        else:
            writer = pa.ipc.new_file(file, schema)
        with writer:
            for start in range(0, len(examples), step):
                # A shared array may have changed, and the file must be one that opens.
                examples.check(start, start + step)
                writer.write_batch(to_batch(examples.slice(start, start + step), is_uniform))
