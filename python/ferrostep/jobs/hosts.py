"""The name under which the trainer imports this."""

from .container import LOOPBACK_ADDRESS

__all__ = ["LOOPBACK_ADDRESS"]
