"""boto3 clients, and their errors as built-in exceptions."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..._extras import require

_Reply = TypeVar("_Reply")

_FIRST_PAUSE_SECONDS = 0.25
_TOO_MANY_REQUESTS = 429
# SageMaker and CloudWatch throttle with status 400, so only the code tells.
_PASSING_CODES = ("Throttl", "TooManyRequests", "RequestLimitExceeded", "SlowDown", "Timeout")
# Clients may be shared between threads, but the default session that makes them may not.
_session_lock = threading.Lock()

logger = logging.getLogger(__name__)


def client_for(service: str, region: str | None = None) -> Any:
    """A client from boto3's default session, configured in the usual AWS ways."""
    with _session_lock, aws_errors(service):
        return require("boto3", "aws").client(service, region_name=region)


@contextlib.contextmanager
def aws_errors(subject: str) -> Iterator[None]:
    """Turn boto3's errors into ConnectionError if another try may succeed, or else OSError."""
    core = require("botocore.exceptions", "aws")
    transfers = require("boto3.exceptions", "aws")
    # A proxy's error page is not the XML that S3 would send.
    garbled = require("botocore.parsers", "aws").ResponseParserError
    dropped = (
        garbled,
        core.ConnectionError,
        core.HTTPClientError,
        core.IncompleteReadError,
        transfers.RetriesExceededError,
    )
    try:
        yield
    except (core.BotoCoreError, core.ClientError, transfers.Boto3Error, garbled) as error:
        status = _reply_of(error).get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        passing = (
            isinstance(error, dropped)
            or status >= 500
            or status == _TOO_MANY_REQUESTS
            or any(word in error_code(error) for word in _PASSING_CODES)
        )
        raise (ConnectionError if passing else OSError)(f"{subject}: {error}") from error


def error_code(error: BaseException) -> str:
    """AWS's name for an error, also after `aws_errors` has converted it. Empty if it has none."""
    reply = _reply_of(error) or _reply_of(error.__cause__)
    return str(reply.get("Error", {}).get("Code", ""))


def retrying(call: Callable[[], _Reply], *, tries: int, longest_pause: float) -> _Reply:
    """Repeat `call`, with growing pauses, while it is throttled or loses its connection."""
    pause = _FIRST_PAUSE_SECONDS
    for attempt in range(tries - 1):
        try:
            return call()
        except ConnectionError as error:
            if attempt == 0:
                logger.warning("%s; trying again", error)
        pause = min(pause, longest_pause)
        time.sleep(pause)
        pause *= 2
    return call()


def _reply_of(error: BaseException | None) -> Any:
    return getattr(error, "response", None) or {}
