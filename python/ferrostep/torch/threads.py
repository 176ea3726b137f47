"""Finds torch's worker threads."""

import ctypes
import functools

import torch


@functools.cache
def openmp_entry_points() -> tuple[int, int] | None:
    """torch's workers keep spinning after its own work, so the step borrows them where it can."""
    if not torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        return None
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return None
    parallel, number = (
        ctypes.cast(f, ctypes.c_void_p).value or 0
        for f in (library.GOMP_parallel, library.omp_get_thread_num)
    )
    return parallel, number
