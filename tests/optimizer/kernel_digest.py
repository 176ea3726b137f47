"""Checks every length on this process's instruction set, and prints a hash of all the results."""

import hashlib

import ml_dtypes
import numpy as np

import ferrostep as fs
from ferrostep import reference

LENGTHS = [*range(131), *(edge + step for edge in (256, 4096, 16384, 65536) for step in (-1, 0, 1))]
TOLERANCES = {np.float32: 1e-6, np.float64: 1e-14, np.float16: 1e-3, ml_dtypes.bfloat16: 8e-3}
OPTIONS = [{}, {"amsgrad": True, "max_grad_norm": 1.0}, {"moments": "8bit"}, {"moments": "bf16"}]


def hostile_run(dtype, moments):
    """Values of every size and sign, with infinities, and rows that are not whole vectors."""
    mixed = np.arange(12 * 40 * 83, dtype=np.uint32) * np.uint32(0x9E3779B1)
    with np.errstate(all="ignore"):
        values = np.nan_to_num(mixed.view(np.float32), nan=0).astype(dtype).reshape(12, 40, 83)
    optimizer = fs.AdamW(values[0], moments=moments, lazy=True, check_finite=False)
    for step, grad in enumerate(values[1:]):
        optimizer.step(grad if step % 2 else fs.Rows(np.arange(40) * step % 37, grad))
    # Which NaN comes out is not defined.
    return np.nan_to_num(values[0].astype(np.float64), nan=0.5).tobytes()


def digest():
    config, hashed = fs.TrainingConfig(learning_rate=0.1, weight_decay=0.1), hashlib.sha256()
    for dtype, tolerance in TOLERANCES.items():
        for length in LENGTHS:
            # Whole numbers of 64ths are the same on every platform.
            numbers = np.arange(4 * length).reshape(4, length) * 37 % 61 + 1
            start, *grads = (numbers / 64).astype(dtype)
            for options in OPTIONS:
                buffer = np.full(length + 2, 7, dtype)
                param = buffer[1:-1]
                param[:] = start
                optimizer = fs.AdamW(param, config, **options)
                for grad in grads:
                    optimizer.step(grad)
                assert buffer[0] == buffer[-1] == 7 and (param != start).all()
                if length and not options:
                    expected = reference.trajectory(start, grads, config)[-1]
                    assert abs(param.astype(float) - expected).max() < tolerance
                hashed.update(param.tobytes())
        for moments in (None, "bf16", "8bit"):
            hashed.update(hostile_run(dtype, moments))
    return hashed.hexdigest()


if __name__ == "__main__":
    print(fs.simd_level(), digest())
