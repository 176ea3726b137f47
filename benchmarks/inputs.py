"""Generated examples that several suites share."""

import numpy as np

import ferrostep as fs


def make_examples(rows: int, width: int, routes: int = 77) -> fs.ExampleSet:
    random = np.random.default_rng(0)
    embedding = random.standard_normal((rows, width), np.float32) / np.float32(np.sqrt(width))
    names = [f"route-{number}" for number in random.integers(routes, size=rows)]
    return fs.ExampleSet.from_arrays(
        embedding, random.random(rows), names, random.random(rows), reward=random.random(rows)
    )
