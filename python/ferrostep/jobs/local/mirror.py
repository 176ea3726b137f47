"""Keeps a copy of a folder, such as a host's checkpoints, at a storage location."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..storage.locations import Location, download_all, download_targets, files_below

SYNC_INTERVAL_SECONDS = 1.0

logger = logging.getLogger(__name__)


class Mirror:
    """Sends one folder's writes and deletions to `remote`.

    It deletes only files that it has seen in the folder, so that hosts can share a remote.
    """

    def __init__(self, folder: Path, remote: Location, *, deletes: bool = True) -> None:
        self.folder = folder
        self.remote = remote
        self._deletes = deletes
        self._sent: dict[str, tuple[int, int, int]] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def restore(self) -> None:
        """Fill the folder from the remote."""
        targets = download_targets(self.remote.contents(), self.folder)
        download_all(targets)
        for target in targets:
            self._sent[target.relative_to(self.folder).as_posix()] = _version(target)

    def sync(self) -> None:
        """Send what has changed. Deletions go last, so that some checkpoint is always there."""
        files = files_below(self.folder)
        for name, path in files.items():
            version = _version(path)
            if self._sent.get(name) != version:
                self.remote.child(name).upload(path)
                self._sent[name] = version
        for name in self._sent.keys() - files.keys():
            if self._deletes:
                self.remote.child(name).delete()
            del self._sent[name]


@contextlib.contextmanager
def syncing(mirrors: Sequence[Mirror]) -> Iterator[None]:
    """Sync in the background while the block runs. The caller makes the final sync."""
    done = threading.Event()

    def keep_syncing() -> None:
        while not done.wait(SYNC_INTERVAL_SECONDS):
            for mirror in mirrors:
                try:
                    mirror.sync()
                except FileNotFoundError:
                    continue  # Renamed under us; the next round sees its new name.
                except OSError as error:
                    logger.warning("will try again to sync %s: %s", mirror.remote.uri, error)

    thread = threading.Thread(target=keep_syncing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
