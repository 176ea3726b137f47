"""What `evaluate` returns. Every row counts once, whatever its weight."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReconstructionMetrics:
    """A tokenizer's errors, as means over all values.

    `snr_db` is 10*log10(signal power / mse), and infinite for a perfect reconstruction.
    """

    mse: float
    mae: float
    snr_db: float
    rmse: float


@dataclass(frozen=True)
class RouterMetrics:
    """A router's accuracy on the `rows` that have a route.

    `unseen` of those have a route that the model does not know, and count as wrong. `skipped`
    rows have no route and are left out.
    """

    accuracy: float
    rows: int
    unseen: int
    skipped: int


@dataclass(frozen=True)
class ScorerMetrics:
    """A scorer's error on `rows` rows, each on its own route.

    Left out are `unseen` rows, whose route the model does not know, and `skipped` rows with none.
    """

    mse: float
    r2: float
    rows: int
    unseen: int
    skipped: int
