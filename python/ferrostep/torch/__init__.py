"""Drop-ins for torch's Adam optimizers and its `DataLoader`. They need the `torch` extra."""

from .._extras import require

require("torch", "torch")

from .loader import Loader  # noqa: E402
from .optimizer import Adam, AdamW, SparseAdam  # noqa: E402

__all__ = ["Adam", "AdamW", "Loader", "SparseAdam"]
