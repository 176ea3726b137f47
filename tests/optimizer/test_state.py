import copy
import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import ferrostep as fs

from support import normal, python

KINDS = [
    (np.float32, {}),
    (np.float64, {"amsgrad": True, "max_grad_norm": 1}),
    (ml_dtypes.bfloat16, {"schedule": fs.Schedule(3, "cosine", 9)}),
    (np.float32, {"moments": "8bit"}),
    (np.float64, {"moments": "bf16"}),
    (ml_dtypes.bfloat16, {"moments": "bf16", "amsgrad": True}),
    (np.float16, {"moments": "8bit", "lazy": True}),
]


@pytest.mark.parametrize(("dtype", "options"), KINDS)
@pytest.mark.parametrize("route", ["dict", "file", "pickle", "deepcopy"])
def test_a_copy_continues_bit_for_bit(dtype, options, route, tmp_path):
    param, grads = normal(700, dtype=dtype), normal(10, 700, seed=1, dtype=dtype)
    optimizer = fs.AdamW({"w": param}, learning_rate=0.01, **options)
    for grad in grads[:5]:
        optimizer.step({"w": grad})
    other = fs.AdamW({"w": param.copy()}, **options)
    if route == "dict":
        other.load_state_dict(optimizer.state_dict())
    elif route == "file":
        optimizer.save(tmp_path / "state")
        other.load(tmp_path / "state")
    else:
        other = (
            pickle.loads(pickle.dumps(optimizer)) if route == "pickle" else copy.deepcopy(optimizer)
        )
    for each in (optimizer, other):
        for grad in grads[5:]:
            each.step({"w": grad})
    assert other.params["w"].tobytes() == param.tobytes()
    assert not np.shares_memory(other.params["w"], param)


def test_resuming_in_a_new_process(tmp_path):
    param, grads = normal(9), normal(10, 9, seed=1)
    optimizer = fs.AdamW(param)
    for step, grad in enumerate(grads):
        if step == 5:
            optimizer.save(tmp_path / "state")
            np.save(tmp_path / "param", param)
        optimizer.step(grad)
    code = """
        import sys, numpy as np, ferrostep as fs, support
        param = np.load(sys.argv[1] + "/param.npy")
        optimizer = fs.AdamW(param)
        optimizer.load(sys.argv[1] + "/state")
        for grad in support.normal(10, 9, seed=1)[5:]:
            optimizer.step(grad)
        print(param.tobytes().hex())
    """
    assert python(code, tmp_path) == param.tobytes().hex()


def test_half_parameters_have_f32_state_that_safetensors_opens(tmp_path):
    fs.AdamW(normal(2, 3, dtype=ml_dtypes.bfloat16)).save(tmp_path / "state")
    arrays = safetensors.numpy.load_file(tmp_path / "state")
    assert {name: (array.dtype, array.shape) for name, array in arrays.items()} == dict.fromkeys(
        ["0.exp_avg", "0.exp_avg_sq", "0.master"], (np.float32, (2, 3))
    )


FORMATS = [{}, {"moments": "bf16"}, {"moments": "8bit"}, {"moments": "8bit", "lazy": True}]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FORMATS, 2)))
def test_loading_converts_the_moments(source, target, dtype):
    def optimizer(options, loading=None):
        made = fs.AdamW(np.zeros((9, 70), dtype), amsgrad=True, **options)
        if loading:
            made.load_state_dict(loading.state_dict())
        return made

    first = optimizer(source)
    for grad in normal(20, 9, 70, dtype=dtype):
        first.step(grad)
    second = optimizer(target, first)
    assert (second.state_bytes, second.steps) == (optimizer(target).state_bytes, 20)
    before, after = (optimizer({}, each).state_dict()["arrays"] for each in (first, second))
    assert (after["0.max_exp_avg_sq"] == before["0.max_exp_avg_sq"]).all()
    for name in ("0.exp_avg", "0.exp_avg_sq"):
        assert np.linalg.norm(after[name] - before[name]) < 0.03 * np.linalg.norm(before[name])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_master_value_survives_the_move_to_compact_moments(dtype):
    param, ones = np.ones(3, dtype), np.ones(3, dtype)
    full = fs.AdamW(param, learning_rate=1e-5, weight_decay=0)
    for _ in range(20):
        full.step(ones)
    compact = fs.AdamW(param, moments="bf16")
    compact.load_state_dict(full.state_dict())
    master = full.state_dict()["arrays"]["0.master"]
    residual = compact.state_dict()["arrays"]["0.master_residual"]
    assert (param == 1).all() and (master < 1).all()
    # Below 1, a step of float32 is 2**-24. float16's steps are counted from a little further out.
    assert 1 - master == pytest.approx(-residual * 2.0**-24, rel=0.25 if dtype is np.float16 else 0)


def test_named_state_follows_the_names():
    first = fs.AdamW({"a": normal(2), "b": normal(2)})
    first.step({"a": np.ones(2, np.float32), "b": None})
    second = fs.AdamW({"b": normal(2), "a": normal(2)})
    second.load_state_dict(first.state_dict())
    assert second.state_dict()["counts"] == [0, 1]


@pytest.mark.parametrize(
    ("params", "options", "edit", "message"),
    [
        ([normal(3, 4), normal(2, 3)], {}, {}, r"\(3, 4\).*\(2, 3\)"),
        ([normal(2, 3)], {}, {}, "2 parameters"),
        ([normal(2, 3), normal(3, 4, dtype=float)], {}, {}, "float64"),
        ([normal(2, 3), normal(3, 4)], {"amsgrad": True}, {}, "amsgrad"),
        ([normal(2, 3), normal(3, 4)], {}, {"version": 3}, "newer"),
        ([normal(2, 3), normal(3, 4)], {}, {"arrays": {}}, "missing"),
        ([normal(2, 3), normal(3, 4)], {}, {"counts": [1]}, "counters"),
    ],
)
def test_state_that_does_not_fit_changes_nothing(params, options, edit, message):
    source = fs.AdamW([normal(2, 3), normal(3, 4)], learning_rate=0.5)
    source.step([normal(2, 3), normal(3, 4)])
    target = fs.AdamW(params, **options)
    before = repr(target.state_dict())
    with pytest.raises(ValueError, match=message):
        target.load_state_dict({**source.state_dict(), **edit})
    assert repr(target.state_dict()) == before


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("moments", ["bf16", "8bit"])
@pytest.mark.parametrize("weights_come", ["first", "in place", "as a new array"])
def test_a_master_value_survives_the_move_to_full_moments(dtype, moments, weights_come, tmp_path):
    param, ones = np.ones((3, 100), dtype).T, np.ones((100, 3), dtype)
    compact = fs.AdamW(param, learning_rate=1e-5, weight_decay=0, moments=moments)
    for _ in range(20):
        compact.step(ones)
    compact.save(tmp_path / "state")
    params = {"w": param.copy("F") if weights_come == "first" else np.zeros_like(param)}
    full = fs.AdamW(params)
    full.load(tmp_path / "state")
    if weights_come == "in place":
        params["w"][:] = param
    elif weights_come == "as a new array":
        params["w"] = param.copy()
    if weights_come != "first":
        full.learning_rate = 0
        full.step({"w": ones})
    assert (params["w"] == 1).all()
    assert 1 - full.state_dict()["arrays"]["0.master"] == pytest.approx(2e-4, rel=0.03)
