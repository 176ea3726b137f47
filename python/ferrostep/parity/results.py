"""What a check returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """The largest error in `subject` when compared with `against`, and where it was."""

    subject: str
    against: str
    largest_error: float
    tolerance: float
    where: str

    @property
    def passed(self) -> bool:
        """Whether the error is within the tolerance. NaN is not."""
        return self.largest_error <= self.tolerance
