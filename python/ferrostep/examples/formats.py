"""Finds example files, and reads and writes each by the format that its name gives."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from .. import _core
from .._files import StrPath

_FORMATS = {
    ".jsonl": "lines",
    ".ndjson": "lines",
    ".json": "array",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_UNSUPPORTED_PACKING = (".bz2", ".lz4", ".xz", ".zip", ".zst")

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


def read(files: list[Path], columns: Mapping[str, str | None] | None, on_error: str) -> Loaded:
    parts: list[tuple[Path, Loaded]] = []
    for is_table, run in itertools.groupby(
        files, lambda path: _format(path) in ("parquet", "arrow")
    ):
        paths = list(run)
        if is_table:
            from . import tables

            parts += [
                (path, tables.read(path, _format(path) == "parquet", columns, on_error))
                for path in paths
            ]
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
    from . import tables

    tables.write(examples, path, kind == "parquet")
