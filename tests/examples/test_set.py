import copy
import pickle
from collections import Counter

import numpy as np
import pytest

import ferrostep as fs

from support import clustered, normal, varied_examples

EXAMPLES = varied_examples()
DATA = fs.ExampleSet(EXAMPLES)


def test_rows_and_columns():
    assert list(DATA) == EXAMPLES and DATA[-1] == DATA[np.int64(29)] == EXAMPLES[-1]
    assert DATA.embedding.tolist() == [example.embedding for example in EXAMPLES]
    assert DATA.reward.tolist() == [example.get_reward() for example in EXAMPLES]
    assert DATA.route == [example.route for example in EXAMPLES]
    assert list(DATA[20:3:-4][[1, -1]]) == [EXAMPLES[16], EXAMPLES[4]]
    for row in (30, -31, [30]):
        with pytest.raises(IndexError):
            DATA[row]
    with pytest.raises(ValueError, match="read-only"):
        DATA.weight[0] = 1


@pytest.mark.parametrize(
    "data", [DATA, DATA[::3], DATA[:0], fs.ExampleSet.concat([DATA[5:], DATA])], ids=len
)
def test_copies_are_equal(data):
    for other in (pickle.loads(pickle.dumps(data)), copy.deepcopy(data)):
        assert list(other) == list(data) and other == data and other.width == 4


def test_columns_are_built_once():
    view = DATA[::2]
    assert np.shares_memory(view.embedding, view.embedding)
    assert np.shares_memory(view.reward, view.reward)


def test_from_arrays_takes_all_nine_fields():
    columns = {
        field: [getattr(example, field) for example in EXAMPLES] for field in EXAMPLES[0].to_dict()
    }
    assert list(fs.ExampleSet.from_arrays(**columns)) == EXAMPLES


def test_shared_arrays_are_not_copied(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (10, 6))
    mapped[:] = normal(10, 6)
    for array in (mapped, mapped[::2, 1:4], normal(10, 6)):
        data = fs.ExampleSet.from_arrays(array, storage="shared")
        assert np.shares_memory(data.embedding, array) and (data.embedding == array).all()


@pytest.mark.parametrize(
    "array",
    [normal(5, 3, dtype=float), normal(3, 5).T, normal(5, 3)[::-1], np.eye(3, dtype=int), [[1, 2]]],
)
def test_from_arrays_converts_the_rest(array):
    assert (fs.ExampleSet.from_arrays(array).embedding == np.float32(array)).all()


def test_views_share_their_parents_memory():
    array = np.zeros((10, 2), np.float32)
    views = fs.ExampleSet.from_arrays(array, storage="shared").filter(min_quality=0.5).split(0.5)
    array[:] = 7
    assert all((view.embedding == 7).all() for view in views)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"embedding": [[1, 1], [1, np.nan]]}, ValueError, r"row 1: embedding\[1\]"),
        ({"embedding": [[1, 1], [1e39, 1]]}, ValueError, r"row 1: embedding\[0\]"),
        ({"embedding": [[1, 1], [1]]}, ValueError, "embedding.*different lengths"),
        ({"embedding": [1, 1]}, ValueError, "shape"),
        ({"embedding": np.zeros((2, 0))}, ValueError, "empty"),
        ({"embedding": [["a"], ["b"]]}, TypeError, "embedding"),
        ({"embedding": np.ma.array([[1], [2]], mask=True)}, ValueError, "masked"),
        ({"quality": [1, 2]}, ValueError, "row 1: quality"),
        ({"quality": [1]}, ValueError, "quality has 1 rows"),
        ({"weight": [1, np.nan]}, ValueError, "row 1: weight"),
        ({"reward": [None, np.nan]}, ValueError, "row 1: reward"),
        ({"route": ["a"]}, ValueError, "route has 1 rows"),
        ({"route": [b"a", b"b"]}, TypeError, "route"),
        ({"route": [1, 2.5]}, ValueError, "row 1: route: 2.5"),
        ({"tags": ["en", "de"]}, TypeError, "tags"),
    ],
)
def test_from_arrays_names_the_fault(fields, error, message):
    with pytest.raises(error, match=message):
        fs.ExampleSet.from_arrays(**{"embedding": np.ones((2, 2)), **fields})


def test_examples_must_have_one_width():
    with pytest.raises(ValueError, match=r"row 1.* 2 values.* 4"):
        fs.ExampleSet([EXAMPLES[0], fs.TrainingExample([1, 2], 1)])


@pytest.mark.parametrize(
    ("conditions", "passes"),
    [
        ({"tags": "en"}, lambda e: "en" in e.tags),
        ({"tags": ["😀", "en"]}, lambda e: len(e.tags) == 2),
        ({"tags": "unknown"}, lambda e: False),
        ({"route": ["small", ""]}, lambda e: e.route in ("small", "")),
        ({"context": "turn 4"}, lambda e: "turn 4" in e.context),
        ({"min_quality": 0.7, "max_quality": 0.9}, lambda e: 0.65 < e.quality < 0.95),
        (
            {"mask": DATA.weight > 3, "route": "small"},
            lambda e: e.weight > 3 and e.route == "small",
        ),
    ],
)
def test_filter(conditions, passes):
    assert list(DATA.filter(**conditions)) == list(filter(passes, EXAMPLES))


def test_split():
    data = clustered(1000, routes="aaaaaaabbc")
    rest, held_out = data.split(0.2, seed=1, stratify=True)
    assert (len(rest), len(held_out)) == (800, 200)
    assert {*rest, *held_out} == set(data)
    for route, count in Counter(data.route).items():
        assert abs(held_out.route.count(route) - 0.2 * count) <= 1
    assert data.split(0.2, seed=1)[1] == data.split(0.2, seed=1)[1] != data.split(0.2, seed=2)[1]
    for fraction in (0, 1, 1e-9, float("nan")):
        with pytest.raises(ValueError, match="fraction"):
            data.split(fraction)


def test_summary():
    summary = DATA[:4].summary()
    assert summary["quality"] == {"rows": 4, "min": 0, "median": 0.15, "mean": 0.15, "max": 0.3}
    assert summary["attention"] == {"rows": 2, "min_width": 1, "max_width": 2}
    assert (summary["rows_without_route"], summary["tags"]) == (1, {"en": 3, "😀": 1})


def test_odd_indices_are_refused_or_mean_the_row():
    data = fs.ExampleSet(varied_examples())
    assert data[np.array(2)] == data[2]
    for index in 10**30, np.uint64(2**64 - 1), np.array([2**64 - 1], np.uint64):
        with pytest.raises(IndexError, match="out of range"):
            data[index]
    with pytest.raises(TypeError, match="rows must be"):
        data[True]


def test_concat_takes_views_of_several_sets_in_any_order():
    examples = varied_examples()
    a, b = fs.ExampleSet(examples[:12]), fs.ExampleSet(examples[12:])
    parts = [a[3:5], b, a[:0], b[::4], a, a[[7, 7]]]
    assert list(fs.ExampleSet.concat(parts)) == [example for part in parts for example in part]
    assert list(fs.ExampleSet.concat([a, b, a])) == examples + examples[:12]


def test_outcomes_give_one_example_for_each_route_tried():
    x = normal(3, 4)
    data = fs.ExampleSet.from_outcomes(x, {"weak": [0, np.nan, 1], "strong": [1, 0.5, np.nan]})
    assert data.route == ["weak", "strong", "strong", "weak"]
    assert data.reward.tolist() == [0, 1, 0.5, 1] and (data.embedding == x[[0, 0, 1, 2]]).all()


def test_outcomes_store_the_inputs_once():
    x = normal(2, 4)
    data = fs.ExampleSet.from_outcomes(x, {1: [0, None], 2: [1, 1]}, storage="shared")
    x[:] = 7
    assert data.route == ["1", "2", "2"] and (data.embedding == 7).all()


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        ({"a": [1]}, r"outcomes\['a'\] has 1 rows"),
        ({"a": [1, np.inf]}, '"a", row 1: reward'),
        ({"a": [np.nan] * 2}, "no route has an outcome"),
        ({1: [1, 1], "1": [1, 1]}, 'two of the outcomes are for the route "1"'),
    ],
)
def test_bad_outcomes(outcomes, message):
    with pytest.raises(ValueError, match=message):
        fs.ExampleSet.from_outcomes([[0], [1]], outcomes)
