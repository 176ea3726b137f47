"""The name under which the trainer imports this."""

from .request import Members

__all__ = ["Members"]
