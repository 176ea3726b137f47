"""Learning-rate schedules."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from .. import _core

Decay: TypeAlias = Literal["constant", "linear", "cosine"]


@dataclass(frozen=True)
class Schedule:
    """A factor on the learning rate.

    It rises linearly to 1 over `warmup_steps`. Then, with `decay` "linear" or "cosine", it falls
    to `final_factor` at `total_steps`, which a model's `train` sets to the length of the run
    unless you do.

    Example:
        >>> import ferrostep as fs
        >>> [fs.Schedule(2, "linear", total_steps=4).factor(step) for step in range(5)]
        [0.5, 1.0, 1.0, 0.5, 0.0]
    """

    warmup_steps: int = 0
    decay: Decay = "constant"
    total_steps: int | None = None
    final_factor: float = 0.0

    def __post_init__(self) -> None:
        _core.schedule_factor(vars(self), None)

    def factor(self, step: int) -> float:
        """The factor for the step that follows `step` earlier ones."""
        factor = _core.schedule_factor(vars(self), step)
        if factor is None:
            raise TypeError("step must be an integer, not NoneType")
        return factor


def schedule_fields(schedule: Schedule | None) -> dict[str, Any]:
    if not isinstance(schedule, Schedule | None):
        raise TypeError(f"schedule must be a Schedule, not {type(schedule).__name__}")
    return vars(schedule or Schedule())
