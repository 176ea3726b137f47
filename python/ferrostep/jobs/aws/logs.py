"""Reads a job's output from CloudWatch Logs, where each host writes one stream."""

import collections
import heapq
import re
from collections.abc import Iterator
from typing import Any

from ..replies import LogLine
from .clients import aws_errors, error_code, retrying

LOG_GROUP = "/aws/sagemaker/TrainingJobs"
_TRIES = 8


class _Stream:
    """How far one stream has been read."""

    def __init__(self, name: str) -> None:
        self.name = name
        # A stream is named job/algo-1-1700000000, after the time at which its host started.
        self.host = re.sub(r"-\d{9,}$", "", name.partition("/")[2])
        self.token: str | None = None
        self.unread: collections.deque[tuple[int, LogLine]] = collections.deque()
        self.received = 0
        self.to_skip = 0


class LogReader:
    """Gives each line of a job's log once. A read that fails loses nothing for the next."""

    def __init__(self, job: str, client: Any, longest_pause: float) -> None:
        self._job = job
        self._client = client
        self._longest_pause = longest_pause
        self._streams: dict[str, _Stream] = {}

    def new_lines(self) -> Iterator[LogLine]:
        """The lines that have arrived since the last call, of all hosts, in order of time."""
        for name in self._stream_names():  # Hosts start late, and again after an interruption.
            self._streams.setdefault(name, _Stream(name))
        merged = heapq.merge(*map(self._events, self._streams.values()), key=lambda event: event[0])
        for _, line in merged:
            yield line

    def has_streams(self) -> bool:
        """Whether any host had begun its log by the last read."""
        return bool(self._streams)

    def _stream_names(self) -> Iterator[str]:
        arguments = {"logStreamNamePrefix": f"{self._job}/"}
        while True:
            try:
                page = self._call("describe_log_streams", **arguments)
            except OSError as error:
                if error_code(error) == "ResourceNotFoundException":
                    return  # An account has no log group until its first job prints.
                raise
            yield from (stream["logStreamName"] for stream in page["logStreams"])
            if not page.get("nextToken"):
                return
            arguments["nextToken"] = page["nextToken"]

    def _events(self, stream: _Stream) -> Iterator[tuple[int, LogLine]]:
        has_more = True
        while stream.unread or has_more:
            if stream.unread:
                # The merge looks one event ahead, so an event stays until the next is asked for.
                yield stream.unread[0]
                stream.unread.popleft()
            else:
                has_more = self._read_page(stream)

    def _read_page(self, stream: _Stream) -> bool:
        """Whether more may follow. An empty page is not the end; an unchanged token is."""
        after = {"nextToken": stream.token} if stream.token else {}
        try:
            page = self._call(
                "get_log_events", logStreamName=stream.name, startFromHead=True, **after
            )
        except OSError as error:
            if not (stream.token and error_code(error) == "InvalidParameterException"):
                raise
            # A token expires after a day, so go back to the start and pass over what was read.
            stream.token, stream.to_skip = None, stream.received
            page = self._call("get_log_events", logStreamName=stream.name, startFromHead=True)
        events = page["events"][stream.to_skip :]
        stream.to_skip -= len(page["events"]) - len(events)
        stream.received += len(events)
        stream.unread.extend(
            (event["timestamp"], LogLine(stream.host, event["message"].rstrip("\r\n")))
            for event in events
        )
        previous, stream.token = stream.token, str(page["nextForwardToken"])
        return stream.token != previous

    def _call(self, method: str, **arguments: Any) -> Any:
        def call() -> Any:
            with aws_errors("CloudWatch Logs"):
                return getattr(self._client, method)(logGroupName=LOG_GROUP, **arguments)

        return retrying(call, tries=_TRIES, longest_pause=self._longest_pause)
