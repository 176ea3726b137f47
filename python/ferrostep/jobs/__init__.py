"""Training jobs in SageMaker's format, run on this machine or on SageMaker.

Needs the ``aws`` extra, which is loaded on first use.
"""

from ferrostep.jobs.artifacts import fetch_model
from ferrostep.jobs.builder import build_request
from ferrostep.jobs.hyperparameters import recipe_from_hyperparameters
from ferrostep.jobs.local import run_local
from ferrostep.jobs.records import describe_local, list_local, stop_local
from ferrostep.jobs.request import CreateTrainingJobRequest
from ferrostep.jobs.sagemaker import JobNotCompletedError, describe, list_jobs, stop, submit, wait
from ferrostep.jobs.schema import RequestError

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
