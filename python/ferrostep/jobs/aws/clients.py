"""boto3 clients, and their errors as built-in exceptions."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from ..._extras import require

# Clients may be shared between threads, but the default session that makes them may not.
_session_lock = threading.Lock()


def client_for(service: str) -> Any:
    """A client from boto3's default session, configured in the usual AWS ways."""
    with _session_lock, aws_errors(service):
        return require("boto3", "aws").client(service)


@contextlib.contextmanager
def aws_errors(subject: str) -> Iterator[None]:
    """Turn boto3's errors into ConnectionError if another try may succeed, or else OSError."""
    core = require("botocore.exceptions", "aws")
    transfers = require("boto3.exceptions", "aws")
    try:
        yield
    except (core.BotoCoreError, core.ClientError, transfers.Boto3Error) as error:
        reply = getattr(error, "response", None) or {}
        transient = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500 or isinstance(
            error, (core.ConnectionError, core.HTTPClientError, transfers.RetriesExceededError)
        )
        raise (ConnectionError if transient else OSError)(f"{subject}: {error}") from error
