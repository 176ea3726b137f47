"""Holds back Ctrl-C until a job has stopped in good order."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

# Wrappers such as timeout(1) deliver one request to stop twice in quick succession.
_REPEAT_SECONDS = 0.5


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """Raise KeyboardInterrupt only after the block, and give it a way to ask if one is waiting.

    A second Ctrl-C is raised at once. Handlers that the application installed are left alone.
    """
    arrivals: list[float] = []

    def note(*_: object) -> None:
        arrivals.append(time.monotonic())
        if arrivals[-1] - arrivals[0] > _REPEAT_SECONDS:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is signal.default_int_handler:
                    restore.callback(signal.signal, number, signal.signal(number, note))
        yield lambda: bool(arrivals)
    if arrivals:
        raise KeyboardInterrupt
