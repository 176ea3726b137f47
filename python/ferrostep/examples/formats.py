"""Finds example files, and tells each one's format by its name."""

import errno
import glob
import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeAlias

from .._files import StrPath
from . import folders

Format: TypeAlias = Literal["lines", "array", "parquet", "arrow"]

_FORMATS: dict[str, Format] = {
    ".jsonl": "lines",
    ".ndjson": "lines",
    ".json": "array",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_UNSUPPORTED_PACKING = (".bz2", ".lz4", ".xz", ".zip", ".zst")


def format_of(path: Path) -> Format | None:
    name = path.name.lower()
    inner, suffix = os.path.splitext(name)
    inner_format = _FORMATS.get(os.path.splitext(inner)[1])
    if inner_format and (
        suffix in _UNSUPPORTED_PACKING or (suffix == ".gz" and inner_format in ("parquet", "arrow"))
    ):
        raise ValueError(f"{path}: {suffix} is not supported on this format; unpack it first")
    return inner_format if suffix == ".gz" else _FORMATS.get(suffix)


def format_to_write(path: StrPath) -> Format:
    kind = format_of(Path(path))
    if kind is None:
        raise ValueError(
            f"{path}: the name must end in {', '.join(_FORMATS)}, or for JSON also .gz"
        )
    return kind


def _is_pattern(text: str) -> bool:
    return glob.escape(text) != text


def _matches(pattern: Path) -> list[Path]:
    """A wildcard passes over what a folder's reader would, unless the pattern spells it out."""
    fixed = len([*itertools.takewhile(lambda part: not _is_pattern(part), pattern.parts)])
    spelled = [part for part in pattern.parts[fixed:] if folders.is_ignored(part)]

    def is_wanted(name: str) -> bool:
        return not folders.is_ignored(name) or any(Path(name).match(it) for it in spelled)

    files: list[Path] = []
    for path in sorted(map(Path, glob.iglob(str(pattern), recursive=True))):
        if all(map(is_wanted, path.parts[fixed:])):
            files += folders.walk(path) if path.is_dir() else [path]
    # `**` matches a folder and then the files in it again.
    return [path for path in dict.fromkeys(files) if format_of(path)]


def _expand(path: Path, allow_none: bool) -> list[Path]:
    """The files of a folder or a pattern."""
    is_folder = path.is_dir()
    files = (
        [file for file in folders.walk(path) if format_of(file)] if is_folder else _matches(path)
    )
    inner = [path] if is_folder else {file.parent for file in files}
    for folder in {above for it in inner for above in (it.resolve(), *it.resolve().parents)}:
        folders.refuse_versioned(folder)
    if not files and not allow_none:
        if is_folder:
            raise ValueError(f"{path}: the folder holds no example file ({', '.join(_FORMATS)})")
        raise FileNotFoundError(errno.ENOENT, "No example file matches", str(path))
    return folders.with_partitions(files, path if is_folder else None)


def find_files(paths: StrPath | Iterable[StrPath], allow_none: bool = False) -> list[Path]:
    """The files named, with each folder or pattern replaced by its example files in order of name.

    The paths remember their partitions' values, so any of them can be read later.
    """
    if isinstance(paths, bytes) or not isinstance(paths, str | os.PathLike | Iterable):
        raise TypeError(f"expected a path or a list of paths, not {type(paths).__name__}")
    files: list[Path] = []
    for name in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if name == "":
            raise ValueError("the path is empty")
        path = name if isinstance(name, Path) else Path(name)
        is_pattern = _is_pattern(str(path)) and not os.path.lexists(path)
        files += _expand(path, allow_none) if is_pattern or path.is_dir() else [path]
    if not files and not allow_none:
        raise ValueError("no files were given")
    # As for pyarrow, files in a list have partitions too, and a file on its own has none.
    named = [at for at, file in enumerate(files) if not isinstance(file, folders.Part)]
    if len(files) > 1:
        parts = folders.with_partitions([files[at] for at in named], None)
        for at, part in zip(named, parts, strict=True):
            files[at] = part
    return files
