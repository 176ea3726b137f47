"""Training jobs in SageMaker's format, run on this machine or on SageMaker.

Needs the ``aws`` extra, which is loaded on first use.
"""

from . import _pickles  # noqa: F401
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
