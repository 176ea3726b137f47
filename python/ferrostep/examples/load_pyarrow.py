"""Imports pyarrow, in a way that suits a process whose memory is capped."""

import os
import sys
from typing import Any

from .._extras import require

_POOL_VARIABLE = "ARROW_DEFAULT_MEMORY_POOL"


def _is_capped() -> bool:
    if sys.platform == "win32":
        return False
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    return any(limit != resource.RLIM_INFINITY for limit in limits)


def _imported() -> Any:
    if _POOL_VARIABLE in os.environ or not _is_capped():
        return require("pyarrow", "arrow")
    # Its usual allocator reserves up to 1 GB at once, and that counts against the cap.
    os.environ[_POOL_VARIABLE] = "system"
    try:
        return require("pyarrow", "arrow")
    finally:
        del os.environ[_POOL_VARIABLE]


pa = _imported()
