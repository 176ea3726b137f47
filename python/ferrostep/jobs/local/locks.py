"""Locks that keep two jobs apart. The system releases them however a runner ends."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..container import CHECKPOINTS
from ..request.rules import FILE_SCHEME, Members
from ..storage.locations import local_path


def home_folder() -> Path:
    """Where this user's jobs are recorded."""
    if home := os.environ.get("FERROSTEP_HOME"):
        return Path(home).absolute()
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "ferrostep").absolute()


def try_lock(descriptor: int, *, exclusive: bool) -> bool:
    """Lock an open file or folder until it is closed, unless another holds it."""
    import fcntl  # Unix only, and not needed to submit a job.

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def holding_checkpoints(request: Members) -> Iterator[None]:
    """Keep other local jobs from this job's checkpoints, or raise ValueError if one has them."""
    with contextlib.ExitStack() as held:
        if CHECKPOINTS.member in request:
            uri = CHECKPOINTS.uri(request)
            if not all(_hold(folder, held) for folder in _folders_to_lock(uri)):
                raise ValueError(
                    f"CheckpointConfig.S3Uri: another job is running with its checkpoints in {uri};"
                    " wait for it, stop it, or use another location"
                )
        yield


def _folders_to_lock(uri: str) -> list[Path]:
    """A stand-in under our home, since S3 has no locks, and a local folder itself."""
    own = [local_path(uri).resolve()] if uri.startswith(FILE_SCHEME) else []
    name = os.fsencode(own[0] if own else uri.rstrip("/"))
    return [home_folder() / "checkpoint-locks" / hashlib.sha256(name).hexdigest(), *own]


def _hold(folder: Path, held: contextlib.ExitStack) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    held.callback(os.close, descriptor)
    try:
        return try_lock(descriptor, exclusive=True)
    except OSError:  # Some network file systems cannot lock a folder.
        return True
