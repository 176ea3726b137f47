"""AdamW against the running candle, torch and optax, with generated settings."""

import numpy as np
import pytest
from original_optimizers import PATHS

import ferrostep as fs
from ferrostep import reference
from ferrostep.parity.adamw import path

DTYPES = ["float32", "float64"]


def generated_config(seed):
    random = np.random.default_rng(seed)
    return fs.TrainingConfig(
        learning_rate=10 ** random.uniform(-5, -1),
        weight_decay=random.choice([0, 1e-4, 0.01, 0.1]),
        beta1=random.choice([0, 0.5, 0.9, 0.95]),
        beta2=random.choice([0.9, 0.95, 0.99, 0.999]),
        eps=10 ** random.uniform(-12, -3),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("library", PATHS)
def test_every_step_of_generated_runs(library, dtype):
    steps = np.arange(1, 301)
    for seed in range(20):
        config = generated_config(seed)
        start, grads = reference.probe(dtype, size=131, steps=len(steps), seed=seed)
        theirs = PATHS[library](start, grads, config)
        error = reference.errors(path(start, grads, config), theirs, steps, config.learning_rate)
        assert theirs.dtype == dtype
        assert error.max() <= reference.default_tolerance(dtype, len(steps)), config


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("library", PATHS)
def test_the_reference_accepts_each_original(library, dtype):
    assert reference.check(PATHS[library], dtype=dtype).mismatch is None


def test_a_late_first_gradient_is_counted_as_by_torch_and_not_as_by_candle():
    config = fs.TrainingConfig(learning_rate=0.1, weight_decay=0)
    start, grads = np.zeros(1), [None] * 4 + [np.ones(1)]
    ours = path(start, grads, config)
    np.testing.assert_allclose(ours, PATHS["torch"](start, grads, config), rtol=1e-12)
    as_fifth_step = reference.step((start, start, start), grads[-1], 5, config)[0]
    np.testing.assert_allclose(PATHS["candle"](start, grads, config)[-1], as_fifth_step, rtol=1e-12)
    assert ours[-1] == pytest.approx(-0.1)
    assert ours[-1] != pytest.approx(as_fifth_step)
