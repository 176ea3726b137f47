"""Checks this machine's kernels against the reference and against recordings of the originals."""

from . import adamw, network, tokenizer
from .results import Result

__all__ = ["Result", "run"]


def run() -> list[Result]:
    """Run every check, as `ferrostep parity` does. It needs nothing but NumPy."""
    return [
        *adamw.against_reference(),
        *adamw.other_rules(),
        *adamw.compact_moments(),
        *adamw.against_recordings(),
        *tokenizer.against_recording(),
        *network.against_recording(),
    ]
