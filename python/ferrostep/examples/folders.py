"""What other tools mean by the folders that they save."""

import json
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, TypeAlias

Partition: TypeAlias = Mapping[str, str | int | None]

_NULL = "__HIVE_DEFAULT_PARTITION__"
# Formats whose folders keep the files of deleted rows, by what gives each away.
_VERSIONED = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}

if TYPE_CHECKING:
    _Path = Path
else:
    # Before Python 3.12, only the platform's own class can be extended.
    _Path = type(Path())


class Part(_Path):
    """A file that has been found, with the values that the names of its folders give its rows."""

    partition: Partition


def partition_of(path: Path) -> Partition:
    return getattr(path, "partition", {})


def _is_int32(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,20}", text)) and -(2**31) <= int(text) < 2**31


def with_partitions(files: list[Path], base: PurePath | None) -> list[Path]:
    """Reads folders named `key=value`, below `base` if there is one, by pyarrow's rules."""
    found = []
    for path in files:
        folders = (path if base is None else path.relative_to(base)).parts[:-1]
        pairs = [map(urllib.parse.unquote, name.split("=", 1)) for name in folders if "=" in name]
        found.append({key: None if value == _NULL else value for key, value in pairs})
    keys = dict.fromkeys(key for values in found for key in values)
    texts = {
        key for values in found for key, text in values.items() if text and not _is_int32(text)
    }
    parts = list(map(Part, files))
    for part, values in zip(parts, found, strict=True):
        given = ((key, values.get(key)) for key in keys)
        part.partition = {key: int(it) if it and key not in texts else it for key, it in given}
    return [*parts]


def refuse_versioned(folder: Path) -> None:
    """Refuse a folder that is the root of a table of which only some files are current."""
    for sign, name in _VERSIONED.items():
        if any(folder.glob(sign)):
            raise ValueError(
                f"{folder}: this is a {name} table, whose folder keeps the files of removed rows; "
                f"read it with {name}'s own library, and pass the table to ExampleSet.from_arrow"
            )


def _listed(description: Path, key: str) -> list[object] | None:
    """The list under `key`, if the file exists and is a JSON object that has one."""
    if not description.is_file():
        return None
    try:
        items = json.loads(description.read_bytes())[key]
    except (ValueError, KeyError, TypeError):
        return None
    return items if isinstance(items, list) else None


def _saved_data_set(folder: Path) -> list[Path] | None:
    """The files of a set that Hugging Face's `save_to_disk` wrote, without its caches."""
    splits = _listed(folder / "dataset_dict.json", "splits")
    if splits is not None and len(splits) > 1:
        raise ValueError(
            f"{folder}: this Hugging Face set has the splits {splits}; "
            f"name one, as in {folder / str(splits[0])}"
        )
    if not (folder / "dataset_info.json").is_file():
        return None
    files = _listed(folder / "state.json", "_data_files")
    if files is None:
        raise ValueError(
            f"{folder}: this is Hugging Face's cache, or a save that did not finish; load the set "
            "with datasets, and pass it to ExampleSet.from_arrow"
        )
    return [folder / Path(file["filename"]).name for file in files if isinstance(file, dict)]


def is_ignored(name: str) -> bool:
    """As for pyarrow and Spark, which keep their unfinished work and their markers so."""
    return name.startswith((".", "_"))


def walk(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files below `folder` that may hold its rows, in order of name."""
    if folder.resolve() in parents:
        raise ValueError(f"{folder}: this link leads back to a folder that holds it")
    refuse_versioned(folder)
    if (saved := _saved_data_set(folder)) is not None:
        yield from saved
        return
    for path in sorted(folder.iterdir()):
        if is_ignored(path.name) or path.name == "dataset_dict.json":
            continue
        if path.is_dir():
            yield from walk(path, (*parents, folder.resolve()))
        else:
            yield path
