"""Runs a training job on Amazon SageMaker, through boto3.

Each function takes an optional boto3 SageMaker `client`; without one, boto3's default session
supplies the credentials and region. AWS's errors are raised as OSError.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator
from typing import Any, cast

from ..replies import Description, LogLine, Summary
from ..request.members import CreateTrainingJobRequest, members_of, redacted, without_values
from ..request.rules import UNFINISHED
from ..request.script import entry_point_warning
from .clients import aws_errors, client_for, retrying
from .logs import LogReader
from .policy import plan_sagemaker

POLL_SECONDS = 5.0
# At the usual pace, this outlasts an hour without an answer.
_DESCRIBE_TRIES = 730
# CloudWatch may get a job's last lines a little after the job has ended.
_LOG_DELAY_SECONDS = 5.0
_LONGEST_LOG_PAUSE_SECONDS = 2.0

logger = logging.getLogger(__name__)


class JobNotCompletedError(RuntimeError):
    """A job ended in another state than Completed. `description` says how."""

    def __init__(self, description: Description) -> None:
        super().__init__(description)
        self.description = description

    def __str__(self) -> str:
        job = self.description
        reason = job.get("FailureReason") or job["SecondaryStatus"]
        return f"job {job['TrainingJobName']} ended as {job['TrainingJobStatus']}: {reason}"


def submit(request: CreateTrainingJobRequest, *, client: Any = None) -> str:
    """Create the job on SageMaker and return its ARN, without waiting for it.

    Raises:
        RequestError: before any call, if AWS is documented to refuse the request, or it has a
            ``file://`` URI, or asks ferrostep's trainer for something that it would reject.
    """
    members = plan_sagemaker(members_of(request))
    if warning := entry_point_warning(members):
        logger.warning("%s", warning)
    try:
        reply = _call(client, "create_training_job", **members)
    except OSError as error:
        message = str(error)
        if "environment" not in message.lower():
            raise
        # The service quotes the values that it rejects.
        values = members.get("Environment", {}).values()
        raise type(error)(without_values(message, values)) from None
    return str(reply["TrainingJobArn"])


def describe(name: str, *, client: Any = None) -> Description:
    """DescribeTrainingJob's reply, without environment values."""
    description = redacted(_call(client, "describe_training_job", TrainingJobName=name))
    description.pop("ResponseMetadata", None)
    return cast(Description, description)


def wait(
    name: str,
    *,
    poll_seconds: float = POLL_SECONDS,
    show_logs: bool = False,
    client: Any = None,
    logs_client: Any = None,
) -> Description:
    """Wait for as long as the job runs, and return its description.

    Throttling and dropped connections do not end the wait, and neither does a log that cannot
    be read. Each new status goes to the ``ferrostep.jobs`` logger at level INFO.

    Args:
        poll_seconds: the pause between two looks at the job.
        show_logs: send the job's CloudWatch log to that logger too, as it arrives.
        logs_client: a boto3 CloudWatch Logs client. Giving one implies `show_logs`.

    Raises:
        JobNotCompletedError: the job failed or was stopped. boto3's waiter would count a
            stopped job as a success.
        ConnectionError: SageMaker has not answered for about an hour. The job may still run.
    """
    client = client or client_for("sagemaker")
    reader = _reader(name, client, logs_client, poll_seconds) if show_logs or logs_client else None
    reported = None
    for description in _polls(name, client, poll_seconds):
        if reader and not _show_new_lines(reader):
            reader = None
        if description["SecondaryStatus"] != reported:
            reported = description["SecondaryStatus"]
            logger.info("%s", reported)
    if reader:
        time.sleep(min(poll_seconds, _LOG_DELAY_SECONDS))
        _show_new_lines(reader)
    if description["TrainingJobStatus"] != "Completed":
        raise JobNotCompletedError(description)
    return description


def logs(
    name: str,
    *,
    follow: bool = False,
    poll_seconds: float = POLL_SECONDS,
    client: Any = None,
    logs_client: Any = None,
) -> Iterator[LogLine]:
    """What a job's hosts have printed, from CloudWatch, in order of time.

    Args:
        follow: go on giving lines until the job has ended.
        poll_seconds: the pause between two looks at a job that is followed.
        logs_client: a boto3 CloudWatch Logs client.
    """
    client = client or client_for("sagemaker")
    reader = _reader(name, client, logs_client, poll_seconds)
    if follow:
        for _ in _polls(name, client, poll_seconds):
            with contextlib.suppress(ConnectionError):  # The next read goes on from there.
                yield from reader.new_lines()
        time.sleep(min(poll_seconds, _LOG_DELAY_SECONDS))
    yield from reader.new_lines()
    if not follow and not reader.has_streams():
        describe(name, client=client)  # Tell a job that has printed nothing from a wrong name.


def _polls(name: str, client: Any, seconds: float) -> Iterator[Description]:
    """The job's description, again and again, until it has ended."""
    look = functools.partial(describe, name, client=client)
    while True:
        description = retrying(look, tries=_DESCRIBE_TRIES, longest_pause=seconds)
        yield description
        if description["TrainingJobStatus"] not in UNFINISHED:
            return
        time.sleep(seconds)


def _reader(name: str, client: Any, logs_client: Any, poll_seconds: float) -> LogReader:
    logs_client = logs_client or client_for("logs", client.meta.region_name)
    return LogReader(name, logs_client, min(poll_seconds, _LONGEST_LOG_PAUSE_SECONDS))


def _show_new_lines(reader: LogReader) -> bool:
    """Pass new lines to the logger, and say whether it is worth looking again."""
    try:
        for line in reader.new_lines():
            logger.info("%s", line)
    except OSError as error:
        logger.warning("the job's log cannot be read: %s", error)
        return isinstance(error, ConnectionError)
    return True


def stop(name: str, *, client: Any = None) -> None:
    """Ask SageMaker to stop a job, and return at once."""
    _call(client, "stop_training_job", TrainingJobName=name)


def list_jobs(*, limit: int = 100, client: Any = None) -> list[Summary]:
    """Summaries of the account's latest `limit` training jobs, newest first."""
    paginator = (client or client_for("sagemaker")).get_paginator("list_training_jobs")
    pages = paginator.paginate(
        SortBy="CreationTime", SortOrder="Descending", PaginationConfig={"MaxItems": limit}
    )
    with aws_errors("SageMaker"):
        return [summary for page in pages for summary in page["TrainingJobSummaries"]]


def _call(client: Any, method: str, **arguments: Any) -> Any:
    client = client or client_for("sagemaker")
    with aws_errors("SageMaker"):
        return getattr(client, method)(**arguments)
