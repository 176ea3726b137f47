"""The three models, their training and their metrics."""

from .metrics import ReconstructionMetrics, RouterMetrics, ScorerMetrics
from .trainable import ContinuousTokenizer, Router, Scorer, load
from .training import Epoch, History

__all__ = [
    "ContinuousTokenizer",
    "Epoch",
    "History",
    "ReconstructionMetrics",
    "Router",
    "RouterMetrics",
    "Scorer",
    "ScorerMetrics",
    "load",
]
