"""Helpers that the job tests share."""

import io
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from urllib.parse import unquote

import psutil

from ferrostep.jobs import describe_local

ROLE = "arn:aws:iam::123456789012:role/training"
SAMPLES = Path(__file__).parent / "samples"
FERROSTEP = [sys.executable, "-m", "ferrostep"]


def channel(name, uri, data_type="S3Prefix", distribution="FullyReplicated", **members):
    source = {"S3DataType": data_type, "S3Uri": uri, "S3DataDistributionType": distribution}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}, **members}


def archived(description, kind="model"):
    """The files in one of a local job's archives."""
    model = Path(unquote(description["ModelArtifacts"]["S3ModelArtifacts"].removeprefix("file://")))
    with tarfile.open(model.with_name(f"{kind}.tar.gz")) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def member(name, content=b"", **attributes):
    """An entry for `write_archive`."""
    header = tarfile.TarInfo(name)
    for key, value in {"size": len(content), **attributes}.items():
        setattr(header, key, value)
    return header, io.BytesIO(content)


def write_archive(path, *members):
    with tarfile.open(path, "w:gz") as archive:
        for header, content in members:
            archive.addfile(header, io.BytesIO(content.getvalue()))
    return path


def statuses(description):
    return [step["Status"] for step in description["SecondaryStatusTransitions"]]


def eventually(condition):
    """Poll for a true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + 90
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.02)
    return value


def host_pids(name):
    """The process of each host of a job that is training, from its status message."""
    message = describe_local(name)["SecondaryStatusTransitions"][-1]["StatusMessage"]
    return [int(part.split()[-1]) for part in message.split(", ") if " is process " in part]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def ferrostep_job(*arguments):
    return subprocess.run([*FERROSTEP, "job", *map(str, arguments)], capture_output=True, text=True)
