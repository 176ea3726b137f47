"""AdamW for NumPy arrays, and its schedules."""

from .adamw import AdamW
from .schedule import Schedule

__all__ = ["AdamW", "Schedule"]
