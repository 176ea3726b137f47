"""A set that is being read, from whatever source."""

import errno
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Literal, Self, TypeAlias

from .. import _core

Storage: TypeAlias = Literal["auto", "memory", "disk", "shared"]
OnError: TypeAlias = Literal["raise", "skip"]
#: Some rows in the layout that the core reads and writes; see `blank`.
Flat: TypeAlias = dict[str, Any]

#: Sources are read in pieces of about this size, so that none is ever converted whole.
PIECE_BYTES = 2**23
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def blank(rows: int) -> Flat:
    """Rows that have every field left out.

    A vector field is a matrix, or (values, offsets, which rows have one), or the count of rows
    that have none. A number is (values, which are null). A route is (labels, codes), and a list
    (labels, codes, offsets). An extra is (name, type, shape, its bytes as for a vector field).
    """
    vectors = {"embedding": rows, "activations": rows, "attention": rows}
    others = dict.fromkeys(("quality", "reward", "weight", "route", "context", "tags"))
    return {**vectors, **others, "extras": []}


def rows_per_piece(row_bytes: float, piece_bytes: int = PIECE_BYTES) -> int:
    # Each row also has its scalars and offsets.
    return max(int(piece_bytes / (row_bytes + 64)), 1)


class Loading:
    """Takes rows piece by piece. As a context, it says what to do when memory or disk runs out."""

    def __init__(self, storage: Storage, on_error: OnError, extras: Iterable[str]) -> None:
        self.intake = _core.Intake(storage, on_error, list(extras))
        self.storage = storage
        #: The shape of each extra's first row in a table.
        self.shapes: dict[str, list[int]] = {}
        self._prefix, self._row, self._rows, self._expected = "", 0, 0, 0

    def begin(self, source: object) -> None:
        """The rows that follow are those of this file, from its first."""
        self._prefix, self._row = f"{source}: ", 0

    @property
    def row(self) -> int:
        """The number, in its source, of the next row."""
        return self._row

    def expect(self, rows: int) -> None:
        """A hint that this many more rows are coming."""
        self._expected = self._rows + rows

    def add(self, flat: Flat, rows: int, can_share: bool = True) -> None:
        in_place = can_share and self.storage == "shared"
        self.intake.add_table(flat, in_place, self._prefix, self._row)
        self._row, self._rows = self._row + rows, self._rows + rows
        if self._expected > self._rows:
            self.intake.expect_rows(self._expected)
        self._expected = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if error is not None:
            # A traceback that someone keeps must not keep the memory or the file.
            del self.intake
        if isinstance(error, MemoryError):
            remedy = 'storage="disk" keeps the examples in a file'
            if self.storage != "memory":
                remedy = 'even storage="disk" needs more, so raise the limit or read fewer rows'
            raise MemoryError(f"{self._prefix}out of memory ({error}); {remedy}") from None
        if isinstance(error, OSError) and error.errno in _DISK_IS_FULL:
            raise OSError(
                error.errno,
                f"{self._prefix}no room on disk for the examples ({error.strerror}); "
                "set FERROSTEP_TMPDIR to a folder with more room than this one",
                error.filename,
            ) from None
