"""Finds the files of an input channel and copies each host's share into its folder."""

import json
import random
import stat
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ..aws.s3 import S3Location
from ..request.rules import FILE_SCHEME, Members, is_sharded
from ..storage.locations import Location, as_file, download_all, download_targets, locate

MAX_MANIFEST_BYTES = 64 << 20


def channel_files(channel: Members) -> Mapping[str, Location]:
    """The files of a channel, of which there is at least one, by their names in its folder."""
    source = channel["DataSource"]["S3DataSource"]
    location = locate(source["S3Uri"])
    is_manifest = source["S3DataType"] == "ManifestFile"
    files = _manifest_files(location, source["S3Uri"]) if is_manifest else location.matches()
    if not files:
        raise FileNotFoundError(f"channel {channel['ChannelName']}: no files at {location.uri}")
    return files


def stage_channel(
    channel: Members, folders: Sequence[Path], *, read_only: bool, cancelled: Callable[[], object]
) -> None:
    """Fill one folder for each host, giving up between files once `cancelled()` is true."""
    files = channel_files(channel)
    names = sorted(files)
    if "ShuffleConfig" in channel:
        random.Random(channel["ShuffleConfig"]["Seed"]).shuffle(names)
    targets: dict[Path, Location] = {}
    for rank, folder in enumerate(folders):
        share = names[rank :: len(folders)] if is_sharded(channel) else names
        targets |= download_targets({name: files[name] for name in share}, folder)
    download_all(targets, cancelled)
    if read_only and not cancelled():
        for target in targets:
            target.chmod(stat.S_IRUSR)


def _manifest_files(manifest: Location, uri: str) -> dict[str, Location]:
    with as_file(manifest) as copy:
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
