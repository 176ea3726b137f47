"""Drop-ins for torch's Adam optimizers, its `DataLoader` and a dense network's backward pass.

They need the `torch` extra.
"""

from .._extras import require

require("torch", "torch")

from .backprop import Backprop  # noqa: E402
from .loader import Loader  # noqa: E402
from .optimizer import Adam, AdamW, SparseAdam  # noqa: E402

__all__ = ["Adam", "AdamW", "Backprop", "Loader", "SparseAdam"]
