"""A set past 2**31 values. It needs 9 GB of free disk, so it runs only when named."""

import numpy as np

import ferrostep as fs


def test_an_arrow_file_past_2_to_the_31_values(tmp_path):
    # Zeros that are never written take no memory.
    x = np.zeros((1_400_000, 1536), np.float32)
    x[-1, -1] = 7
    try:
        fs.ExampleSet.from_arrays(x, storage="shared").write(tmp_path / "a.arrow")
        data = fs.ExampleSet.read(tmp_path / "a.arrow", storage="shared")
        assert len(data) == len(x) and data[-1].embedding[-1] == 7
    finally:
        (tmp_path / "a.arrow").unlink(missing_ok=True)
