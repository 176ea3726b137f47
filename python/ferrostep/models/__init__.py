"""The three models, their training and their metrics."""

from .costs import CostCurve
from .metrics import ReconstructionMetrics, RouterMetrics, ScorerMetrics
from .trainable import ContinuousTokenizer, Router, Scorer, load
from .training import Chosen, Epoch, History

__all__ = [
    "Chosen",
    "ContinuousTokenizer",
    "CostCurve",
    "Epoch",
    "History",
    "ReconstructionMetrics",
    "Router",
    "RouterMetrics",
    "Scorer",
    "ScorerMetrics",
    "load",
]
