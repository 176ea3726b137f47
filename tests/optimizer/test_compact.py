import ml_dtypes
import numpy as np
import pytest

import ferrostep as fs

from support import normal


@pytest.fixture(params=["bf16", "8bit"])
def moments(request):
    return request.param


def both_ways(grads, compact, **options):
    params = [np.zeros(grads.shape[1], np.float32) for _ in range(2)]
    for param, moments in zip(params, [None, compact], strict=True):
        optimizer = fs.AdamW(param, moments=moments, weight_decay=0, **options)
        for grad in grads:
            optimizer.step(grad)
    return params


def test_takes_a_quarter_of_the_memory():
    full, compact = (fs.AdamW(normal(100_000), moments=kind).state_bytes for kind in (None, "8bit"))
    assert compact / full < 0.26


def test_tracks_full_moments_on_noisy_gradients(moments):
    full, compact = both_ways(normal(3000, 1024) + normal(1024, seed=1) * np.float32(0.3), moments)
    assert np.linalg.norm(compact - full) < 0.02 * np.linalg.norm(full)


@pytest.mark.parametrize("scales", [(1e3, 1e-3, 0), (1e15, 1, 1e-7, 0), (1e6, 1e-6, 1e-30, 0)])
def test_one_block_may_mix_huge_tiny_and_zero_gradients(scales, moments):
    scale = np.resize(np.float32(scales), 256)
    full, compact = both_ways((1 + normal(500, 256) / 2) * scale, moments)
    assert not compact[scale == 0].any()
    # The widest range leaves one code to an octave, so elements scatter around the right mean.
    ratios = compact[scale > 1e-20] / full[scale > 1e-20]
    assert 0.5 < ratios.min() < ratios.max() < 2 and np.median(ratios) == pytest.approx(1, abs=0.1)
    assert abs(compact[scale <= 1e-20]).max() < 1e-6


def test_the_second_moment_keeps_decaying(moments):
    """It changes by less than a code a step. Frozen, it would keep later steps far too small."""
    grads = np.ones((4000, 256), np.float32)
    grads[500:, 1:] = 0.01
    full, compact = both_ways(grads, moments)
    assert compact == pytest.approx(full, rel=0.05)


def test_momentum_dies_out_beside_active_neighbours(moments):
    param, grad = np.zeros(256, np.float32), np.ones(256, np.float32)
    optimizer = fs.AdamW(param, moments=moments, weight_decay=0)
    for step in range(600):
        grad[1:] = step < 10
        optimizer.step(grad)
        if step == (300 if moments == "8bit" else 500):
            rested = param[1:].copy()
    assert (param[1:] == rested).all()


@pytest.mark.parametrize("spike", [np.nan, np.inf, 1e30])
def test_an_unchecked_spike_affects_only_its_own_element(spike, moments):
    grads = np.ones((20, 256), np.float32)
    grads[3, 0] = spike
    full, compact = both_ways(grads, moments, check_finite=False)
    assert compact[0] == pytest.approx(full[0], rel=0.01, nan_ok=True)
    assert compact[1:].mean() == pytest.approx(full[1:].mean(), rel=0.1)


@pytest.mark.parametrize(
    ("dtype", "size"), [(np.float32, 4), (ml_dtypes.bfloat16, 6), (np.float16, 6)]
)
def test_bytes_of_state_with_bf16_moments(dtype, size):
    assert fs.AdamW(np.ones(1000, dtype), moments="bf16").state_bytes == 1000 * size


def test_a_slow_first_moment_follows_its_gradient(moments):
    """At 0.999 it changes by less than a code a step."""
    grads = np.ones((3000, 256), np.float32)
    grads[1000:, 1:] = -1
    full, compact = both_ways(grads, moments, beta1=0.999)
    # Frozen, it would take these elements to -3.
    assert (full[1:] > -1).all() and compact == pytest.approx(full, abs=0.05 * 3)


def test_rare_gradients_move_their_elements_as_far(moments):
    is_hit = np.random.default_rng(0).random((3000, 1024)) < 0.01
    full, compact = both_ways((normal(3000, 1024) + 1) * is_hit, moments)
    assert np.linalg.norm(compact - full) < 0.02 * np.linalg.norm(full)


def test_a_row_that_comes_at_a_fixed_interval_is_rounded_without_bias():
    """A plain golden-ratio sequence nearly repeats after 987 steps."""
    optimizer = fs.AdamW(np.zeros((1, 1), np.float32), moments="bf16", lazy=True)
    optimizer.step(np.ones((1, 1), np.float32))
    for visit in range(1, 400):
        optimizer.load_state_dict({**optimizer.state_dict(), "counts": [987 * visit]})
        optimizer.step(fs.Rows([0], np.zeros((1, 1), np.float32)))
    second = optimizer.state_dict()["arrays"]["0.exp_avg_sq"].view(ml_dtypes.bfloat16)
    assert float(second[0, 0]) == pytest.approx(0.001 * 0.999**399, rel=0.1)


def travels(grads, moments, **options):
    """How far each of a block's ordinary values moves, as a share of what full moments give."""
    full, compact = both_ways(grads, moments, **options)
    return compact[8:] / full[8:]


@pytest.mark.parametrize("scale", [1, 1e-12, 1e4, 1e15])
@pytest.mark.parametrize("drift", [0.1, 1])
def test_amsgrads_maximum_does_not_keep_the_rounding_noise(scale, drift):
    grads = np.float32(drift) + normal(8000, 256)
    grads[:, :8] *= scale
    assert travels(grads, "8bit", amsgrad=True) == pytest.approx(1, abs=0.03)


def test_amsgrad_is_as_close_after_loading_full_moments():
    grads = 1 + normal(4000, 256)
    grads[:, :8] *= 1e-12
    params = [np.zeros(256, np.float32) for _ in range(2)]
    full = fs.AdamW(params[0], amsgrad=True, weight_decay=0)
    compact = fs.AdamW(params[1], amsgrad=True, moments="8bit")
    for grad in grads[:2000]:
        full.step(grad)
    compact.load_state_dict(full.state_dict())
    params[0][:] = 0
    for grad in grads[2000:]:
        full.step(grad)
        compact.step(grad)
    assert (params[1] / params[0])[8:].mean() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(
    ("spike", "check_finite"),
    [(np.inf, False), (np.nan, False), (1e30, False), (-1e30, True), (1e12, True), (1e5, True)],
)
@pytest.mark.parametrize(("step", "scale"), [(0, 1), (1000, 1), (1000, 1e-4)])
def test_a_spike_leaves_its_block_as_fine_as_it_was(spike, check_finite, step, scale):
    grads = (1 + normal(5000, 256)) * np.float32(scale)
    grads[step, 0] = spike
    assert travels(grads, "8bit", check_finite=check_finite) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_spike_stalls_its_element_and_then_lets_it_train_again(lazy):
    param, grad = np.zeros((2, 300), np.float32), np.ones((2, 300), np.float32)
    optimizer = fs.AdamW(param, moments="8bit", weight_decay=0, lazy=lazy)
    optimizer.step(np.where(np.arange(600).reshape(2, 300) == 580, np.float32(1e9), grad))
    optimizer.load_state_dict({**optimizer.state_dict(), "counts": [2**15 - 100]})
    for _ in range(99):
        optimizer.step(grad)
    assert np.flatnonzero(param > -0.05).tolist() == [580]
    assert param[1, 280] == pytest.approx(-0.001)
    for _ in range(100):
        optimizer.step(grad)
    assert param[1, 280] < -0.05


def test_a_gradient_that_leaps_and_stays_is_followed():
    grads = np.ones((2000, 256), np.float32)
    grads[500:, 0] = 1e12
    full, compact = both_ways(grads, "8bit")
    assert compact[0] == pytest.approx(full[0], rel=0.1)
