import ml_dtypes
import numpy as np
import pytest
import torch

import ferrostep as fs
from ferrostep import reference

from support import normal

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]


def run(param, grads, **options):
    optimizer = fs.AdamW(param, **{"weight_decay": 0, **options})
    for grad in grads:
        optimizer.step(grad)
    return optimizer


def torch_run(start, grads, dtype, **options):
    param = torch.tensor(start, dtype=dtype)
    optimizer = torch.optim.AdamW([param], **options)
    for grad in grads:
        param.grad = torch.tensor(grad, dtype=dtype)
        optimizer.step()
    return param.numpy()


@pytest.mark.parametrize("decay", [0, 1e-4, 0.01])
@pytest.mark.parametrize("extra", [{}, {"amsgrad": True}, {"maximize": True}])
def test_follows_f64_torch_as_closely_as_torchs_own_f32(decay, extra):
    start, grads = normal(1000), normal(1000, 1000, seed=1) * np.logspace(-6, 2, 1000, dtype="f4")
    exact = torch_run(start, grads, torch.float64, weight_decay=decay, **extra)
    theirs = torch_run(start, grads, torch.float32, weight_decay=decay, **extra)
    ours, wide = start.copy(), start.astype(np.float64)
    run(ours, grads, weight_decay=decay, **extra)
    run(wide, grads.astype(np.float64), weight_decay=decay, **extra)
    assert abs(ours - exact).max() <= 1.5 * abs(theirs - exact).max()
    assert abs(wide - exact).max() < 1e-12


def test_candles_known_answer():
    x = np.float32([[2, 1], [7, 4], [-4, 12], [5, 8]])
    weights, bias = np.zeros(2, np.float32), np.zeros((), np.float32)
    optimizer = fs.AdamW([weights, bias], learning_rate=0.1, weight_decay=0.01)
    for _ in range(100):
        error = 2 * (x @ weights + bias - (x @ np.float32([3, 1]) - 2))
        optimizer.step([x.T @ error, error.sum()])
    assert [*weights, bias] == pytest.approx([2.7257, 0.7097, 0.7873], abs=1e-4)


@pytest.mark.parametrize(
    ("start", "grad", "options", "expected"),
    [
        (1, 1, {"learning_rate": 0.1, "weight_decay": 0.5}, 0.85),
        (0, 1e-8, {"learning_rate": 1}, -0.5),
        (0, 3e38, {"learning_rate": 1}, -1),
        (0, 3e38, {"learning_rate": 1, "max_grad_norm": 1}, -1),
        (1, 0, {"eps": 0}, 1),
        (-np.inf, 0, {"weight_decay": 0.1}, -np.inf),
    ],
)
def test_single_steps(start, grad, options, expected):
    param = np.float32([start])
    run(param, [np.float32([grad])], **options)
    assert param[0] == pytest.approx(expected, rel=1e-6)


def test_each_parameter_counts_its_own_steps():
    params, one = {"a": np.zeros(1), "b": np.zeros(1)}, np.ones(1)
    run(params, [{"a": one, "b": None}] * 4 + [{"b": one, "a": one}], learning_rate=0.1)
    assert (params["a"][0], params["b"][0]) == pytest.approx((-0.5, -0.1))


def test_clipping_scales_the_moments_and_not_the_gradient():
    grads = [np.float32([3]), np.float32([4])]
    optimizer = fs.AdamW([np.zeros(1, np.float32), np.zeros(1, np.float32)], max_grad_norm=1)
    assert optimizer.step(grads) == 5
    arrays = optimizer.state_dict()["arrays"]
    assert [arrays["0.exp_avg"][0], arrays["1.exp_avg"][0]] == pytest.approx([0.06, 0.08])
    assert (grads[0][0], grads[1][0]) == (3, 4)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_norm_is_right_at_any_scale(scale):
    grad = normal(100_000) * np.float32(scale)
    norm = fs.AdamW(np.zeros_like(grad), max_grad_norm=np.inf).step(grad)
    assert norm == pytest.approx(np.linalg.norm(grad.astype(np.float64)), rel=1e-6, abs=0)


@pytest.mark.parametrize("moments", [None, "bf16", "8bit"])
@pytest.mark.parametrize("dtype", DTYPES[2:])
def test_small_updates_of_half_parameters_add_up(dtype, moments):
    param = np.ones(3, dtype)
    optimizer = run(param, [np.ones(3, dtype)] * 1000, learning_rate=1e-4, moments=moments)
    assert param.astype(float) == pytest.approx(0.9, abs=0.004)
    param[0] = 5
    optimizer.step(np.ones(3, np.float32))
    assert param.astype(float) == pytest.approx([5, 0.9, 0.9], abs=0.004)


@pytest.mark.parametrize("moments", [None, "bf16"])
def test_updates_below_float16s_smallest_step_add_up(moments):
    param = np.zeros(20, np.float16)
    run(param, [np.ones(20, np.float16)] * 1000, learning_rate=1e-9, moments=moments)
    assert param.astype(float) == pytest.approx(-1e-6, rel=0.05)


@pytest.mark.parametrize("moments", [None, "bf16"])
@pytest.mark.parametrize("dtype", DTYPES[2:])
def test_any_value_that_the_user_writes_wins(dtype, moments):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    every = np.tile(every[~np.isnan(every.astype(np.float32))], 4)
    param = normal(len(every), dtype=dtype)
    optimizer = run(param, normal(3, len(every), seed=1, dtype=dtype), moments=moments)
    param[:] = every
    optimizer.learning_rate = 0
    optimizer.step(np.ones_like(param))
    assert (param == every).all()


def unaligned(array):
    view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


LAYOUTS = {
    "c": np.copy,
    "fortran": np.asfortranarray,
    "permuted": lambda a: np.ascontiguousarray(a.transpose(0, 2, 1)).transpose(0, 2, 1),
    "reversed": lambda a: a[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "gaps": lambda a: np.repeat(a, 2, axis=2)[:, :, ::2],
    "unaligned": unaligned,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options", [{}, {"max_grad_norm": 1, "amsgrad": True}, {"moments": "8bit"}, {"moments": "bf16"}]
)
def test_layout_does_not_change_the_bits(dtype, options):
    start, grads = normal(7, 61, 53, dtype=dtype), normal(2, 7, 61, 53, seed=1, dtype=dtype)
    results = set()
    for param_layout in LAYOUTS.values():
        for grad_layout in LAYOUTS.values():
            param = param_layout(start)
            run(param, map(grad_layout, grads), learning_rate=0.1, **options)
            results.add(param.tobytes())
    assert len(results) == 1 and start.tobytes() not in results


def test_disjoint_views_of_one_buffer_work_and_leave_the_rest():
    buffer = np.zeros((6, 8), np.float32)
    params = [buffer[:4, 0], buffer[:4, 2:5], buffer[4, ::2], buffer[4, 1::4], buffer[5, :3]]
    run(params, [[np.broadcast_to(np.float32(1), param.shape) for param in params]])
    assert all((param < 0).all() for param in params)
    assert np.count_nonzero(buffer) == sum(param.size for param in params)


def test_settings_apply_from_the_next_step():
    param, grads = normal(5, dtype=float), normal(2, 5, seed=1, dtype=float)
    state = (param.copy(), 0, 0)
    optimizer = fs.AdamW(param)
    changes = {"learning_rate": 0.5, "weight_decay": 0.2, "beta1": 0.3, "beta2": 0.4, "eps": 0.1}
    for t, fields in enumerate([{}, changes], 1):
        for name, value in fields.items():
            setattr(optimizer, name, value)
        optimizer.step(grads[t - 1])
        state = reference.step(state, grads[t - 1], t, fs.TrainingConfig(**fields))
    assert param == pytest.approx(state[0], rel=1e-12)
    assert optimizer.config == fs.TrainingConfig(**changes)


def test_groups_keep_their_own_settings():
    weight, bias, zero = np.ones(1), np.ones(1), np.zeros(1)
    groups = [{"params": {"w": weight}}, {"params": {"b": bias}, "weight_decay": 0}]
    optimizer = fs.AdamW(groups, learning_rate=1, weight_decay=0.5)
    for grads in ({"b": zero, "w": zero}, [zero, zero], [{"w": zero}, {"b": zero}]):
        optimizer.step(grads)
    assert (weight[0], bias[0]) == (0.125, 1)
    optimizer.set_group(1, weight_decay=None)
    assert optimizer.group_settings(1)["weight_decay"] == 0.5


@pytest.mark.parametrize(
    ("decay", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3, 0, 0]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25, 0, 0]),
    ],
)
def test_schedules(decay, rates):
    param = np.zeros(1)
    optimizer = fs.AdamW(param, learning_rate=1, weight_decay=0, schedule=fs.Schedule(2, decay, 5))
    for moved in np.cumsum(rates):
        optimizer.step(np.ones(1))
        assert -param[0] == pytest.approx(moved)


def test_fading_moments_reach_zero_and_the_callers_mode_is_untouched():
    ones = np.ones(100_000, np.float32)
    optimizer = run(ones.copy(), [ones] + [0 * ones] * 1000)
    assert not optimizer.state_dict()["arrays"]["0.exp_avg"].any()
    assert np.float32(1e-38) / np.float32(100) > 0
