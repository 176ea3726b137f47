"""The recorded vectors: NumPy archives of inputs and results, each with a JSON description."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from ..reference import Array

FOLDER = Path(__file__).with_name("vectors")


def load(name: str) -> tuple[dict[str, Any], dict[str, Array]]:
    """A recording's description, which names the versions that made it, and its arrays."""
    with np.load(FOLDER / f"{name}.npz") as arrays:
        return json.loads((FOLDER / f"{name}.json").read_bytes()), dict(arrays)
