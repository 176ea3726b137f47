"""Runs a training job on Amazon SageMaker, through boto3.

Each function takes an optional boto3 SageMaker `client`; without one, boto3's default session
supplies the credentials and region. AWS's errors are raised as OSError.
"""

import logging
import posixpath
import time
from collections.abc import Iterator
from typing import Any

from ..container import DEFAULT_BASE, SYNCED_FOLDERS
from ..image import trainer_faults, uses_trainer
from ..request.members import REDACTED, CreateTrainingJobRequest, members_of, redacted
from ..request.rules import FILE_SCHEME, UNFINISHED, Members, uris_in
from ..request.schema import RequestError
from .clients import aws_errors, client_for

logger = logging.getLogger(__name__)


class JobNotCompletedError(RuntimeError):
    """A job ended in another state than Completed. `description` says how."""

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__(description)
        self.description = description

    def __str__(self) -> str:
        job = self.description
        reason = job.get("FailureReason") or job["SecondaryStatus"]
        return f"job {job['TrainingJobName']} ended as {job['TrainingJobStatus']}: {reason}"


def submit(request: CreateTrainingJobRequest, *, client: Any = None) -> str:
    """Create the job on SageMaker and return its ARN, without waiting for it.

    Raises:
        RequestError: before any call, if the request has a ``file://`` URI or asks ferrostep's
            trainer for something that it would reject.
    """
    members = plan_sagemaker(members_of(request))
    try:
        reply = _call(client, "create_training_job", **members)
    except OSError as error:
        message = str(error)
        if "environment" not in message.lower():
            raise
        # The service quotes the values that it rejects.
        for value in sorted(members.get("Environment", {}).values(), key=len, reverse=True):
            message = message.replace(value, REDACTED) if value else message
        raise type(error)(message) from None
    return str(reply["TrainingJobArn"])


def describe(name: str, *, client: Any = None) -> dict[str, Any]:
    """DescribeTrainingJob's reply, without environment values."""
    description = redacted(_call(client, "describe_training_job", TrainingJobName=name))
    description.pop("ResponseMetadata", None)
    return description


def wait(name: str, *, poll_seconds: float = 15.0, client: Any = None) -> dict[str, Any]:
    """Wait for as long as the job runs, and return its description.

    Raises:
        JobNotCompletedError: the job failed or was stopped. boto3's waiter would count a
            stopped job as a success.
    """
    client = client or client_for("sagemaker")
    reported = None
    while True:
        description = describe(name, client=client)
        if description["SecondaryStatus"] != reported:
            reported = description["SecondaryStatus"]
            logger.info("%s", reported)
        if description["TrainingJobStatus"] == "Completed":
            return description
        if description["TrainingJobStatus"] not in UNFINISHED:
            raise JobNotCompletedError(description)
        time.sleep(poll_seconds)


def stop(name: str, *, client: Any = None) -> None:
    """Ask SageMaker to stop a job, and return at once."""
    _call(client, "stop_training_job", TrainingJobName=name)


def list_jobs(*, limit: int = 100, client: Any = None) -> list[dict[str, Any]]:
    """Summaries of the account's latest `limit` training jobs, newest first."""
    paginator = (client or client_for("sagemaker")).get_paginator("list_training_jobs")
    pages = paginator.paginate(
        SortBy="CreationTime", SortOrder="Descending", PaginationConfig={"MaxItems": limit}
    )
    with aws_errors("SageMaker"):
        return [summary for page in pages for summary in page["TrainingJobSummaries"]]


def plan_sagemaker(request: Members) -> dict[str, Any]:
    """The arguments that `submit` sends, or RequestError with every reason to refuse them."""
    faults = [
        f"{path}: SageMaker cannot reach {uri}; use an s3:// location"
        for path, uri in uris_in(request)
        if uri.startswith(FILE_SCHEME)
    ]
    faults.extend(trainer_faults(request))
    if faults:
        raise RequestError(faults, "this job cannot run on SageMaker")
    if uses_trainer(request) and (moved := dict(_moved_folders(request))):
        return {**request, "Environment": request.get("Environment", {}) | moved}
    return dict(request)


def _moved_folders(request: Members) -> Iterator[tuple[str, str]]:
    for synced in SYNCED_FOLDERS:
        if synced.member in request:
            path = synced.local_path(request)
            if posixpath.normpath(path) != f"{DEFAULT_BASE}/{synced.default}":
                yield synced.variable, path


def _call(client: Any, method: str, **arguments: Any) -> Any:
    client = client or client_for("sagemaker")
    with aws_errors("SageMaker"):
        return getattr(client, method)(**arguments)
