"""Finds the files of an input channel and copies each host's share into its folder."""

import json
import random
import stat
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..request.rules import Members, is_sharded
from ..storage.locations import (
    FILE_SCHEME,
    Location,
    S3Location,
    download_targets,
    locate,
)

MAX_MANIFEST_BYTES = 64 << 20
_PARALLEL_DOWNLOADS = 8


def stage_channel(
    channel: Members, folders: Sequence[Path], *, read_only: bool, cancelled: Callable[[], object]
) -> None:
    """Fill one folder for each host, giving up between files once `cancelled()` is true."""
    source = channel["DataSource"]["S3DataSource"]
    location = locate(source["S3Uri"])
    is_manifest = source["S3DataType"] == "ManifestFile"
    files = _manifest_files(location, source["S3Uri"]) if is_manifest else location.matches()
    if not files:
        raise FileNotFoundError(f"channel {channel['ChannelName']}: no files at {location.uri}")
    names = sorted(files)
    if "ShuffleConfig" in channel:
        random.Random(channel["ShuffleConfig"]["Seed"]).shuffle(names)
    targets: dict[Path, Location] = {}
    for rank, folder in enumerate(folders):
        share = names[rank :: len(folders)] if is_sharded(channel) else names
        targets |= download_targets({name: files[name] for name in share}, folder)

    def fetch(target: Path) -> None:
        if not cancelled():
            targets[target].download(target)
            if read_only:
                target.chmod(stat.S_IRUSR)

    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(fetch, targets))


def _manifest_files(manifest: Location, uri: str) -> dict[str, Location]:
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "manifest")
        manifest.download(copy)
        if copy.stat().st_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"{uri}: a manifest may be at most {MAX_MANIFEST_BYTES >> 20} MiB")
        try:
            entries = json.loads(copy.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{uri}: the manifest is not valid JSON: {error}") from None
    match entries:
        case [{"prefix": str(prefix)}, *names] if all(isinstance(name, str) for name in names):
            pass
        case _:
            raise ValueError(f'{uri}: a manifest is a list of {{"prefix": URI}} and then keys')
    if isinstance(manifest, S3Location) and prefix.startswith(FILE_SCHEME):
        raise ValueError(f"{uri}: a manifest in S3 may not name files on this machine")
    base = locate(prefix)
    if isinstance(base, S3Location):  # S3 appends the key to the prefix as text.
        return {name: S3Location(base.client, base.bucket, base.key + name) for name in names}
    return {name: base.child(name) for name in names}
