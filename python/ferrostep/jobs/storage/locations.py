"""Files and folders behind ``file://`` and ``s3://`` URIs, with one interface."""

import dataclasses
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

from ..._files import replacing
from ..aws.clients import aws_errors, client_for

FILE_SCHEME = "file://"
S3_SCHEME = "s3://"


@dataclasses.dataclass(frozen=True)
class LocalLocation:
    """A file or folder on this machine."""

    path: Path

    @property
    def uri(self) -> str:
        """The absolute URI."""
        return self.path.as_uri()

    def child(self, name: str) -> "LocalLocation":
        """The location of a relative name inside this folder."""
        return LocalLocation(path_inside(self.path, name))

    def contents(self) -> dict[str, "Location"]:
        """Every file below this folder, by relative name."""
        return {name: LocalLocation(path) for name, path in files_below(self.path).items()}

    def matches(self) -> dict[str, "Location"]:
        """The files that a channel with this URI holds: one file, or a folder's contents."""
        return {self.path.name: self} if self.path.is_file() else self.contents()

    def download(self, target: Path) -> None:
        """Copy this file to `target`."""
        shutil.copyfile(self.path, target)

    def upload(self, source: Path) -> None:
        """Replace this file, atomically, by a copy of `source`."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as temporary:
            shutil.copyfile(source, temporary.path)

    def delete(self) -> None:
        """Remove this file if it exists."""
        self.path.unlink(missing_ok=True)


@dataclasses.dataclass(frozen=True)
class S3Location:
    """An object or a key prefix in S3. Its methods mirror those of `LocalLocation`."""

    client: Any
    bucket: str
    key: str

    @property
    def uri(self) -> str:
        """The URI."""
        return f"{S3_SCHEME}{self.bucket}/{self.key}"

    @property
    def _folder(self) -> str:
        return self.key.removesuffix("/") + "/" if self.key else ""

    def child(self, name: str) -> "S3Location":
        """The location of a relative name inside this folder."""
        return dataclasses.replace(self, key=self._folder + name)

    def contents(self) -> dict[str, "Location"]:
        """Every object below this folder, by relative name."""
        return {item.key.removeprefix(self._folder): item for item in self._list(self._folder)}

    def matches(self) -> dict[str, "Location"]:
        """Every object whose key starts with this one: ``train`` also matches ``train2/a``."""
        parent = self.key[: self.key.rfind("/") + 1]
        found: dict[str, Location] = {}
        for item in self._list(self.key):
            base = self._folder if item.key.startswith(self._folder) else parent
            name = item.key.removeprefix(base)
            if found.setdefault(name, item) is not item:
                raise ValueError(f"{found[name].uri} and {item.uri} would both become {name!r}")
        return found

    def download(self, target: Path) -> None:
        """Copy this object to `target`."""
        with aws_errors(self.uri):
            self.client.download_file(self.bucket, self.key, str(target))

    def upload(self, source: Path) -> None:
        """Replace this object by a copy of `source`."""
        # upload_file reopens the path for each part, and would mix two versions of a checkpoint.
        with source.open("rb") as file, aws_errors(self.uri):
            self.client.upload_fileobj(file, self.bucket, self.key)

    def delete(self) -> None:
        """Remove this object if it exists."""
        with aws_errors(self.uri):
            self.client.delete_object(Bucket=self.bucket, Key=self.key)

    def _list(self, prefix: str) -> list["S3Location"]:
        with aws_errors(self.uri):
            paginator = self.client.get_paginator("list_objects_v2")
            return [
                dataclasses.replace(self, key=item["Key"])
                for page in paginator.paginate(Bucket=self.bucket, Prefix=prefix)
                for item in page.get("Contents", [])
                if not item["Key"].endswith("/")  # The console's markers for folders.
            ]


Location: TypeAlias = LocalLocation | S3Location


def locate(uri: str) -> Location:
    """The location that a URI names. ``file://data`` is relative to the working directory."""
    if uri.startswith(FILE_SCHEME):
        path = unquote(uri.removeprefix(FILE_SCHEME))
        if path.startswith("localhost/"):
            path = path.removeprefix("localhost")
        return LocalLocation(Path(path).absolute())
    if uri.startswith(S3_SCHEME):
        bucket, _, key = uri.removeprefix(S3_SCHEME).partition("/")
        return S3Location(client_for("s3"), bucket, key)
    raise ValueError(f"{uri!r} must start with {S3_SCHEME} or {FILE_SCHEME}")


def uris_in(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """The path and URI of every storage location in a request."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from uris_in(item, f"{path}[{index}]")
    elif isinstance(value, Mapping):
        for name, member in value.items():
            where = f"{path}.{name}" if path else name
            if name in ("S3Uri", "S3OutputPath"):
                yield where, member
            elif name != "Environment" and not name.endswith("Parameters"):  # The user's maps.
                yield from uris_in(member, where)


def path_inside(folder: Path, name: str) -> Path:
    """The path of a slash-separated name inside `folder`, which it cannot leave."""
    path = folder.joinpath(*name.split("/"))
    if path == folder or not path.is_relative_to(folder) or ".." in path.relative_to(folder).parts:
        raise ValueError(f"the name {name!r} would lead outside its folder")
    return path


def download_targets(files: Mapping[str, Location], folder: Path) -> dict[Path, Location]:
    """Give each named file its own path inside `folder`, and create the folders on the way."""
    targets: dict[Path, Location] = {}
    for name, location in files.items():
        target = path_inside(folder, name)
        if targets.setdefault(target, location) is not location:
            raise ValueError(f"{targets[target].uri} and {location.uri} would be the same file")
    for parent in {folder, *(target.parent for target in targets)}:
        parent.mkdir(parents=True, exist_ok=True)
    return targets


def files_below(folder: Path) -> dict[str, Path]:
    """Every file below `folder`, if it exists, in order of relative name. Links are followed."""
    if not folder.exists():
        return {}
    return dict(sorted((path.relative_to(folder).as_posix(), path) for path in _walk(folder, ())))


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:
        raise OSError(f"{folder} is a link to a folder that contains it")
    with os.scandir(folder) as scan:
        entries = list(scan)
    for entry in entries:
        if entry.is_dir():
            yield from _walk(Path(entry), (*ancestors, real))
        elif entry.is_file() or entry.is_symlink():  # A broken link must fail, not go missing.
            yield Path(entry)
