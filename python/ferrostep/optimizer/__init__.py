"""AdamW for NumPy arrays, its schedules and its sparse gradients."""

from .adamw import AdamW, Moments, ParamGroup
from .rows import Rows
from .schedule import Schedule

__all__ = ["AdamW", "Moments", "ParamGroup", "Rows", "Schedule"]
