"""Starts one host's program, and sees to it that nothing which the program starts is left.

The runner starts this file as a script. It writes the command and its environment, and then one
byte for each signal to pass on. The end of the input means that the runner has died, and kills
the host. Since this process is the program's parent, there is no moment at which the program runs
unwatched. It prints the program's process id and later its exit code, and ends when the last of
the program's descendants has.
"""

import contextlib
import marshal
import os
import signal
import sys
import threading
import time

_PR_SET_CHILD_SUBREAPER = 36
_CANNOT_START = 127
_POLL_SECONDS = 0.01


def main() -> None:
    """Run the host that the input describes."""
    try:
        command, environment = marshal.load(sys.stdin.buffer)
    except EOFError:
        return
    _adopt_orphans()
    # systemd and Slurm send this to every process, and the program must still get its grace.
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        leader = os.posix_spawnp(
            command[0],
            command,
            environment,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_DUP2, 2, 1),
            ],
            setpgroup=0,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these.
        )
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        _report(os.getpid())
        _report(_CANNOT_START)
        return
    threading.Thread(target=_obey, args=(leader,), daemon=True).start()
    _report(leader)
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == leader:
                _report(os.waitstatus_to_exitcode(status))
    while _signal_group(leader, 0):  # Only where orphans cannot be adopted.
        time.sleep(_POLL_SECONDS)


def _adopt_orphans() -> None:
    """Become the parent of descendants whose own parent ends, such as daemons."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _report(number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, b"%d\n" % number)


def _obey(leader: int) -> None:
    while (order := sys.stdin.buffer.read(1)) and order[0] != signal.SIGKILL:
        _signal_all(leader, order[0])
    while True:  # A process may fork between the search and the signal.
        _signal_all(leader, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)


def _signal_all(leader: int, number: int) -> None:
    """Signal the program's group, and the descendants that have left it, as torchrun's do."""
    descendants = _descendants()
    _signal_group(leader, number)
    for pid in descendants:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getpgid(pid) != leader:
                os.kill(pid, number)


def _signal_group(leader: int, number: int) -> bool:
    try:
        os.killpg(leader, number)
    except (ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
        return False
    return True


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parent = file.read().rpartition(b")")[2].split()[1]
            children.setdefault(int(parent), []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found[1:]


if __name__ == "__main__":
    main()
    os._exit(0)  # A normal exit would wait for the input, which the other thread has locked.
