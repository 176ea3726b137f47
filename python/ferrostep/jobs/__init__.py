"""Training jobs in SageMaker's format, run on this machine or on SageMaker.

Needs the ``aws`` extra, which is loaded on first use.
"""

from .artifacts import fetch_model
from .builder import build_request
from .hyperparameters import recipe_from_hyperparameters
from .local import run_local
from .records import describe_local, list_local, stop_local
from .request import CreateTrainingJobRequest
from .sagemaker import JobNotCompletedError, describe, list_jobs, stop, submit, wait
from .schema import RequestError

__all__ = [
    "CreateTrainingJobRequest",
    "JobNotCompletedError",
    "RequestError",
    "build_request",
    "describe",
    "describe_local",
    "fetch_model",
    "list_jobs",
    "list_local",
    "recipe_from_hyperparameters",
    "run_local",
    "stop",
    "stop_local",
    "submit",
    "wait",
]
