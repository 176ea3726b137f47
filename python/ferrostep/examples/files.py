"""Reads and writes example files, each by its format."""

import itertools
import json
import os
from pathlib import Path

from .. import _core
from .._files import StrPath
from .folders import partition_of
from .formats import format_of, format_to_write
from .loading import Loading
from .selection import Selection


def _load_json(loading: Loading, selection: Selection, paths: list[Path]) -> set[str]:
    """Returns the keys that any example had."""
    columns, extras = list(selection.columns.items()), list(selection.extras.values())
    keys, total_bytes = set(), sum(path.stat().st_size for path in paths)
    for number, path in enumerate(paths):
        loading.begin(path)
        partition = [(key, json.dumps(value)) for key, value in partition_of(path).items()]
        hint = None if number else total_bytes
        keys |= {*loading.intake.add_json(path, columns, extras, partition, hint)}
    return keys


def _table_format(path: Path) -> str | None:
    kind = format_of(path)
    return kind if kind in ("parquet", "arrow") else None


def load(loading: Loading, selection: Selection, files: list[Path]) -> None:
    keys: set[str] = set()
    for kind, run in itertools.groupby(files, _table_format):
        if kind is None:
            keys |= _load_json(loading, selection, list(run))
            continue
        from . import tables

        (tables.load_parquet if kind == "parquet" else tables.load_arrow)(
            loading, selection, list(run)
        )
        keys |= {*selection.named}
    source = files[0] if len(files) == 1 else f"{files[0]} and {len(files) - 1} more"
    if loading.intake.is_untouched():
        raise ValueError(f"{source}: the file is empty: it holds no examples")
    for name, use in selection.named.items():
        # With no key at all, no example was valid, and that is the fault to report.
        if keys and name not in keys:
            raise ValueError(f"{source}: no example has the key {name!r} for {use}")


def write(examples: _core.Examples, path: StrPath) -> None:
    kind = format_to_write(path)
    if not len(examples):
        raise ValueError("there are no examples to write")
    if kind in ("lines", "array"):
        examples.write_json(path, kind == "array", os.fspath(path).lower().endswith(".gz"))
        return
    from . import write_tables

    write_tables.write(examples, path, kind == "parquet")
