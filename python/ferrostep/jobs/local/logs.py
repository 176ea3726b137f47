"""Follows the hosts' output, and extracts metrics from it."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..._extras import require
from ..replies import LogLine, Metric
from ..request.rules import UNFINISHED, Members
from .records import describe_local, folder_of

MAX_LINE_BYTES = 1 << 16
_READ_BYTES = 1 << 18
_FOLLOW_SECONDS = 0.1
_SEARCH_TIMEOUT_SECONDS = 1.0

logger = logging.getLogger(__name__)


def compile_metric(expression: str) -> Any:
    """Compile the ``Regex`` of a metric definition, or raise ValueError."""
    regex = require("regex", "aws")
    try:
        pattern = regex.compile(expression)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    if not pattern.groups:
        raise ValueError("needs a (group) that captures the number")
    return pattern


class Metrics:
    """The last value that each metric definition has matched."""

    def __init__(self, definitions: Sequence[Members]) -> None:
        self._patterns = [(item["Name"], compile_metric(item["Regex"])) for item in definitions]
        self._latest: dict[str, Metric] = {}

    def scan(self, lines: Sequence[LogLine]) -> None:
        """Take any values from new output. Only the last counts, so the search runs backwards."""
        for name, pattern in tuple(self._patterns):
            try:
                value = next(_values_backwards(pattern, lines), None)
            except TimeoutError:
                logger.warning("dropping the metric %s: its expression is too slow", name)
                self._patterns.remove((name, pattern))
                self._latest.pop(name, None)
                continue
            if value is not None:
                self._latest[name] = Metric(
                    MetricName=name, Value=value, Timestamp=datetime.now(UTC)
                )

    def final(self) -> list[Metric]:
        """The ``FinalMetricDataList``. JSON cannot hold NaN, so a metric ending so is left out."""
        return [metric for metric in self._latest.values() if math.isfinite(metric["Value"])]


def _values_backwards(pattern: Any, lines: Sequence[LogLine]) -> Iterator[float]:
    for line in reversed(lines):
        for match in reversed([*pattern.finditer(line.text, timeout=_SEARCH_TIMEOUT_SECONDS)]):
            try:
                yield float(match[1] or "")
            except ValueError:
                continue


def log_path(job_folder: Path, host: str) -> Path:
    """The file that holds a host's output and errors."""
    return job_folder / f"{host}.log"


def last_line(log: Path) -> str:
    """The last line of a log that is not blank, where a traceback names its error."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - MAX_LINE_BYTES))
        return file.read().decode(errors="replace").rstrip().rpartition("\n")[2].strip()


class LogFollower:
    """Reads what a host appends to its log. Unlike a pipe, a file never blocks the host."""

    def __init__(self, path: Path, *, from_start: bool = False) -> None:
        self._path, self._host = path, path.stem
        self._offset = 0 if from_start or not path.exists() else path.stat().st_size
        self._unfinished = b""

    def advance(self) -> list[LogLine]:
        """The whole lines in a bounded amount of new output."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            chunk = file.read(_READ_BYTES)
        self._offset += len(chunk)
        lines = (self._unfinished + chunk).splitlines(keepends=True)
        is_open = lines and not lines[-1].endswith(b"\n") and len(lines[-1]) < MAX_LINE_BYTES
        self._unfinished = lines.pop() if is_open else b""
        return list(map(self._decode, lines))

    def catch_up(self) -> Iterator[list[LogLine]]:
        """Every whole line that has been written by now, in bounded batches."""
        for _ in range(self._offset, self._path.stat().st_size, _READ_BYTES):
            yield self.advance()

    def finish(self) -> Iterator[list[LogLine]]:
        """The rest, a last line without a newline included."""
        yield from self.catch_up()
        if self._unfinished:
            yield [self._decode(self._unfinished)]

    def _decode(self, line: bytes) -> LogLine:
        return LogLine(self._host, line.decode(errors="replace").rstrip("\r\n"))


def logs_local(name: str, *, follow: bool = False) -> Iterator[LogLine]:
    """What a local job's hosts have printed, host by host.

    With `follow`, the lines go on coming until the job has ended.

    Raises:
        ValueError: no local job has this name.
    """
    describe_local(name)  # Fail at the call, and not at the first line.
    return _lines(name, follow)


def _lines(name: str, follow: bool) -> Iterator[LogLine]:
    followers: dict[Path, LogFollower] = {}
    while True:
        # Asked first, so that the last round reads all that the job wrote.
        goes_on = follow and describe_local(name)["TrainingJobStatus"] in UNFINISHED
        for path in sorted(folder_of(name).glob("*.log")):
            follower = followers.setdefault(path, LogFollower(path, from_start=True))
            for lines in follower.catch_up() if goes_on else follower.finish():
                yield from lines
        if not goes_on:
            return
        time.sleep(_FOLLOW_SECONDS)
