"""Copies a script's source, from an archive or a folder, into the job's own folder."""

import itertools
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from ..container import DEFAULT_BASE, Layout
from ..request.rules import Members
from ..request.script import channel_named
from ..storage.archives import Limits, unpack
from ..storage.locations import (
    LocalLocation,
    Location,
    as_file,
    download_all,
    download_targets,
    leaves_below,
    locate,
)
from .channels import channel_files

SOURCE_LIMITS = Limits(entries=200_000, size=4 << 30)
CHANNELS_PATH = Layout(Path(DEFAULT_BASE)).data


def fetch_source(request: Members, uri: str, program: str, folder: Path) -> None:
    """Fill `folder` from a URI, or from the path that a channel has in the container.

    A file that `uri` names is an archive, unless it is `program` itself. So is a ``.tar.gz``
    file that is alone in its channel.
    """
    folder.mkdir()
    name = PurePosixPath(uri).name
    if uri.startswith("/"):
        files = _files_in_channel(request, PurePosixPath(uri))
        is_archive = len(files) == 1 and all(key.endswith(".tar.gz") for key in files)
    elif (location := locate(uri)).is_file():
        files, is_archive = {name: location}, name != program
    else:
        files, is_archive = _files_in_folder(location, folder), False
    _check_amount(files, uri)
    if is_archive:
        (archive,) = files.values()
        with as_file(archive) as packed:
            unpack(packed, folder, SOURCE_LIMITS, name=archive.uri)
    else:
        download_all(download_targets(files, folder))


def _files_in_channel(request: Members, path: PurePosixPath) -> Mapping[str, Location]:
    name, *inner = path.relative_to(CHANNELS_PATH).parts or ("",)
    channel = channel_named(request, name)
    if channel is None:
        raise ValueError(f"{path} is in the channel {name!r}, which the request lacks")
    files, wanted = channel_files(channel), "/".join(inner)
    if wanted in files:
        return {path.name: files[wanted]}
    prefix = wanted and f"{wanted}/"
    return {key.removeprefix(prefix): files[key] for key in files if key.startswith(prefix)}


def _files_in_folder(location: Location, copy: Path) -> Mapping[str, Location]:
    """The files to copy. Empty folders are made at once, and the search stops at the limit."""
    if not isinstance(location, LocalLocation):
        return location.contents()
    leaves = dict(itertools.islice(leaves_below(location.path), SOURCE_LIMITS.entries + 1))
    if len(leaves) <= SOURCE_LIMITS.entries:
        for name in [name for name, path in leaves.items() if path.is_dir()]:
            del leaves[name]
            (copy / name).mkdir(parents=True)
    return {name: LocalLocation(path) for name, path in leaves.items()}


def _check_amount(files: Mapping[str, Location], uri: str) -> None:
    if not files:
        raise FileNotFoundError(f"there are no files at {uri}")
    size = sum(file.size() for file in files.values())
    try:
        SOURCE_LIMITS.check(len(files), size)
    except ValueError as error:
        raise ValueError(f"{uri} cannot be copied: {error}") from None
