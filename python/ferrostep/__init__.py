"""AdamW and training-example batching for CPUs, with a Rust engine.

`ferrostep.sklearn` has scikit-learn's networks, `ferrostep.torch` the torch optimizers, loader and
`Backprop`, `ferrostep.reference` the plain update rules, and `ferrostep.jobs` SageMaker-style
training jobs. Importing `ferrostep` loads none of them.
"""

from . import _pickles  # noqa: F401
from ._core import (
    Batch,
    BatchConfig,
    TrainingConfig,
    TrainingExample,
    __version__,
    get_num_threads,
    set_num_threads,
    simd_level,
)
from .batches import Batches
from .examples import ExampleSet, Skipped
from .models import (
    Chosen,
    ContinuousTokenizer,
    CostCurve,
    Epoch,
    History,
    ReconstructionMetrics,
    Router,
    RouterMetrics,
    Scorer,
    ScorerMetrics,
    load,
)
from .optimizer import AdamW, Rows, Schedule

__all__ = [
    "AdamW",
    "Batch",
    "BatchConfig",
    "Batches",
    "Chosen",
    "ContinuousTokenizer",
    "CostCurve",
    "Epoch",
    "ExampleSet",
    "History",
    "ReconstructionMetrics",
    "Router",
    "RouterMetrics",
    "Rows",
    "Schedule",
    "Scorer",
    "ScorerMetrics",
    "Skipped",
    "TrainingConfig",
    "TrainingExample",
    "__version__",
    "get_num_threads",
    "load",
    "set_num_threads",
    "simd_level",
]
