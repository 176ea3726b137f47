"""Sets of training examples, their columns, and the sources that they are read from."""

from .example_set import ExampleSet, Skipped

__all__ = ["ExampleSet", "Skipped"]
