"""Runs several producers at once, and hands their items on in order, with few held at a time."""

import collections
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_ITEMS_AHEAD = 4
_END: Any = object()


def read_ahead(
    producers: Iterable[Callable[[], Iterable[T]]], threads: int
) -> Generator[Iterable[T], None, None]:
    """Each producer's items, which must be used up before the next's. Close the generator."""
    if threads < 2:
        yield from (produce() for produce in producers)
        return
    is_over = threading.Event()
    running: collections.deque[tuple[queue.Queue[T], Future[None]]] = collections.deque()

    def fill(produce: Callable[[], Iterable[T]], items: queue.Queue[T]) -> None:
        try:
            for item in () if is_over.is_set() else produce():
                items.put(item)
                if is_over.is_set():
                    return
        finally:
            items.put(_END)

    def drain(items: queue.Queue[T], filling: Future[None]) -> Iterator[T]:
        while (item := items.get()) is not _END:
            yield item
        filling.result()

    with ThreadPoolExecutor(threads) as pool:
        try:
            for produce in producers:
                items: queue.Queue[T] = queue.Queue(_ITEMS_AHEAD)
                running.append((items, Future()))
                try:
                    running[-1] = items, pool.submit(fill, produce, items)
                except RuntimeError as error:
                    raise MemoryError(error) from None
                if len(running) > threads:
                    yield drain(*running[0])
                    running.popleft()
            while running:
                yield drain(*running[0])
                running.popleft()
        finally:
            is_over.set()
            # Room for each producer's last item and its end, so that none waits for ever.
            for items, _ in running:
                for _ in range(items.qsize()):
                    items.get_nowait()
