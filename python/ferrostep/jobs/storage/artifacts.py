"""Publishes a job's model and other output in SageMaker's layout, and fetches the model back."""

import filecmp
import logging
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from ..request.rules import UNFINISHED, Members
from .archives import pack, unpack
from .locations import (
    LocalLocation,
    Location,
    as_file,
    download_all,
    download_targets,
    leaves_below,
    locate,
)

_ARCHIVE_SUFFIX = ".tar.gz"

logger = logging.getLogger(__name__)


def artifact_location(request: Members, kind: str) -> Location:
    """Where a job's ``model`` or ``output`` goes: an archive, or a folder if uncompressed."""
    config = request["OutputDataConfig"]
    suffix = _ARCHIVE_SUFFIX if _is_compressed(request) else ""
    name = f"{request['TrainingJobName']}/output/{kind}{suffix}"
    return locate(config["S3OutputPath"]).child(name)


def merge_folders(folders: Iterable[Path]) -> dict[str, Path]:
    """Several hosts' files and empty folders, by relative name. The first host wins a clash."""
    merged: dict[str, Path] = {}
    files: set[str] = set()
    subfolders: set[str] = set()
    for folder in folders:
        for name, path in sorted(leaves_below(folder)):
            is_folder = path.is_dir()
            needed = {*map(str, PurePosixPath(name).parents), *([name] if is_folder else [])}
            if name in files and not is_folder:
                clashes = not filecmp.cmp(merged[name], path, shallow=False)
            else:
                clashes = bool(needed & files) or (name in subfolders and not is_folder)
            if clashes:
                logger.warning("hosts wrote different files named %s; keeping the first", name)
                continue
            merged.setdefault(name, path)
            subfolders |= needed
            if not is_folder:
                files.add(name)
    return merged


def publish(request: Members, kind: str, entries: Mapping[str, Path], scratch: Path) -> None:
    """Upload files and empty folders as the job's ``model`` or ``output``."""
    destination = artifact_location(request, kind)
    if not _is_compressed(request):
        _place(entries, destination)
    elif isinstance(destination, LocalLocation):
        with destination.replacement() as packed:
            pack(entries, packed)
    else:
        pack(entries, packed := scratch / f"{kind}{_ARCHIVE_SUFFIX}")
        destination.upload(packed)


def fetch_model(description: Members, folder: str | os.PathLike[str]) -> list[Path]:
    """Unpack a job's model into `folder` and return the paths of its files.

    Files of the same name are replaced, but only once the whole model has arrived. Executable
    files stay executable, and empty folders are kept.

    Args:
        description: from `run_local`, `describe_local`, `describe` or `wait`.
        folder: created if it is missing.

    Raises:
        ValueError: the job has not ended, or its archive is damaged or leads outside `folder`.
        OSError: the job saved no model, or it cannot be reached.
    """
    name, status = description["TrainingJobName"], description["TrainingJobStatus"]
    uri = description.get("ModelArtifacts", {}).get("S3ModelArtifacts")
    if not uri or status in UNFINISHED:
        raise ValueError(f"job {name} is {status} and has no model")
    source, missing = locate(uri), FileNotFoundError(f"job {name} saved no model at {uri}")
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        if _is_compressed(description):
            if not source.is_file():
                raise missing
            with as_file(source) as packed:
                unpack(packed, model, name=source.uri)
        elif isinstance(source, LocalLocation):
            model = source.path
        else:
            download_all(download_targets(source.contents(), model))
        entries = dict(sorted(leaves_below(model)))
        if not entries:
            raise missing
        _place(entries, LocalLocation(Path(folder)))
        return [Path(folder, relative) for relative, path in entries.items() if not path.is_dir()]


def _place(entries: Mapping[str, Path], destination: Location) -> None:
    for name, path in entries.items():
        if path.is_dir():
            destination.child(name).make_folder()
        else:
            destination.child(name).upload(path)


def _is_compressed(job: Members) -> bool:
    return bool(job.get("OutputDataConfig", {}).get("CompressionType", "GZIP") == "GZIP")
