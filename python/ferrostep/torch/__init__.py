"""A drop-in for `torch.optim.AdamW` on the CPU. Needs the `torch` extra."""

from .._extras import require

require("torch", "torch")

from .optimizer import AdamW  # noqa: E402

__all__ = ["AdamW"]
