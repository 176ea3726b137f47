"""Kills a job's process groups if their runner dies.

The runner starts this file as a script and writes each group's id to it. Input ends only when
the runner is gone, for a runner that finishes kills the watchdog first.
"""

import contextlib
import os
import signal
import sys

if __name__ == "__main__":
    for group in sys.stdin.read().split():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(group), signal.SIGKILL)
