"""Writes tar archives, and unpacks them so that nothing leaves the folder or fills the disk."""

import gzip
import lzma
import os
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .locations import path_inside

_BUFFER_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 16
# Float32 weights shrink by about 7%, and deflating them takes many times longer than storing them.
_WORTHWHILE_RATIO = 0.85
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)


class Limits(NamedTuple):
    """The most that an archive or folder may hold."""

    entries: int
    size: int

    def check(self, entries: int, size: int) -> None:
        """Raise ValueError if a count of entries or of bytes is past the limit."""
        if entries > self.entries:
            raise ValueError(f"it holds more than the limit of {self.entries:,} files and folders")
        if size > self.size:
            raise ValueError(f"it holds more than the size limit of {self.size / 2**30:g} GiB")


MODEL_LIMITS = Limits(entries=1_000_000, size=4 << 40)


def pack(entries: Mapping[str, Path], packed: Path) -> None:
    """Write files and empty folders, by name, as a gzipped tar archive. Links are followed."""
    files = [path for path in entries.values() if path.is_file()]
    level = 1 if not files or _compresses(max(files, key=os.path.getsize)) else 0
    with (
        packed.open("wb") as file,
        # Without a name, gzip's header does not record that of a temporary file.
        tarfile.open("", "w:gz", file, compresslevel=level, dereference=True) as archive,
    ):
        archive.copybufsize = _BUFFER_BYTES  # type: ignore[attr-defined]
        for name, path in entries.items():
            archive.add(path, name, recursive=False)


def _compresses(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(path.stat().st_size // 2)
        sample = file.read(_SAMPLE_BYTES)
    return len(sample) < _SAMPLE_BYTES or (
        len(zlib.compress(sample, 1)) < _WORTHWHILE_RATIO * _SAMPLE_BYTES
    )


def unpack(
    packed: Path, folder: Path, limits: Limits = MODEL_LIMITS, *, name: str | None = None
) -> None:
    """Unpack a tar archive into `folder`, which must be new or empty.

    Raises:
        ValueError: the archive is damaged or past `limits`, or a member is a device or leads
            outside `folder`. The message calls the archive `name`, and `folder` is removed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty")
    try:
        if not tarfile.is_tarfile(packed):
            raise ValueError("it is not a tar archive, such as a .tar.gz file")
        with tarfile.open(packed) as archive:
            _extract(archive, folder.resolve(), limits)
            # gzip compares its checksum only at the very end, where tarfile does not go.
            while archive.fileobj.read(_BUFFER_BYTES):
                pass
    except (ValueError, FileExistsError, IsADirectoryError, NotADirectoryError, *_DAMAGE) as error:
        shutil.rmtree(folder)
        raise ValueError(f"{name or packed} cannot be unpacked: {error}") from error


def _extract(archive: tarfile.TarFile, folder: Path, limits: Limits) -> None:
    """tarfile's own filter is missing before Python 3.11.4, and limits no size."""
    room, size = shutil.disk_usage(folder).free, 0
    links: dict[Path, tarfile.TarInfo] = {}
    last_made = folder
    for count, member in enumerate(archive, 1):
        is_top = member.isdir() and not member.name.strip("./") and ".." not in member.name
        target = folder if is_top else path_inside(folder, member.name)
        original = _original_of(member, folder) if member.islnk() else None
        size += original.stat().st_size if original else max(member.size, 0)
        limits.check(count, size)
        if size > room:
            raise ValueError(f"it holds more than the {room >> 20:,} MiB that the disk has free")
        if (needed := target if member.isdir() else target.parent) != last_made:
            needed.mkdir(parents=True, exist_ok=True)
            last_made = needed
        if member.issym():
            links[target] = member
        elif original:
            if original != target:
                shutil.copy2(original, target)
        elif member.isfile():
            _write(archive, member, target)
        elif not member.isdir():
            raise ValueError(f"{member.name!r} is not a file, a folder or a link")
    # Links come last, so that nothing is ever written through one.
    for target, member in links.items():
        target.symlink_to(member.linkname)
    for target, member in links.items():
        written = posixpath.join(target.parent.relative_to(folder).as_posix(), member.linkname)
        climbs_out = posixpath.normpath(written).partition("/")[0] in ("", "..")
        if climbs_out or not Path(os.path.realpath(target)).is_relative_to(folder):
            raise ValueError(f"the link {member.name!r} would lead outside its folder")


def _original_of(hard_link: tarfile.TarInfo, folder: Path) -> Path:
    original = path_inside(folder, hard_link.linkname)
    if not original.is_file():
        raise ValueError(f"the link {hard_link.name!r} names no file in the archive")
    return original


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, target: Path) -> None:
    content = archive.extractfile(member)
    assert content is not None
    with target.open("wb") as file:
        shutil.copyfileobj(content, file, _BUFFER_BYTES)
    target.chmod(member.mode & 0o755 | 0o600)
