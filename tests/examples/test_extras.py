"""The user's own columns follow their rows everywhere."""

import copy
import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ferrostep as fs
from ferrostep.cli import main

ROWS = np.arange(40)
TEXTS = [None if row % 7 == 0 else f'"é\n\\{row}\0' * (row % 3) for row in ROWS]
EXTRAS = {
    "id": 2**62 + ROWS,
    "y": np.float32(ROWS / 7),
    "box": np.int16(ROWS[:, None, None] + np.arange(6).reshape(2, 3)),
    "flag": ROWS % 3 == 0,
    "text": TEXTS,
}
DATA = fs.ExampleSet.from_arrays(ROWS[:, None], 1, ROWS % 3, ROWS + 1, extras=EXTRAS)
REAL = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
REAL += ["float16", "float32", "float64", ml_dtypes.bfloat16]


def check(data, keeps_types=True):
    """Each row's embedding is its number in DATA."""
    rows = data["embedding"][:, 0].astype(int)
    assert data["text"] == [TEXTS[row] for row in rows]
    for name in ("id", "y", "box", "flag"):
        np.testing.assert_array_equal(data[name], EXTRAS[name][rows], strict=keeps_types)


def read_lines(tmp_path, values, **options):
    lines = [f'{{"embedding":[0],"quality":1,"x":{value}}}' for value in values]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    return fs.ExampleSet.read(tmp_path / "a.jsonl", extras=["x"], **options)["x"]


OTHER = fs.ExampleSet.from_arrays(ROWS[:, None], extras=dict(reversed(EXTRAS.items())))
SETS = {
    "whole": DATA,
    "slice": DATA[5:30][2:9],
    "empty": DATA[:0],
    "filter": DATA.filter(route=1),
    "split": DATA.split(0.3, stratify=True)[1],
    "concat of views": fs.ExampleSet.concat([DATA[::3], DATA[4:9]]),
    "concat of sets": fs.ExampleSet.concat([DATA[::-3], OTHER, DATA[:0], OTHER[7:9]])[3:],
    "outcomes": fs.ExampleSet.from_outcomes(
        ROWS[:, None], {0: ROWS, 1: np.where(ROWS % 2, 1, np.nan)}, extras=EXTRAS, storage="disk"
    ),
}


@pytest.mark.parametrize("name", SETS)
def test_views_joins_and_copies(name):
    data = SETS[name]
    for each in data, pickle.loads(pickle.dumps(data)), copy.deepcopy(data):
        check(each)
        assert each == data and each.extras == tuple(EXTRAS)
    assert data.to_arrow()["text"].to_pylist() == data["text"]


@pytest.mark.parametrize("name", ["whole", "slice", "concat of sets", "outcomes"])
@pytest.mark.parametrize(
    "options", [{}, {"sampling": "weighted"}, {"batch_size": 2, "rank": 2, "world_size": 3}]
)
def test_batches(name, options):
    for batch in SETS[name].batches(**{"batch_size": 7, **options}):
        check(batch)
        check(pickle.loads(pickle.dumps(batch)))


def test_fields_answer_to_their_names():
    data = fs.ExampleSet.from_arrays([[1], [2]], route=["a", None], tags=[["x"], []])
    (batch,) = data.batches(shuffle=False)
    for each in data, batch:
        assert (each["route"], each["tags"], each["context"]) == (
            ["a", None],
            [["x"], []],
            [[], []],
        )
        assert each["weight"].tolist() == [1, 1] and each["activations"].tolist() == [[1], [2]]
        with pytest.raises(KeyError, match="id"):
            each["id"]
    assert "id" in DATA and "id" not in data and data[0] in data


def test_a_batchs_extra_is_changed_in_place():
    batch = next(iter(DATA.batches(shuffle=False)))
    batch["y"] *= 0
    assert not batch["y"].any() and not pickle.loads(pickle.dumps(batch))["y"].any()
    check(DATA)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "a.parquet", "a.arrow"])
@pytest.mark.parametrize("storage", ["auto", "disk", "shared"])
def test_files(name, storage, tmp_path):
    data = SETS["concat of sets"]
    data.write(tmp_path / name)
    back = fs.ExampleSet.read(tmp_path / name, extras=EXTRAS.keys(), storage=storage)
    check(back, keeps_types="json" not in name)
    assert back == data != fs.ExampleSet.read(tmp_path / name)


def test_other_libraries_read_them(tmp_path):
    DATA.write(tmp_path / "a.jsonl")
    DATA.write(tmp_path / "a.parquet")
    records = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert list(records[0]) == [*DATA[0].to_dict(), *EXTRAS]
    for rows in records, pl.read_parquet(tmp_path / "a.parquet").to_dicts():
        for name, values in EXTRAS.items():
            assert [row[name] for row in rows] == (values if name == "text" else values.tolist())
    for frame in pd.read_parquet(tmp_path / "a.parquet"), pl.read_parquet(tmp_path / "a.parquet"):
        check(fs.ExampleSet.from_arrow(frame, extras=list(EXTRAS)))


@pytest.mark.parametrize("dtype", [*REAL, "complex64", "complex128", "longdouble", ">i4"], ids=str)
@pytest.mark.parametrize("shape", [(), (2, 1), (0,)])
def test_every_type_is_kept(dtype, shape, tmp_path):
    values = np.arange(6 * np.prod(shape, dtype=int)).reshape(6, *shape).astype(dtype)[::2]
    data = fs.ExampleSet.from_arrays(np.ones((3, 1)), extras={"x": values})
    sets = [data, pickle.loads(pickle.dumps(data)), next(iter(data.batches(shuffle=False)))]
    for name in "a.parquet", "a.arrow":
        data.write(tmp_path / name)
        sets.append(fs.ExampleSet.read(tmp_path / name, extras=["x"]))
    for each in sets:
        assert each["x"].dtype.name == values.dtype.name and np.array_equal(each["x"], values)


@given(st.sampled_from(REAL[:-1]).flatmap(lambda dtype: arrays.arrays(dtype, (3, 2))))
def test_json_keeps_every_value(tmp_path_factory, values):
    path = tmp_path_factory.getbasetemp() / "values.jsonl"
    fs.ExampleSet.from_arrays(np.ones((3, 1)), extras={"x": values}).write(path)
    back = fs.ExampleSet.read(path, extras=["x"])["x"]
    np.testing.assert_equal(back.tolist(), values.tolist())


@pytest.mark.parametrize("repeats", [1, 30_000], ids=["one piece", "many pieces"])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1", "null", "0.5"], np.array([1, np.nan, 0.5])),
        (["null", "1", "2e0"], np.array([np.nan, 1, 2])),
        (["1", "18446744073709551615", "2"], np.uint64([1, 2**64 - 1, 2])),
        (["null", '"\\u00e9"', "null"], [None, "é", None]),
    ],
)
def test_a_json_columns_type_is_that_of_all_its_rows(values, expected, repeats, tmp_path):
    column = read_lines(tmp_path, np.repeat(values, repeats))
    np.testing.assert_array_equal(column, np.repeat(expected, repeats), strict=True)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", '"a"'], "line 2: x holds text, but earlier rows hold int64"),
        (["1"] * 60_000 + ["[1]"], r"line 60001: x holds int64 of shape \[1\]"),
        (["1"] * 60_000 + ["null"], "line 60001: x is null"),
        (["9007199254740993", "0.5"], "x: .*cannot hold 9007199254740993 exactly"),
        (["-1", "18446744073709551615"], "x: .*cannot hold -1"),
        (["1" * 30], "line 1: x: .*cannot hold"),
        (["[[1],[2,3]]"], "line 1: x: the lists differ in length"),
        (["[[],1]"], "line 1: x: the list"),
        (["[1,true]"], "line 1: x: the list mixes"),
        (['{"a":1}'], "line 1: x: it must hold text, numbers"),
        (['"\\ud800"'], "line 1: x"),
        (["[" * 10**5 + "]" * 10**5], "limit of 31"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_json_that_no_column_can_hold(values, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_lines(tmp_path, values)


def test_types_that_differ_are_widened_without_loss(tmp_path):
    def with_ids(ids):
        return fs.ExampleSet.from_arrays([[0]], extras={"id": ids})

    parts = [with_ids(np.int8([-3])), with_ids(np.uint32([2**32 - 1]))]
    parts[0].write(tmp_path / "a.parquet")
    parts[1].write(tmp_path / "b.arrow")
    for data in fs.ExampleSet.concat(parts), fs.ExampleSet.read(tmp_path, extras=["id"]):
        np.testing.assert_array_equal(data["id"], np.int64([-3, 2**32 - 1]), strict=True)
    for other, message in [(with_ids(["a"]), "id holds text"), (DATA, "one set has the extras")]:
        with pytest.raises(ValueError, match=message):
            fs.ExampleSet.concat([parts[0], other])


@pytest.mark.parametrize(
    ("extras", "error", "message"),
    [
        ({"id": [1]}, ValueError, "id has 1 rows"),
        ({"id": 1}, TypeError, "id must have one entry"),
        ({"id": [1, "a"]}, TypeError, "id must hold either"),
        ({"id": [2**53 + 1, 0.5]}, ValueError, "exactly"),
        ({"id": [[1], [1, 2]]}, ValueError, "same shape"),
        ({"id": np.array([1, 2], "datetime64[s]")}, TypeError, "id must hold numbers or text"),
        ({"Weight": [1, 2]}, ValueError, "another name"),
        ({"index": [1, 2]}, ValueError, "another name"),
        (["id"], TypeError, "extras must map"),
    ],
)
def test_refusals(extras, error, message):
    with pytest.raises(error, match=message):
        fs.ExampleSet.from_arrays([[0], [1]], extras=extras)


def test_arrows_own_kinds_of_column():
    tensors = np.arange(12, dtype=np.int8).reshape(2, 2, 3)
    table = DATA[:2].to_arrow().select(["embedding", "quality"])
    table = table.append_column("t", pa.FixedShapeTensorArray.from_numpy_ndarray(tensors))
    table = table.append_column("d", pa.array(["a", None]).dictionary_encode())
    data = fs.ExampleSet.from_arrow(table, extras=["t", "d"])
    assert (data["t"] == tensors).all() and data["d"] == ["a", None]
    with pytest.raises(ValueError, match="row 1: n has inner lists"):
        uneven = pa.array([[[1, 2], [3, 4]], [[1], [2, 3, 4]]])
        fs.ExampleSet.from_arrow(table.append_column("n", uneven), extras=["n"])


def test_the_commands_take_them(tmp_path, capsys):
    source, out = str(tmp_path / "a.parquet"), str(tmp_path / "b.jsonl")
    DATA.write(source)
    assert main(["convert", source, out, "--extra", "id", "--extra", "note=text"]) == 0
    assert fs.ExampleSet.read(out, extras=["note"])["note"] == TEXTS
    capsys.readouterr()
    assert main(["inspect", out, "--extra", "id", "--storage", "disk", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["extras"] == {"id": "int64"}


def test_a_version_2_pickle_opens():
    with (Path(__file__).parent / "samples/v2/objects.pickle").open("rb") as file:
        data, batch = pickle.load(file)
    assert data == DATA and batch.index.tolist() == [0, 1, 2]
    check(data)
    check(batch)
