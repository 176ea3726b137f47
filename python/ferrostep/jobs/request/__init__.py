"""SageMaker's CreateTrainingJob request: its members, their limits and the rules between them."""

from .members import CreateTrainingJobRequest
from .rules import Members
from .schema import RequestError, suggestion

__all__ = ["CreateTrainingJobRequest", "Members", "RequestError", "suggestion"]
