"""A label, a null and a left-out field mean the same by every way in."""

import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import ferrostep as fs

X = [[0.0], [1.0], [2.0]]


def _records(table):
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


WRITERS = {
    "a.jsonl": lambda table, path: path.write_text("\n".join(map(json.dumps, _records(table)))),
    "a.json": lambda table, path: path.write_text(json.dumps(_records(table), indent=1)),
    # An escape in a key is left to the general parser.
    "escaped.jsonl": lambda table, path: path.write_text(
        "\n".join(json.dumps({"é": 0, **record}) for record in _records(table))
    ),
    "a.parquet": lambda table, path: pq.write_table(pa.table(table), path, row_group_size=2),
    "a.arrow": lambda table, path: pyarrow.feather.write_feather(pa.table(table), path),
}
TABLES = {"arrow": pa.table, "pandas": pd.DataFrame, "polars": pl.DataFrame}


@pytest.fixture(params=[*WRITERS, *TABLES])
def read(request, tmp_path):
    def read(table, **options):
        if request.param in TABLES:
            return fs.ExampleSet.from_arrow(TABLES[request.param](table), **options)
        WRITERS[request.param](table, tmp_path / request.param)
        return fs.ExampleSet.read(tmp_path / request.param, **options)

    return read


def three(**fields):
    return {"embedding": X, "quality": [1.0] * 3, **fields}


@pytest.mark.parametrize("route", [[1, None, 2], [1.0, None, 2.0], ["1", None, "2"]])
def test_whole_numbers_are_labels(route, read):
    assert read(three(route=route)).route == ["1", None, "2"]


@pytest.mark.parametrize(
    "route",
    [
        [np.int8(1), None, 2],
        np.array([1, np.nan, 2]),
        np.float32([1, np.nan, 2]),
        np.ma.array([1, 5, 2], mask=[0, 1, 0]),
        pd.read_csv(io.StringIO("route,x\n1,0\n,0\n2,0"))["route"],
        pd.Series([1, None, 2], dtype="Int64", index=[5, 0, 1]),
        pd.Series(["1", None, "2"], dtype="category"),
        pl.Series([1, None, 2]),
        pa.array([1, None, 2]),
    ],
    ids=lambda route: type(route).__name__,
)
def test_routes_in_arrays(route):
    data = fs.ExampleSet.from_arrays(X, route=route)
    assert data.route == ["1", None, "2"] and data.filter(route=2).route == ["2"]


def test_integer_labels_keep_every_digit():
    routes = np.array([2**63 - 1, -1, 0])
    assert fs.ExampleSet.from_arrays(X, route=routes).route == list(map(str, routes))
    assert fs.ExampleSet.from_arrays(X, route=7).route == ["7"] * 3
    assert fs.TrainingExample.from_json('{"embedding":[1],"quality":1,"route":1}').route == "1"


def test_nulls_are_as_if_left_out(read):
    fields = {"weight": [2, None, 0], "reward": [None, 3, None], "tags": [[4], None, []]}
    expected = [
        fs.TrainingExample([0], 1, weight=2, tags=["4"]),
        fs.TrainingExample([1], 1, reward=3),
        fs.TrainingExample([2], 1, weight=0),
    ]
    assert list(read(three(**fields))) == list(fs.ExampleSet.from_arrays(X, **fields)) == expected
    assert read(three(weight=[None] * 3)).weight.tolist() == [1, 1, 1]


BAD_MIDDLE = [
    ({"tags": [["a"], ["b", None], []]}, "tags: the list holds a null"),
    ({"context": [["a"], [None], []]}, "context: the list holds a null"),
    ({"route": [1.0, 1.5, 2.0]}, "route: 1.5 is neither"),
    ({"route": [1.0, 2.0**60, 2.0]}, "route: .* exact whole number"),
    ({"quality": [1.0, None, 1.0]}, "quality is null"),
]


@pytest.mark.parametrize(("fields", "message"), BAD_MIDDLE)
def test_a_bad_row_is_named_or_skipped(fields, message, read):
    for load in read, lambda table, **options: fs.ExampleSet.from_arrays(**table, **options):
        with pytest.raises(ValueError, match=rf"(row 1|line \d+|example 2): {message}"):
            load(three(**fields))
        with pytest.warns(UserWarning, match=message):
            data = load(three(**fields), on_error="skip")
        assert data.embedding.tolist() == [[0], [2]] and len(data.skipped) == 1


def test_a_source_with_no_quality_says_what_to_pass(read):
    table = {"text": ["a", "b", "c"], "embedding": X}
    with pytest.raises(ValueError, match=r"\{'quality': None\}"):
        read(table)
    assert read(table, columns={"quality": None}) == fs.ExampleSet.from_arrays(X)


def test_columns_are_placed_shared_and_ignored(read):
    table = three(vector=X[::-1], score=[0.5, 0.25, 0], label=[3, 4, 3], Weight=[9] * 3)
    table |= {"route": [[]] * 3, "tags": ["not a list"] * 3}
    columns = {"embedding": "vector", "quality": "score", "reward": "score", "route": "label"}
    data = read(table, columns=columns | {"tags": None, "weight": None}, extras=["label"])
    assert data == fs.ExampleSet.from_arrays(
        X[::-1], table["score"], [3, 4, 3], reward=table["score"], extras={"label": [3, 4, 3]}
    )


@pytest.mark.parametrize(
    "options", [{"columns": {"route": "lable"}}, {"extras": ["lable"]}, {"extras": "lable"}]
)
def test_a_name_that_no_row_has_is_refused(options, read):
    with pytest.raises(ValueError, match="'lable'"):
        read(three(label=[1, 2, 3]), **options)


def test_nulls_in_extras(read):
    table = three(text=[None, "a", ""], y=[None, 0.5, 1.0], v=[[1.0, None], None, [2.0, 3.0]])
    data = read(table, extras=["text", "y", "v"])
    assert data["text"] == [None, "a", ""]
    np.testing.assert_equal(data["y"], [np.nan, 0.5, 1])
    np.testing.assert_equal(data["v"], [[1, np.nan], [np.nan] * 2, [2, 3]])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[1], None, [3]], "id is null, which int64"),
        ([True, None, False], "id is null, which bool"),
        ([[1, 2], [3], [4, 5]], "id .*earlier rows"),
    ],
)
def test_a_bad_extra_is_named_or_skipped(values, message, read):
    with pytest.raises(ValueError, match=rf"(row 1|line 2|example 2): {message}"):
        read(three(id=values), extras=["id"])
    with pytest.warns(UserWarning, match=message):
        data = read(three(id=values), extras=["id"], on_error="skip")
    assert data["id"].tolist() == values[::2] and data.embedding.tolist() == X[::2]
    assert next(iter(data.batches(shuffle=False)))["id"].tolist() == values[::2]


@pytest.mark.parametrize(
    "ids", [pd.Series([2**62 + 1, None, 3], dtype="Int64"), pl.Series([2**62 + 1, None, 3])]
)
def test_a_null_never_makes_floats_of_ids(ids):
    with pytest.warns(UserWarning, match="row 1: id is null"):
        data = fs.ExampleSet.from_arrays(X, extras={"id": ids}, on_error="skip")
    assert data["id"].tolist() == [2**62 + 1, 3]


def test_a_frames_index_can_be_an_extra():
    frame = pd.DataFrame(three(id=[7, 8, 9])).set_index("id")
    assert fs.ExampleSet.from_arrow(frame, extras=["id"])["id"].tolist() == [7, 8, 9]


def test_a_frames_columns_can_be_numbers():
    options = {"columns": {"embedding": 0, "quality": None}, "extras": {"id": 1}}
    data = fs.ExampleSet.from_arrow(pd.DataFrame({0: X, 1: [7, 8, 9]}), **options)
    assert data == fs.ExampleSet.from_arrays(X, extras={"id": [7, 8, 9]})
