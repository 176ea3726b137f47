"""What is stored about each local job, and the calls that read it from any process.

A job's folder holds ``job.json``, which only its runner writes, and ``runner.lock``, which the
runner keeps locked. The system releases the lock however the runner ends, so a job that is
unfinished and unlocked has lost its runner.
"""

import contextlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

from ..._files import replacing
from ..container import FAILURE_CHARACTERS
from ..replies import Description, Summary
from ..request.members import redacted
from ..request.rules import UNFINISHED, Members, runtime_limit
from ..request.schema import operation
from .locks import home_folder, try_lock

RECORD_VERSION = 1
_RECORD, _LOCK, _STOP = "job.json", "runner.lock", "stop"
_PRIMARY_STATUS = {
    **{status: status for status in ("Completed", "Failed", "Stopping", "Stopped")},
    "MaxRuntimeExceeded": "Stopped",
}
_TIMES = ("CreationTime", "LastModifiedTime", "TrainingStartTime", "TrainingEndTime")

logger = logging.getLogger(__name__)


class JobRecord:
    """The runner's handle on the record of its job."""

    def __init__(self, folder: Path, request: Members) -> None:
        self.folder = folder
        self.source = folder / "source"
        self._request = redacted(request)
        described = operation("DescribeTrainingJob").output_shape.members
        self.description = {key: value for key, value in self._request.items() if key in described}
        stopping = {"MaxRuntimeInSeconds": runtime_limit(request)}
        self.description |= {
            "TrainingJobArn": local_arn(request["TrainingJobName"]),
            "StoppingCondition": stopping | request.get("StoppingCondition", {}),
            "CreationTime": datetime.now(UTC),
            "SecondaryStatusTransitions": [],
            "FinalMetricDataList": [],
        }

    def stop_requested(self) -> bool:
        """Whether `stop_local` has been called for this job."""
        return (self.folder / _STOP).exists()

    def enter(self, status: str, message: str, level: int = logging.INFO) -> None:
        """Move to a secondary status, log it at `level`, and save the record."""
        logger.log(level, "%s: %s", status, message)
        _transition(self.description, status, message, datetime.now(UTC))
        record = {
            "version": RECORD_VERSION,
            "request": self._request,
            "description": self.description,
        }
        with replacing(self.folder / _RECORD) as temporary:
            temporary.path.write_text(to_json(record), encoding="utf-8")


@contextlib.contextmanager
def claim(request: Members) -> Iterator[JobRecord]:
    """Take a job's name, and mark the job as having a runner while the block runs.

    If the block ends before a record is saved, there was no job, and the name is free again.
    """
    name = request["TrainingJobName"]
    folder = folder_of(name)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(folder / _LOCK, "ab") as lock:
        # A lock file with no name belongs to a runner that has just given up this folder.
        is_ours = try_lock(lock.fileno(), exclusive=True) and os.fstat(lock.fileno()).st_nlink
        if not is_ours or (folder / _RECORD).exists():
            raise ValueError(f"a job named {name} exists; use another name, or delete {folder}")
        record = JobRecord(folder, request)
        shutil.rmtree(record.source, ignore_errors=True)  # Of a runner killed at its very start.
        try:
            yield record
        finally:
            if not (folder / _RECORD).exists():
                shutil.rmtree(record.source, ignore_errors=True)
                with contextlib.suppress(OSError):
                    (folder / _LOCK).unlink()
                    folder.rmdir()


def describe_local(name: str) -> Description:
    """A local job's state, shaped like DescribeTrainingJob's reply, without environment values."""
    folder = folder_of(name)
    if not (folder / _RECORD).exists():
        raise ValueError(
            f"no local job is named {name} in {folder.parent}; for a job on SageMaker,"
            " give the command --sagemaker"
        )
    with open(folder / _LOCK, "ab") as lock:
        has_runner = not try_lock(lock.fileno(), exclusive=False)
    # Read only now: a runner that has let go of the lock has nothing more to write.
    description = _read_description(folder / _RECORD)
    if description["TrainingJobStatus"] in UNFINISHED:
        if not has_runner:
            reason = f"InternalServerError: the runner was killed; its files are in {folder}"
            _transition(description, "Failed", reason, description["LastModifiedTime"])
        elif (folder / _STOP).exists():
            description["TrainingJobStatus"] = "Stopping"
    return cast(Description, description)


def stop_local(name: str) -> None:
    """Ask a local job to stop, and return at once."""
    status = describe_local(name)["TrainingJobStatus"]
    if status not in UNFINISHED:
        raise ValueError(f"job {name} has already ended as {status}")
    (folder_of(name) / _STOP).touch()


def list_local() -> list[Summary]:
    """A summary of each local job, newest first. Unreadable records are skipped with a warning."""
    summaries = []
    for record in _jobs_folder().glob(f"*/{_RECORD}"):
        try:
            description = describe_local(record.parent.name)
        except (ValueError, OSError) as error:
            logger.warning("%s", error)
        else:
            kept = {
                key: value for key, value in description.items() if key in Summary.__annotations__
            }
            summaries.append(cast(Summary, kept))
    return sorted(summaries, key=lambda summary: summary["CreationTime"], reverse=True)


def local_arn(name: str) -> str:
    """The stand-in ARN of a local job."""
    return f"arn:aws:sagemaker:local:000000000000:training-job/{name}"


def to_json(value: object) -> str:
    """JSON for a record or description, with times in ISO 8601."""
    return json.dumps(value, indent=2, default=datetime.isoformat)


def _jobs_folder() -> Path:
    return home_folder() / "jobs"


def folder_of(name: str) -> Path:
    """The folder of a job's record and logs."""
    if not re.fullmatch(r"[a-zA-Z0-9-]{1,63}", name):
        raise ValueError(f"{name!r} is not a job name: use up to 63 letters, digits and hyphens")
    return _jobs_folder() / name


def _transition(description: dict[str, Any], status: str, message: str, now: datetime) -> None:
    primary = _PRIMARY_STATUS.get(status, "InProgress")
    description.update(TrainingJobStatus=primary, SecondaryStatus=status, LastModifiedTime=now)
    transitions = description["SecondaryStatusTransitions"]
    if transitions:
        transitions[-1]["EndTime"] = now
    transitions.append({"Status": status, "StartTime": now, "StatusMessage": message})
    if status == "Downloading":
        description.setdefault("TrainingStartTime", now)
    if status == "Failed":
        description["FailureReason"] = message[:FAILURE_CHARACTERS]
    if primary not in UNFINISHED:
        transitions[-1]["EndTime"] = description["TrainingEndTime"] = now
        elapsed = now - description.get("TrainingStartTime", now)
        description["TrainingTimeInSeconds"] = max(1, round(elapsed.total_seconds()))


def _read_description(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        if record["version"] <= RECORD_VERSION:
            return _with_times(record["description"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
    raise ValueError(
        f"{path} has version {record['version']}, and this ferrostep reads up to"
        f" {RECORD_VERSION}; upgrade ferrostep"
    )


def _with_times(description: dict[str, Any]) -> dict[str, Any]:
    for key in ("TrainingJobName", "TrainingJobStatus", "CreationTime", "LastModifiedTime"):
        if key not in description:
            raise KeyError(key)
    parts = description["SecondaryStatusTransitions"] + description["FinalMetricDataList"]
    for part in (description, *parts):
        for key in (*_TIMES, "StartTime", "EndTime", "Timestamp"):
            if key in part:
                part[key] = datetime.fromisoformat(part[key])
    return description
