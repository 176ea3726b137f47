"""The containers that hold the NumPy class's parameters."""

import collections
import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import ferrostep as fs

from support import normal

Layer = collections.namedtuple("Layer", "w b")

NESTINGS = {
    "tuples in a list": lambda a, b, c, d: [(a, b), (c, d)],
    "dicts in a list": lambda a, b, c, d: [{"w": a, "b": b}, {"w": c, "b": d}],
    "flax": lambda a, b, c, d: {"params": {"one": {"w": a, "b": b}, "two": {"w": c, "b": d}}},
    "stax": lambda a, b, c, d: (Layer(a, b), (), None, [Layer(c, None), d]),
    "numbers as keys": lambda a, b, c, d: {0: a, 1: b, 2: c, 3: d},
}


def arrays(seed=0):
    return list(normal(4, 5, seed=seed))


def stepped(params, arrange, steps=range(1, 4)):
    optimizer = params if isinstance(params, fs.AdamW) else fs.AdamW(params, learning_rate=0.1)
    for step in steps:
        optimizer.step(arrange(*arrays(step)))
    return optimizer


def listed(*leaves):
    return list(leaves)


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_any_nesting_steps_and_resumes_as_a_flat_list_does(nest):
    flat, nested = arrays(), arrays()
    stepped(flat, listed)
    first = stepped(nest(*nested), nest, [1])
    second = fs.AdamW(first.params)
    second.load_state_dict(first.state_dict())
    nested, third = pickle.loads(pickle.dumps((nested, stepped(second, nest, [2]))))
    stepped(third, nest, [3])
    assert np.array_equal(flat, nested)


def test_nested_gradients_go_by_key_and_none_skips_a_branch():
    params = {"one": {"w": np.zeros(1), "b": np.zeros(1)}, "two": [np.zeros(1), np.zeros((2, 1))]}
    optimizer, one = fs.AdamW(params, learning_rate=1), np.ones(1)
    optimizer.step({"two": None, "one": {"b": -one, "w": one}})
    optimizer.step({"two": (None, fs.Rows([1], [one])), "one": None})
    assert (params["one"]["w"][0], params["one"]["b"][0]) == pytest.approx((-1, 1))
    assert optimizer.state_dict()["counts"] == [1, 1, 0, 1]


def test_groups_may_share_branches_or_repeat_positions():
    def by_kind(a, b, c, d):
        return [{"params": {"one": {"w": a}, "two": {"w": c}}}, {"params": {"one": {"b": b}}}]

    flat, named, placed = arrays(), arrays(), arrays()
    stepped(flat, listed)
    stepped(by_kind(*named), lambda a, b, c, d: {"one": {"w": a, "b": b}, "two": {"w": c}})
    groups = [{"params": [tuple(placed[:2])]}, {"params": [tuple(placed[2:])]}]
    stepped(groups, lambda a, b, c, d: [[(a, b)], [(c, d)]])
    assert np.array_equal(flat[:3], named[:3]) and np.array_equal(flat, placed)


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        ({"a": [np.ones(1)]}, ValueError, "lacks.*a/1"),
        ({"a": [np.ones(1)] * 3}, ValueError, "has.*a/2"),
        ({"a": np.ones((2, 1))}, ValueError, "has.*'a'"),
        ([np.ones(1)] * 2, ValueError, "has.*'0'"),
        (np.ones(1), TypeError, "nested like params"),
        ({"a": [np.ones(1), np.full(1, np.nan)]}, FloatingPointError, "a/1"),
    ],
)
def test_gradients_of_another_nesting_are_refused(grads, error, message):
    params = {"a": [np.zeros(1), np.zeros(1)]}
    with pytest.raises(error, match=message):
        fs.AdamW(params).step(grads)
    assert not np.any(params["a"])


def test_two_paths_with_one_name_are_refused():
    with pytest.raises(ValueError, match=r"a/b.*twice"):
        fs.AdamW({"a/b": np.ones(1), "a": {"b": np.ones(1)}})


def clip(array):
    return np.clip(array, -0.5, 0.5)


REPLACEMENTS = {
    "dict": (lambda a: {"a": a}, lambda p: p.update(a=clip(p["a"])), lambda p: p["a"]),
    "list": (lambda a: [a], lambda p: p.__setitem__(0, clip(p[0])), lambda p: p[0]),
    "tuple in a list": (
        lambda a: [(a,)],
        lambda p: p.__setitem__(0, (clip(p[0][0]),)),
        lambda p: p[0][0],
    ),
    "dict in a tuple": (
        lambda a: ({"a": a},),
        lambda p: p[0].update(a=clip(p[0]["a"])),
        lambda p: p[0]["a"],
    ),
    "other mapping": (
        lambda a: collections.UserDict(a=a),
        lambda p: p.update(a=clip(p["a"])),
        lambda p: p["a"],
    ),
}


def clipped_in_place():
    param = normal(5)
    optimizer = fs.AdamW(param, learning_rate=0.1)
    for grad in arrays(1):
        param[:] = clip(param)
        optimizer.step(grad)
    return param


@pytest.mark.parametrize(("nest", "replace", "find"), REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_an_array_that_replaces_an_entry_is_trained(nest, replace, find):
    params = nest(first := normal(5))
    optimizer = fs.AdamW(params, learning_rate=0.1)
    for grad in arrays(1):
        replace(params)
        optimizer.step(nest(grad))
    assert (find(params) == clipped_in_place()).all() and find(optimizer.params) is find(params)
    assert (first == normal(5)).all()


@pytest.mark.parametrize("way", ["values", "group", "in a group", "own params", "copied together"])
def test_a_replacement_is_noticed_by_every_way_in(way):
    key = "params" if way == "group" else "a"
    holder = {key: normal(5)}
    given = {"values": holder.values(), "group": [holder], "in a group": [{"params": holder}]}
    optimizer = fs.AdamW(given.get(way, holder), learning_rate=0.1)
    if way == "copied together":
        holder, optimizer = copy.deepcopy((holder, optimizer))
    for grad in arrays(1):
        holder = optimizer.params if way == "own params" else holder
        holder[key] = clip(holder[key])
        optimizer.step([grad] if way in given else {"a": grad})
    assert (holder[key] == clipped_in_place()).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"b": np.zeros(2, np.float32)}, TypeError, '"b" was replaced by a float32'),
        ({"b": np.zeros(3)}, ValueError, r'"b" was replaced.*\(3,\)'),
        ({"b": 0.5}, TypeError, '"b" must be a NumPy array'),
        ({"b": None}, ValueError, "gained or lost.*'b'"),
        ({"b": np.zeros(2), "c": np.zeros(2)}, ValueError, "gained or lost.*'c'"),
        ({"b": np.broadcast_to(0.0, 2)}, ValueError, '"b" is read-only'),
    ],
)
def test_a_replacement_that_does_not_fit_changes_nothing(change, error, message):
    start = {"a": np.zeros(2), "b": np.zeros(2)}
    params, grads = dict(start), {"a": np.ones(2), "b": np.ones(2)}
    optimizer = fs.AdamW(params)
    params.update(change)
    with pytest.raises(error, match=message):
        optimizer.step(grads)
    assert optimizer.steps == 0 and not params["a"].any()
    params.clear()
    params.update(start)
    optimizer.step(grads)
    assert start["b"].all()


def test_a_file_that_makes_new_arrays_is_read_once(tmp_path):
    np.savez(tmp_path / "weights", a=np.zeros(1))
    with np.load(tmp_path / "weights.npz") as file:
        optimizer = fs.AdamW(file, learning_rate=1, weight_decay=0)
    for _ in range(2):
        optimizer.step({"a": np.ones(1)})
    assert optimizer.params["a"][0] == pytest.approx(-2)


def test_a_container_that_holds_its_optimizer_is_freed():
    params = {"a": np.zeros(1)}
    params["optimizer"] = fs.AdamW(params)
    alive = weakref.ref(params["optimizer"])
    del params
    gc.collect()
    assert alive() is None
