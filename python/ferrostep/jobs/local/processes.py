"""Starts each host's program under a supervisor, and ends it with all that it has started."""

import contextlib
import marshal
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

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


class _Supervised:
    """One host, as its supervisor reports on it."""

    def __init__(self, supervisor: subprocess.Popen[bytes]) -> None:
        assert supervisor.stdin and supervisor.stdout
        self.supervisor = supervisor
        self.orders, self.reports = supervisor.stdin, supervisor.stdout
        self.pid: int | None = None
        self.code: int | None = None

    def order(self, message: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):
            while message:
                message = message[self.orders.write(message) :]

    def read_report(self) -> bool:
        """Take in one report, and say whether more may come."""
        line = self.reports.readline()
        if line and self.pid is None:
            self.pid = int(line)
        elif line:
            self.code = int(line)
        elif ending := self.supervisor.wait():  # Someone has killed the supervisor itself.
            if self.pid is not None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
            self.code = ending if self.code is None else self.code
        return bool(line)


class HostProcesses:
    """The running hosts of a job. None outlives the ``with`` block, or this process."""

    def __init__(self) -> None:
        self._hosts: dict[str, _Supervised] = {}
        self._alive = selectors.DefaultSelector()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.send(signal.SIGKILL)
        while self.any_alive():
            self.wait(None)
        for host in self._hosts.values():
            host.orders.close()
            host.reports.close()
        self._alive.close()

    def start(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        folder: Path | None,
        log: Path,
    ) -> None:
        """Start one host in `folder`, appending its output and errors to `log`."""
        log.touch(mode=0o600)
        with log.open("ab") as output:
            supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", Path(__file__).with_name("supervisor.py")],
                env=environment,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                bufsize=0,
                start_new_session=True,
            )
        host = _Supervised(supervisor)
        host.order(marshal.dumps((list(command), dict(environment))))
        self._hosts[name] = host
        self._alive.register(host.reports, selectors.EVENT_READ, host)

    def wait(self, seconds: float | None) -> None:
        """Wait until there is news of a host, or for that long."""
        for key, _ in self._alive.select(seconds):
            if not key.data.read_report():
                self._alive.unregister(key.fileobj)

    def pids(self) -> dict[str, int | None]:
        """The process of each host's program, once all have started."""
        while any(host.pid is None and host.code is None for host in self._hosts.values()):
            self.wait(None)
        return {name: host.pid for name, host in self._hosts.items()}

    def exit_codes(self) -> dict[str, int]:
        """The exit code of each host whose program had ended by the last `wait`."""
        return {name: host.code for name, host in self._hosts.items() if host.code is not None}

    def send(self, number: int) -> None:
        """Signal every process of every host."""
        for host in self._hosts.values():
            host.order(bytes([number]))

    def any_alive(self) -> bool:
        """Whether a host's program, or anything that it started, still ran at the last `wait`."""
        return bool(self._alive.get_map())
