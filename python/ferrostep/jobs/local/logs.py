"""Follows the hosts' output, passing it to the logger and extracting metrics from it."""

import logging
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..._extras import require
from ..request.rules import Members

MAX_LINE_BYTES = 1 << 16
_READ_BYTES = 1 << 18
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
        self._latest: dict[str, dict[str, Any]] = {}

    def scan(self, line: str) -> None:
        """Take any values from one line of output."""
        for name, pattern in tuple(self._patterns):
            try:
                for match in pattern.finditer(line, timeout=_SEARCH_TIMEOUT_SECONDS):
                    self._take(name, match[1] or "")
            except TimeoutError:
                logger.warning("dropping the metric %s: its expression is too slow", name)
                self._patterns.remove((name, pattern))
                self._latest.pop(name, None)

    def final(self) -> list[dict[str, Any]]:
        """The ``FinalMetricDataList``. JSON cannot hold NaN, so a metric ending so is left out."""
        return [metric for metric in self._latest.values() if math.isfinite(metric["Value"])]

    def _take(self, name: str, text: str) -> None:
        try:
            value = float(text)
        except ValueError:
            return
        self._latest[name] = {"MetricName": name, "Value": value, "Timestamp": datetime.now(UTC)}


class LogFollower:
    """Reads what a host appends to its log. Unlike a pipe, a file never blocks the host."""

    def __init__(self, path: Path, metrics: Metrics) -> None:
        path.touch(mode=0o600)
        self.path = path
        self._metrics = metrics
        self._offset = path.stat().st_size
        self._unfinished = b""

    def advance(self) -> None:
        """Handle a bounded amount of new output."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            chunk = file.read(_READ_BYTES)
        self._offset += len(chunk)
        lines = (self._unfinished + chunk).splitlines(keepends=True)
        is_open = lines and not lines[-1].endswith(b"\n") and len(lines[-1]) < MAX_LINE_BYTES
        self._unfinished = lines.pop() if is_open else b""
        for line in lines:
            self._handle(line)

    def finish(self) -> None:
        """Handle the rest, a last line without a newline included."""
        end = self.path.stat().st_size
        for _ in range(self._offset, end, _READ_BYTES):
            self.advance()
        if self._unfinished:
            self._handle(self._unfinished)

    def _handle(self, line: bytes) -> None:
        text = line.decode(errors="replace").rstrip("\r\n")
        logger.info("%s | %s", self.path.stem, text)
        self._metrics.scan(text)
