"""Rebuild digits.jsonl from the copy of the UCI digits that scikit-learn ships."""

from pathlib import Path

from sklearn.datasets import load_digits

import ferrostep as fs

digits = load_digits()
data = fs.ExampleSet.from_arrays(digits.data / 16, route=digits.target.astype(str))
data.write(Path(__file__).with_name("digits.jsonl"))
