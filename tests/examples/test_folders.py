"""Folders as other tools save them give the rows that those tools read back."""

import gzip
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import ferrostep as fs
from ferrostep.cli import main
from ferrostep.examples.formats import find_files


def frame(**columns):
    return pd.DataFrame({"embedding": [[0.0], [1.0], [2.0]], "quality": 1.0, **columns})


def save(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame().to_parquet(path)


WRITERS = {
    "pandas": lambda rows, path, by: rows.to_parquet(path, partition_cols=by),
    "polars": lambda rows, path, by: pl.from_pandas(rows).write_parquet(path, partition_by=by),
    "arrow": lambda rows, path, by: pyarrow.dataset.write_dataset(
        pa.Table.from_pandas(rows), path, format="ipc", partitioning=by, partitioning_flavor="hive"
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "route", [["a/b c", None, "é=%"], [10, -2, 10], ["007", "1", "1"], ["007", "x", "3000000000"]]
)
def test_partitions(writer, route, tmp_path):
    folder = tmp_path / "weight=9"
    WRITERS[writer](frame(route=route, day=[1, 2, 2]), folder, ["route", "day"])
    kind = "ipc" if writer == "arrow" else "parquet"
    if writer == "polars":
        # Its files hold the partitions' columns too.
        table = pl.read_parquet(folder, hive_partitioning=False)
    else:
        table = pyarrow.dataset.dataset(folder, format=kind, partitioning="hive").to_table()
    data, expected = (
        each[each.embedding[:, 0].argsort()]
        for each in (
            fs.ExampleSet.read(folder, extras=["day"]),
            fs.ExampleSet.from_arrow(table, extras=["day"]),
        )
    )
    assert data == expected and data.route[0] is not None and data.weight.tolist() == [1] * 3


def test_partitions_by_pattern_list_and_command(tmp_path):
    frame(route=["a", "b", "b"]).to_parquet(tmp_path / "in", partition_cols=["route"])
    files = sorted(tmp_path.glob("in/*/*.parquet"))
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out.jsonl")]) == 0
    for paths in tmp_path / "in/*/*.parquet", tmp_path / "in/**", files, tmp_path / "out.jsonl":
        assert fs.ExampleSet.read(paths).route == pq.read_table(files)["route"].to_pylist()
    assert fs.ExampleSet.read(find_files(tmp_path / "in")[1:]).route == ["b", "b"]
    assert fs.ExampleSet.read(files[0]).route == [None]


def test_partitioned_json_as_spark_writes_it(tmp_path):
    line = json.dumps({"embedding": [1], "quality": 1}) + "\n"
    parts = {"label=3": line, "label=4": "", "label=__HIVE_DEFAULT_PARTITION__": line}
    for name, text in parts.items():
        (tmp_path / "day=x" / name).mkdir(parents=True)
        (tmp_path / "day=x" / name / "part-00000.json").write_text(text)
    (tmp_path / "_SUCCESS").touch()
    data = fs.ExampleSet.read(tmp_path, columns={"route": "label"}, extras=["day"])
    assert data.route == ["3", None] and data["day"] == ["x", "x"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_partition_that_resembles_a_field(name, tmp_path):
    (tmp_path / "Route=a").mkdir()
    fs.ExampleSet.from_arrays([[1]]).write(tmp_path / "Route=a" / name)
    with pytest.raises(ValueError, match=r"Route.*did you mean"):
        fs.ExampleSet.read(tmp_path)
    assert fs.ExampleSet.read(tmp_path, columns={"route": "Route"}).route == ["a"]


def test_unfinished_work_is_passed_over(tmp_path):
    for name in "part-0.parquet", "_temporary/0/part-0.parquet", "_old.parquet", ".a/b.parquet":
        save(tmp_path / name)
    for paths in tmp_path, tmp_path / "**/*.parquet", tmp_path / "*":
        assert len(fs.ExampleSet.read(paths)) == len(pq.read_table(tmp_path)) == 3
    for paths in "_temporary", "_*.parquet", "_old.parquet", "**/_temporary/*/*":
        assert len(fs.ExampleSet.read(tmp_path / paths)) == 3


def test_patterns(tmp_path):
    for name in "a1.parquet", "a2.parquet", "a[1].parquet":
        save(tmp_path / name)
    assert len(fs.ExampleSet.read(f"{tmp_path}/a?.parquet")) == 6
    assert find_files(tmp_path / "a[1].parquet") == [tmp_path / "a[1].parquet"]
    with pytest.raises(FileNotFoundError, match=r"matches.*b\*"):
        fs.ExampleSet.read(tmp_path / "b*.parquet")


@pytest.mark.parametrize(
    ("sign", "name"),
    [
        ("_delta_log/00000000000000000000.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
def test_a_versioned_table_is_refused(sign, name, tmp_path):
    save(tmp_path / "table/day=1/part-0.parquet")
    (tmp_path / "table" / sign).parent.mkdir()
    (tmp_path / "table" / sign).write_text("{}")
    for paths in ".", "table", "table/day=1", "table/*/*.parquet", "**/*.parquet":
        with pytest.raises(ValueError, match=name):
            fs.ExampleSet.read(tmp_path / paths, on_error="skip")
    assert len(fs.ExampleSet.read([tmp_path / "table/day=1/part-0.parquet"])) == 3


def test_parts_with_no_rows(tmp_path):
    frame()[:0].to_parquet(tmp_path / "a.parquet")
    pd.DataFrame().to_parquet(tmp_path / "b.parquet")
    pyarrow.feather.write_feather(
        pa.table({"other": pa.array([], pa.int8())}), tmp_path / "c.arrow"
    )
    (tmp_path / "d.json").write_text("[]")
    with pytest.raises(ValueError, match=r"a\.parquet and 3 more.*no examples"):
        fs.ExampleSet.read(tmp_path)
    save(tmp_path / "bb.parquet")
    assert len(fs.ExampleSet.read(tmp_path)) == 3


def test_a_part_with_no_valid_row_is_skipped(tmp_path):
    frame(quality=7).to_parquet(tmp_path / "a.parquet")
    save(tmp_path / "b.parquet")
    with pytest.warns(UserWarning, match=r"a\.parquet: row 2: quality"):
        assert len(fs.ExampleSet.read(tmp_path, on_error="skip")) == 3


def test_a_fault_in_a_late_shard_stops_the_other_threads(tmp_path):
    rows = fs.ExampleSet.from_arrays([[0.5] * 1000] * 1000)
    for number in range(8):
        rows.write(tmp_path / f"{number}.parquet")
    save(tmp_path / "2.parquet")
    with pytest.raises(ValueError, match=r"2\.parquet: row 0: embedding has 1 values"):
        fs.ExampleSet.read(tmp_path)


@pytest.mark.parametrize("zeros", [1, 512, 100_000])
def test_gzip_padded_with_zeros(zeros, tmp_path):
    member = gzip.compress(b'{"embedding":[1],"quality":1}\n')
    (tmp_path / "a.jsonl.gz").write_bytes(member * 2 + bytes(zeros))
    assert len(fs.ExampleSet.read(tmp_path)) == 2
    (tmp_path / "a.jsonl.gz").write_bytes(member + bytes(zeros) + b"other")
    with pytest.raises(ValueError, match="gzip"):
        fs.ExampleSet.read(tmp_path)
