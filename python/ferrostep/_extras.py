"""Optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module.partition('.')[0]}, which could not be imported ({error}); "
            f"install ferrostep with its '{extra}' extra, ferrostep[{extra}]"
        ) from error
