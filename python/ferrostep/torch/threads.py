"""Finds torch's worker threads."""

import functools

import torch

from .native import addresses


@functools.cache
def openmp_entry_points() -> tuple[int, int] | None:
    """torch's workers keep spinning after its own work, so the step borrows them where it can."""
    if not torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        return None
    found = addresses("GOMP_parallel", "omp_get_thread_num")
    return None if found is None else (found[0], found[1])
