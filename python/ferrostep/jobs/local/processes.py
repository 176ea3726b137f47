"""Starts each host's program in a process group of its own, and ends those groups."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from ..._extras import require

ISOLATION_COMMAND = ("unshare", "--user", "--map-root-user", "--net", "--")


def isolation_fault() -> str | None:
    """Why this machine cannot cut a program off from the network, or None if it can."""
    try:
        probe = subprocess.run([*ISOLATION_COMMAND, "true"], capture_output=True, text=True)
    except OSError:
        return "it needs Linux and the unshare program"
    return (probe.stderr.strip() or "unshare failed") if probe.returncode else None


def describe_exit(code: int) -> str:
    """How a process ended, in words."""
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"


class ProcessGroups:
    """The running hosts of a job. None outlives the ``with`` block, or this process."""

    def __init__(self) -> None:
        self._psutil = require("psutil", "aws")
        self.leaders: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("watchdog.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self.send(signal.SIGKILL)
        self._watchdog.kill()
        for process in (*self.leaders.values(), self._watchdog):
            process.communicate()

    def start(
        self, host: str, command: Sequence[str], environment: Mapping[str, str], log: Path
    ) -> None:
        """Start one host, appending its output and errors to `log`."""
        with log.open("ab") as output:
            self.leaders[host] = leader = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        assert self._watchdog.stdin is not None
        self._watchdog.stdin.write(b"%d\n" % leader.pid)

    def exit_codes(self) -> dict[str, int]:
        """The exit code of each host whose program has ended."""
        codes = {host: leader.poll() for host, leader in self.leaders.items()}
        return {host: code for host, code in codes.items() if code is not None}

    def send(self, number: int) -> None:
        """Signal every process of every host."""
        for leader in self.leaders.values():
            # macOS answers PermissionError for a group that holds only zombies.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(leader.pid, number)

    def any_alive(self) -> bool:
        """Whether a host's program, or anything that it started, still runs."""
        if len(self.exit_codes()) < len(self.leaders):
            return True
        # Probing with signal 0 would count zombies, which a container may never reap.
        groups = {leader.pid for leader in self.leaders.values()}
        for pid in self._psutil.pids():
            with contextlib.suppress(OSError, self._psutil.Error):
                if os.getpgid(pid) in groups and self._psutil.Process(pid).status() != "zombie":
                    return True
        return False
