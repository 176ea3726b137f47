"""Finds example files, and reads and writes each by the format that its name gives."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from . import _core
from ._extras import require
from ._files import StrPath, replacing

_FORMATS = {
    ".jsonl": "lines",
    ".ndjson": "lines",
    ".json": "array",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_UNSUPPORTED_PACKING = (".bz2", ".lz4", ".xz", ".zip", ".zst")
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_ROWS_AT_ONCE = 8192

Loaded = tuple[_core.Examples, int, list[str]]


def _format(path: Path) -> str | None:
    name = path.name.lower()
    inner, suffix = os.path.splitext(name)
    inner_format = _FORMATS.get(os.path.splitext(inner)[1])
    if inner_format and (
        suffix in _UNSUPPORTED_PACKING or (suffix == ".gz" and inner_format in ("parquet", "arrow"))
    ):
        raise ValueError(f"{path}: {suffix} is not supported on this format; unpack it first")
    return inner_format if suffix == ".gz" else _FORMATS.get(suffix)


def _walk(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in parents:
        raise ValueError(f"{folder}: this link leads back to a folder that holds it")
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir():
            yield from _walk(path, (*parents, folder.resolve()))
        elif _format(path):
            yield path


def find_files(paths: StrPath | Iterable[StrPath], allow_none: bool = False) -> list[Path]:
    """The files named, with each folder replaced by its example files in order of name."""
    if isinstance(paths, bytes) or not isinstance(paths, str | os.PathLike | Iterable):
        raise TypeError(f"expected a path or a list of paths, not {type(paths).__name__}")
    files = []
    for name in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if name == "":
            raise ValueError("the path is empty")
        found = list(_walk(Path(name))) if Path(name).is_dir() else [Path(name)]
        if not found and not allow_none:
            raise ValueError(f"{name}: the folder holds no example file ({', '.join(_FORMATS)})")
        files += found
    if not files and not allow_none:
        raise ValueError("no files were given")
    return files


def _read_table(path: Path, columns: Mapping[str, str | None] | None) -> Any:
    from ._arrow import choose_columns, pa

    # An open file, because pyarrow would take a name such as "s3:x" for a URI.
    source = pa.memory_map(str(path.absolute()))
    if _format(path) == "parquet":
        file = require("pyarrow.parquet", "arrow").ParquetFile(
            source, page_checksum_verification=True
        )
        names = list(dict.fromkeys(choose_columns(file.schema_arrow.names, columns).values()))
        # In parts, so that Ctrl-C is heard and pyarrow's buffers stay small.
        parts = list(file.iter_batches(_ROWS_AT_ONCE, columns=names))
        return pa.Table.from_batches(parts) if parts else file.read(names)
    is_stream = source.read_at(6, 0) != b"ARROW1"
    table = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(source).read_all()
    if is_stream and source.read_at(8, max(source.size() - 8, 0)) != _END_OF_STREAM:
        raise ValueError("the Arrow stream has no end marker; it may be truncated")
    # pyarrow trusts a file's offsets unless asked.
    table.validate(full=True)
    return table


def _load_table(path: Path, columns: Mapping[str, str | None] | None, on_error: str) -> Loaded:
    from ._arrow import pa, to_columns

    # File trouble surfaces here. pyarrow also raises OSError for bad content.
    path.open("rb").close()
    try:
        flat = to_columns(_read_table(path, columns), columns)
        examples, count, reasons = _core.Examples.from_columns(flat, on_error)
    except MemoryError:
        raise
    except (ValueError, TypeError, OSError, pa.ArrowException) as error:
        raise ValueError(f"{path}: {error}") from None
    return examples, count, [f"{path}: {reason}" for reason in reasons]


def read(files: list[Path], columns: Mapping[str, str | None] | None, on_error: str) -> Loaded:
    parts: list[tuple[Path, Loaded]] = []
    for is_table, run in itertools.groupby(
        files, lambda path: _format(path) in ("parquet", "arrow")
    ):
        paths = list(run)
        if is_table:
            parts += [(path, _load_table(path, columns, on_error)) for path in paths]
        elif columns:
            raise ValueError(f"{paths[0]}: columns= applies only to Parquet and Arrow files")
        else:
            parts.append((paths[0], _core.Examples.read_json(paths, on_error)))
    expected = parts[0][1][0].width()
    for path, (examples, _, _) in parts:
        if examples.width() != expected:
            raise ValueError(
                f"{path}: embedding has {examples.width()} values, but earlier ones have {expected}"
            )
    sets, counts, reasons = zip(*(loaded for _, loaded in parts), strict=True)
    return _core.Examples.concat(list(sets)), sum(counts), list(itertools.chain(*reasons))


def format_to_write(path: StrPath) -> str:
    kind = _format(Path(path))
    if kind is None:
        raise ValueError(
            f"{path}: the name must end in {', '.join(_FORMATS)}, or for JSON also .gz"
        )
    return kind


def write(examples: _core.Examples, path: StrPath) -> None:
    kind = format_to_write(path)
    if kind in ("lines", "array"):
        examples.write_json(path, kind == "array", os.fspath(path).lower().endswith(".gz"))
        return
    from ._arrow import pa, to_table

    flat = examples.to_columns()
    # A borrowed array may have changed, and the file must be one that opens.
    _core.Examples.from_columns(flat, "raise")
    table = to_table(flat)
    with replacing(path) as temporary, pa.OSFile(str(temporary.absolute()), "wb") as file:
        if kind == "arrow":
            with pa.ipc.new_file(file, table.schema) as writer:
                writer.write_table(table)
            return
        # Embeddings neither repeat nor compress, and trying takes most of the time.
        texts = ["route", "context.list.element", "tags.list.element"]
        with require("pyarrow.parquet", "arrow").ParquetWriter(
            file,
            table.schema,
            use_dictionary=texts,
            compression=dict.fromkeys(texts, "snappy"),
            write_statistics=["quality", "reward", "weight", "route"],
            write_page_checksum=True,
        ) as writer:
            for part in table.to_batches(_ROWS_AT_ONCE):
                writer.write_batch(part)
