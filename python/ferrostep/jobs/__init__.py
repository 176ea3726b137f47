"""Training jobs in SageMaker's format, run on this machine or on SageMaker.

Needs the ``aws`` extra, which is loaded on first use.
"""

import importlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .aws.sagemaker import JobNotCompletedError, describe, list_jobs, logs, stop, submit, wait
    from .builder import build_request
    from .hyperparameters import recipe_from_hyperparameters
    from .local.logs import logs_local
    from .local.records import describe_local, list_local, stop_local
    from .local.runner import run_local
    from .replies import Description, LogLine, Summary
    from .request.members import CreateTrainingJobRequest
    from .request.schema import RequestError
    from .storage.artifacts import fetch_model

__all__ = [
    "CreateTrainingJobRequest",
    "Description",
    "JobNotCompletedError",
    "LogLine",
    "RequestError",
    "Summary",
    "build_request",
    "describe",
    "describe_local",
    "fetch_model",
    "list_jobs",
    "list_local",
    "logs",
    "logs_local",
    "recipe_from_hyperparameters",
    "run_local",
    "stop",
    "stop_local",
    "submit",
    "wait",
]

# Every host of the trainer imports this package, and needs almost none of it.
_NAMES_BY_MODULE = {
    ".aws.sagemaker": (
        "JobNotCompletedError",
        "describe",
        "list_jobs",
        "logs",
        "stop",
        "submit",
        "wait",
    ),
    ".builder": ("build_request",),
    ".hyperparameters": ("recipe_from_hyperparameters",),
    ".local.logs": ("logs_local",),
    ".local.records": ("describe_local", "list_local", "stop_local"),
    ".local.runner": ("run_local",),
    ".replies": ("Description", "LogLine", "Summary"),
    ".request.members": ("CreateTrainingJobRequest",),
    ".request.schema": ("RequestError",),
    ".storage.artifacts": ("fetch_model",),
}

# Version 1 pickles hold the two errors under these module names.
sys.modules[f"{__name__}.schema"] = sys.modules[f"{__name__}.sagemaker"] = sys.modules[__name__]

if not TYPE_CHECKING:  # A type checker would then accept any name.

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(importlib.import_module(module, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
