import itertools
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ferrostep as fs

from support import normal

GOOD = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        ({"a": GOOD, "b": GOOD * np.nan}, FloatingPointError, '"b"'),
        ({"a": GOOD, "b": np.float32([0, 0, 0, np.inf])}, FloatingPointError, "element 3"),
        ({"a": GOOD, "b": np.ones(4)}, TypeError, "float64"),
        ({"a": GOOD, "b": GOOD.astype(">f4")}, TypeError, ">f4"),
        ({"a": GOOD, "b": [1, 1, 1, 1]}, TypeError, "NumPy array"),
        ({"a": GOOD, "b": np.ma.array(GOOD, mask=True)}, TypeError, "masked"),
        ({"a": GOOD, "b": GOOD.reshape(2, 2)}, ValueError, r"\(4,\).*\(2, 2\)"),
        ({"a": GOOD}, ValueError, "lacks.*'b'"),
        ({"a": GOOD, "b": GOOD, "c": GOOD}, ValueError, "'c'"),
        ([GOOD, GOOD], TypeError, "dict"),
        ("its own parameter", ValueError, "overlap"),
        ("another parameter", ValueError, "overlap"),
    ],
)
def test_a_step_that_raises_changes_nothing(grads, error, message):
    params = {"a": normal(4), "b": normal(4)}
    optimizer = fs.AdamW(params)
    optimizer.step({"a": GOOD, "b": GOOD})

    def everything():
        return repr((params, optimizer.state_dict()))

    before = everything()
    if isinstance(grads, str):
        grads = {"a": GOOD, "b": params["b" if "own" in grads else "a"]}
    with pytest.raises(error, match=message):
        optimizer.step(grads)
    assert everything() == before


def test_unchecked_nan_goes_through():
    param = np.zeros(2, np.float32)
    fs.AdamW(param, check_finite=False).step(np.float32([np.nan, 1]))
    assert np.isnan(param[0]) and param[1] < 0


@pytest.mark.parametrize(
    ("params", "options", "error", "message"),
    [
        ([GOOD, GOOD], {}, ValueError, "overlap"),
        ([GOOD[:3], GOOD[2:]], {}, ValueError, "overlap"),
        (np.lib.stride_tricks.as_strided(GOOD, (2, 2), (4, 4)), {}, ValueError, "itself"),
        (np.frombuffer(bytes(8), np.float32), {}, ValueError, "read-only"),
        (np.arange(3), {}, TypeError, "int64"),
        ([[1.0]], {}, TypeError, "NumPy array"),
        ([], {}, ValueError, "no parameters"),
        (GOOD, {"lr": 1}, TypeError, "learning_rate"),
        (GOOD, {"moments": "4bit"}, ValueError, "8bit"),
        (GOOD, {"max_grad_norm": 0}, ValueError, "max_grad_norm"),
        (GOOD, {"config": {}}, TypeError, "TrainingConfig"),
        (GOOD, {"schedule": fs.Schedule(decay="cosine")}, ValueError, "total_steps"),
        ([{"params": GOOD, "lr": 1}], {}, ValueError, "learning_rate"),
        ([{"params": GOOD, "beta2": 1}], {}, ValueError, "beta2"),
    ],
)
def test_bad_arguments(params, options, error, message):
    with pytest.raises(error, match=message):
        fs.AdamW(params, **options)


def test_later_mistakes():
    param = normal(4)
    optimizer = fs.AdamW(param)
    with pytest.raises(ValueError, match="beta1"):
        optimizer.beta1 = 1
    with pytest.raises(AttributeError):
        optimizer.lr = 1
    with pytest.raises(ValueError, match="2 gradients"):
        optimizer.step([GOOD, GOOD])
    param.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        optimizer.step(GOOD)
    assert (optimizer.beta1, optimizer.steps) == (0.9, 0)


@given(st.lists(st.tuples(st.slices(6), st.slices(7), st.booleans()), min_size=2, max_size=4))
def test_overlap_is_judged_exactly(cuts):
    buffer = np.zeros((6, 7), np.float32)
    views = [
        buffer[rows, columns].T if flip else buffer[rows, columns] for rows, columns, flip in cuts
    ]
    for view in views:
        view += 1
    if buffer.max() > 1:
        with pytest.raises(ValueError, match="overlap"):
            fs.AdamW(views)
    else:
        assert fs.AdamW(views).steps == 0


def test_many_views_of_one_matrix_clash_exactly_when_they_share_an_element():
    random, matrix, verdicts = np.random.default_rng(0), np.zeros((9, 24), np.float32), []
    for _ in range(1500):
        views = []
        for row, column, rows, columns, step in random.integers([9, 24, 9, 3, 3], size=(4, 5)):
            view = matrix[row : row + rows + 1 : step + 1, column : column + columns + 1]
            views.append([view, view.T, view[::-1]][step])
        verdicts.append(any(np.shares_memory(*pair) for pair in itertools.combinations(views, 2)))
        with pytest.raises(ValueError, match="overlap") if verdicts[-1] else nullcontext():
            fs.AdamW(views)
    assert 0.1 < np.mean(verdicts) < 0.9
