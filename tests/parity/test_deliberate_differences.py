"""The differences that docs/parity.md lists, each shown beside torch where torch has a say."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import ferrostep as fs
import ferrostep.torch


def stepped(grads, dtype=torch.float32, **settings):
    """Our parameter and state after the steps, then torch's."""
    for kind in (ferrostep.torch.AdamW, torch.optim.AdamW):
        param = torch.tensor([1.0], dtype=dtype)
        optimizer = kind([param], **{"weight_decay": 0, **settings})
        for grad in grads:
            param.grad = torch.tensor([grad], dtype=dtype)
            optimizer.step()
        yield {"param": param, **optimizer.state[param]}


def test_a_slight_decay_is_not_rounded_into_a_factor():
    starts = np.linspace(1, 2, 1000, endpoint=False, dtype=np.float32)
    ours, theirs = starts.copy(), torch.tensor(starts)
    fs.AdamW(ours, learning_rate=1e-3, weight_decay=1e-4).step(np.zeros_like(ours))
    theirs.grad = torch.zeros_like(theirs)
    torch.optim.AdamW([theirs], lr=1e-3, weight_decay=1e-4).step()
    correctly_rounded = (starts.astype(np.float64) * (1 - 1e-7)).astype(np.float32)
    np.testing.assert_array_equal(ours, correctly_rounded)
    assert np.any(theirs.numpy() < correctly_rounded)


def test_the_baseline_instruction_set_gives_the_bits_of_the_best():
    program = (
        "import sys; from ferrostep import TrainingConfig, parity, reference;"
        "sys.stdout.buffer.write(parity.adamw.path(*reference.probe(), TrainingConfig()))"
    )
    baseline, best = (
        subprocess.check_output(
            [sys.executable, "-c", program], env={**os.environ, "FERROSTEP_SIMD": level}
        )
        for level in ("scalar", "avx512")
    )
    assert baseline == best != b""


def test_subnormal_moments_become_zero():
    ours, theirs = stepped([1e-19])
    assert ours["exp_avg_sq"] == 0 < theirs["exp_avg_sq"]


def test_eps_has_a_floor():
    ours, theirs = stepped([0.0], eps=0)
    assert ours["param"] == 1
    assert theirs["param"].isnan()


def test_the_torch_class_freezes_after_a_huge_gradient_as_torch_does():
    ours, theirs = stepped([1e30, 1.0])
    assert ours["exp_avg_sq"] == theirs["exp_avg_sq"] == np.inf
    assert ours["param"] == theirs["param"] == 1


def test_check_finite_saturates_a_huge_gradient():
    param = np.ones(1, np.float32)
    optimizer = fs.AdamW(param, learning_rate=0.1, weight_decay=0)
    optimizer.step(np.float32([1e30]))
    assert param.item() == pytest.approx(0.9)
    assert all(np.isfinite(array).all() for array in optimizer.state_dict()["arrays"].values())


def test_clipping_adds_nothing_to_the_norm():
    param = torch.zeros(2, dtype=torch.float64)
    param.grad = torch.tensor([3e-6, 4e-6], dtype=torch.float64)
    optimizer = ferrostep.torch.AdamW([param], betas=(0.0, 0.0), max_grad_norm=1e-6)
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].norm().item() == pytest.approx(1e-6)
    torch.nn.utils.clip_grad_norm_(param, 1e-6)
    assert param.grad.norm().item() == pytest.approx(1e-6 * 5 / 6)


def test_small_updates_to_half_parameters_add_up():
    ours, theirs = stepped([1.0] * 100, dtype=torch.bfloat16, lr=1e-3)
    assert ours["param"].item() == pytest.approx(0.9, abs=2**-8)
    assert ours["exp_avg"].dtype == torch.float32
    assert theirs["param"] == 1


ROWS = np.random.default_rng(0).standard_normal((64, 6), np.float32)


def losses(data, **batching):
    batching = fs.BatchConfig(batch_size=8, **batching) if batching else None
    config = fs.TrainingConfig(num_epochs=2, batch_size=8)
    return fs.ContinuousTokenizer(6, 2).train(data, config, batching=batching).loss


def test_training_shuffles_by_default():
    assert losses(ROWS) == losses(ROWS, epochs=2) != losses(ROWS, epochs=2, shuffle=False)


def test_early_stopping_asks_for_a_relative_gain_in_the_loss():
    stopping = {"epochs": 9, "early_stopping_patience": 2}
    assert len(losses(1000 * ROWS, **stopping, min_quality_improvement=0.5)) == 3
    assert len(losses(ROWS / 100, **stopping, min_quality_improvement=0.001)) == 9


def test_weight_weights_the_loss_of_the_scorer_but_not_of_the_tokenizer():
    rows = np.ones((2, 6), np.float32)
    data = fs.ExampleSet.from_arrays(rows, quality=[0.0, 1.0], weight=[3.0, 1.0])
    scorer = fs.Scorer()
    scorer.train(data, fs.TrainingConfig(num_epochs=1000, weight_decay=0))
    assert scorer.predict(rows[0]) == pytest.approx(0.25, abs=1e-3)
    assert list(data.reward) == [0, 1]
    assert losses(fs.ExampleSet.from_arrays(ROWS, weight=np.arange(64))) == losses(ROWS)
