"""Publishes a job's model and other output in SageMaker's layout, and fetches the model back."""

import filecmp
import logging
import os
import tarfile
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..request.rules import UNFINISHED, Members
from .locations import (
    LocalLocation,
    Location,
    download_targets,
    files_below,
    locate,
)

_ARCHIVE_SUFFIX = ".tar.gz"
_GZIP_LEVEL = 1  # Weights hardly compress, so a higher level only costs time.

logger = logging.getLogger(__name__)


def artifact_location(request: Members, kind: str) -> Location:
    """Where a job's ``model`` or ``output`` goes: an archive, or a folder if uncompressed."""
    config = request["OutputDataConfig"]
    suffix = _ARCHIVE_SUFFIX if _is_compressed(request) else ""
    name = f"{request['TrainingJobName']}/output/{kind}{suffix}"
    return locate(config["S3OutputPath"]).child(name)


def merge_folders(folders: Iterable[Path]) -> dict[str, Path]:
    """The files of several hosts by relative name. On a clash the first host's file is kept."""
    merged: dict[str, Path] = {}
    for folder in folders:
        for name, path in files_below(folder).items():
            kept = merged.setdefault(name, path)
            if kept != path and not filecmp.cmp(kept, path, shallow=False):
                logger.warning("hosts wrote different files named %s; keeping the first", name)
    return merged


def publish(request: Members, kind: str, files: Mapping[str, Path], scratch: Path) -> None:
    """Upload `files` as the job's ``model`` or ``output``."""
    destination = artifact_location(request, kind)
    if not _is_compressed(request):
        for name, path in files.items():
            destination.child(name).upload(path)
        return
    packed = scratch / f"{kind}{_ARCHIVE_SUFFIX}"
    with tarfile.open(packed, "w:gz", compresslevel=_GZIP_LEVEL, dereference=True) as archive:
        for name, path in files.items():
            archive.add(path, name)
    destination.upload(packed)


def fetch_model(description: Members, folder: str | os.PathLike[str]) -> list[Path]:
    """Unpack a job's model into `folder` and return the paths of its files.

    `description` comes from a local run or from SageMaker. Files of the same name are replaced,
    but only once the whole model has arrived.
    """
    name, status = description["TrainingJobName"], description["TrainingJobStatus"]
    uri = description.get("ModelArtifacts", {}).get("S3ModelArtifacts")
    if not uri or status in UNFINISHED:
        raise ValueError(f"job {name} is {status} and has no model")
    with tempfile.TemporaryDirectory() as scratch:
        unpacked = Path(scratch, "model")
        if _is_compressed(description):
            _unpack(locate(uri), unpacked)
        else:
            for target, source in download_targets(locate(uri).contents(), unpacked).items():
                source.download(target)
        files = files_below(unpacked)
        if not files:
            raise FileNotFoundError(f"job {name} saved no model at {uri}")
        destination = LocalLocation(Path(folder))
        for relative, path in files.items():
            destination.child(relative).upload(path)
    return [Path(folder, relative) for relative in files]


def _unpack(source: Location, folder: Path) -> None:
    packed = folder.with_suffix(_ARCHIVE_SUFFIX)
    source.download(packed)
    try:
        with tarfile.open(packed) as archive:
            archive.extractall(folder, filter="data")
    except (tarfile.TarError, EOFError) as error:
        raise ValueError(f"{source.uri} cannot be unpacked: {error}") from error


def _is_compressed(job: Members) -> bool:
    return bool(job.get("OutputDataConfig", {}).get("CompressionType", "GZIP") == "GZIP")
