"""The name under which the trainer imports this."""

from .request import RequestError, suggestion

__all__ = ["RequestError", "suggestion"]
