"""Files and folders behind ``file://`` and ``s3://`` URIs, with one interface."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote

from ..._files import replacing
from ..aws.clients import client_for
from ..aws.s3 import S3Location
from ..request.rules import FILE_SCHEME, S3_SCHEME

_PARALLEL_DOWNLOADS = 8
_EXECUTABLE = 0o111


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

    def size(self) -> int:
        """The bytes in this file."""
        return self.path.stat().st_size

    def is_file(self) -> bool:
        """Whether this is one file, and not a folder or nothing."""
        return self.path.is_file()

    def contents(self) -> dict[str, "LocalLocation"]:
        """Every file below this folder, by relative name."""
        return {name: LocalLocation(path) for name, path in files_below(self.path).items()}

    def matches(self) -> dict[str, "LocalLocation"]:
        """The files that a channel with this URI holds: one file, or a folder's contents."""
        return {self.path.name: self} if self.path.is_file() else self.contents()

    def download(self, target: Path) -> None:
        """Copy this file to `target`."""
        _copy(self.path, target)

    def upload(self, source: Path) -> None:
        """Replace this file, atomically, by a copy of `source`."""
        with self.replacement() as temporary:
            _copy(source, temporary)

    @contextlib.contextmanager
    def replacement(self) -> Iterator[Path]:
        """A temporary file that takes this one's place if the block succeeds."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as temporary:
            yield temporary.path

    def make_folder(self) -> None:
        """Create this folder if it is missing."""
        self.path.mkdir(parents=True, exist_ok=True)

    def delete(self) -> None:
        """Remove this file if it exists."""
        self.path.unlink(missing_ok=True)


Location: TypeAlias = LocalLocation | S3Location


def locate(uri: str) -> Location:
    """The location that a URI names."""
    if uri.startswith(FILE_SCHEME):
        return LocalLocation(local_path(uri))
    if uri.startswith(S3_SCHEME):
        bucket, _, key = uri.removeprefix(S3_SCHEME).partition("/")
        return S3Location(client_for("s3"), bucket, key)
    raise ValueError(f"{uri!r} must start with {S3_SCHEME} or {FILE_SCHEME}")


def local_path(uri: str) -> Path:
    """The path in a ``file://`` URI. ``file://data`` is relative to the working directory."""
    path = unquote(uri.removeprefix(FILE_SCHEME))
    if path.startswith("localhost/"):
        path = path.removeprefix("localhost")
    return Path(path).absolute()


def path_inside(folder: Path, name: str) -> Path:
    """The path of a slash-separated name inside `folder`, which it cannot leave."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    # Windows would also read a backslash or a drive in a name.
    if not parts or ".." in parts or (os.name == "nt" and ("\\" in name or ":" in name)):
        raise ValueError(f"the name {name!r} would lead outside its folder")
    return folder.joinpath(*parts)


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


def download_all(
    targets: Mapping[Path, Location], cancelled: Callable[[], object] = lambda: False
) -> None:
    """Copy each file to its path, giving up between files once `cancelled()` is true."""

    def fetch(target: Path) -> None:
        if not cancelled():
            targets[target].download(target)

    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(fetch, targets))


@contextlib.contextmanager
def as_file(location: Location) -> Iterator[Path]:
    """A path from which to read one file: its own, or else that of a temporary download."""
    if isinstance(location, LocalLocation):
        yield location.path
        return
    with tempfile.TemporaryDirectory() as scratch:
        location.download(copy := Path(scratch, "download"))
        yield copy


def files_below(folder: Path) -> dict[str, Path]:
    """Every file below `folder`, if it exists, in order of relative name. Links are followed."""
    return {name: path for name, path in sorted(leaves_below(folder)) if not path.is_dir()}


def leaves_below(folder: Path) -> Iterator[tuple[str, Path]]:
    """The relative name and path of every file and every empty folder below `folder`."""
    if folder.exists():
        yield from _walk(folder, "", ())


def _walk(folder: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[tuple[str, Path]]:
    real = folder.resolve()
    if real in ancestors:
        raise OSError(f"{folder} is a link to a folder that contains it")
    with os.scandir(folder) as scan:
        # A broken link must fail, not go missing.
        entries = [item for item in scan if item.is_dir() or item.is_file() or item.is_symlink()]
    if prefix and not entries:
        yield prefix.removesuffix("/"), folder
    for entry in entries:
        if entry.is_dir():
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", (*ancestors, real))
        else:
            yield prefix + entry.name, Path(entry)


def _copy(source: Path, target: Path) -> None:
    """Copy the content, and whether it may be run. Who may read the target does not change."""
    shutil.copyfile(source, target)
    mode = target.stat().st_mode
    runs = source.stat().st_mode & _EXECUTABLE
    if bool(runs) != bool(mode & _EXECUTABLE):
        target.chmod(mode | (mode >> 2 & _EXECUTABLE) if runs else mode & ~_EXECUTABLE)
