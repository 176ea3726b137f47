import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ferrostep as fs

from support import normal, python, varied_examples

EXAMPLES = varied_examples()
DATA = fs.ExampleSet(EXAMPLES)
RECORDS = [example.to_dict() for example in EXAMPLES]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_all_fields_survive_a_file(name, tmp_path):
    DATA.write(tmp_path / name)
    assert list(fs.ExampleSet.read(tmp_path / name)) == EXAMPLES
    whole = (tmp_path / name).read_bytes()
    for end in (0, 5, len(whole) // 2, len(whole) - 1):
        (tmp_path / name).write_bytes(whole[:end])
        with pytest.raises(ValueError, match=name):
            fs.ExampleSet.read(tmp_path / name)


def test_to_arrow_gives_the_records():
    assert DATA.to_arrow().to_pylist() == RECORDS
    assert DATA[::7].to_arrow().to_pylist() == RECORDS[::7]


@pytest.mark.parametrize(
    "make",
    [
        pa.Table.from_pylist,
        lambda rows: pa.concat_tables(
            [pa.Table.from_pylist(rows).slice(start, 10) for start in (0, 10, 20)]
        ),
        lambda rows: pa.concat_tables([DATA.to_arrow().slice(start, 15) for start in (0, 15)]),
        pa.RecordBatch.from_pylist,
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).astype({"route": "category"}),
        pl.DataFrame,
        lambda rows: pl.DataFrame(rows).with_columns(pl.col("route").cast(pl.Categorical)),
    ],
)
def test_tables_come_in(make):
    assert list(fs.ExampleSet.from_arrow(make(RECORDS))) == EXAMPLES


def test_other_column_names():
    table = pa.table({"vector": [[1.0], [2.0]], "label": [3, 4], "text": ["a", "b"]})
    columns = {"embedding": "vector", "route": "label", "quality": None}
    assert fs.ExampleSet.from_arrow(table, columns=columns)[1] == fs.TrainingExample(
        [2], 1, route="4"
    )


@pytest.mark.parametrize(
    ("fields", "columns", "message"),
    [
        ({"embedding": [[1.0], None]}, None, "row 1: embedding is null"),
        ({"embedding": [[1.0], [None]]}, None, r"row 1: embedding\[0\]"),
        ({"embedding": [[1.0], [1.0, 2.0]]}, None, "row 1: embedding has 2 values"),
        ({"quality": [1, None]}, None, "row 1: quality"),
        ({"reward": [None, float("nan")]}, None, "row 1: reward"),
        ({"tags": [[], [None]]}, None, "tags"),
        ({"Route": ["a", "b"]}, None, "did you mean 'route'"),
        ({}, {"route": "label"}, "no column 'label'"),
        ({}, {"embeding": "embedding"}, 'did you mean "embedding"'),
    ],
)
def test_faults_are_named(fields, columns, message):
    table = pa.table({"embedding": [[1.0], [2.0]], "quality": [1, 1], **fields})
    with pytest.raises(ValueError, match=message):
        fs.ExampleSet.from_arrow(table, columns=columns)


def test_bad_rows_can_be_skipped():
    table = pa.table({"embedding": [None, [1.0], [2.0], [3.0]], "quality": [1, 1, 7, 1]})
    with pytest.warns(UserWarning, match="skipped 2"):
        assert fs.ExampleSet.from_arrow(table, on_error="skip").embedding.tolist() == [[1], [3]]


def test_shared_vectors_are_not_copied():
    array = normal(10, 4)
    table = fs.ExampleSet.from_arrays(array, storage="shared").to_arrow()
    assert np.shares_memory(fs.ExampleSet.from_arrow(table, storage="shared").embedding, array)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_an_arrow_file_of_many_batches_trains_from_its_mapping(writer, tmp_path):
    table = fs.ExampleSet.from_arrays(normal(1000, 1024)).to_arrow()
    with writer(str(tmp_path / "big.arrow"), table.schema) as file:
        for _ in range(50):
            file.write_table(table)
    code = """
        import re, sys, pyarrow.compute, pandas, ferrostep as fs
        def private_kb():
            return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])
        before = private_kb()
        data = fs.ExampleSet.read(sys.argv[1], storage="shared")
        fs.ContinuousTokenizer(1024, 2).train(data, fs.TrainingConfig(num_epochs=1))
        print(len(data), private_kb() - before < 50_000)
    """
    assert python(code, tmp_path / "big.arrow") == "50000 True"


def test_a_slice_of_a_table_gives_those_rows():
    data = fs.ExampleSet(varied_examples())
    table = data.to_arrow()
    table.validate(full=True)
    assert fs.ExampleSet.from_arrow(table.slice(7, 11)) == data[7:18]


def test_row_groups_keep_their_order_and_their_checksums(tmp_path):
    data, path = fs.ExampleSet(varied_examples(100)), tmp_path / "a.parquet"
    pq.write_table(data.to_arrow(), path, 7, write_page_checksum=True, compression="none")
    assert fs.ExampleSet.read(path) == data
    content = bytearray(path.read_bytes())
    content[content.index(data.embedding[50].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.parquet.*checksum"):
        fs.ExampleSet.read(path)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_a_frame_of_arrays(dtype):
    x = (normal(5, 3) * 9).astype(dtype)
    frame = pd.DataFrame({"embedding": list(x), "quality": 1.0, "attention": [*x[:4], None]})
    data = fs.ExampleSet.from_arrow(frame)
    assert (data.embedding == np.float32(x)).all() and data[4].attention is None
    frame["embedding"] = [x[0], x[1, :2], np.tile(x[2], 2)[:4], *x[3:]]
    with pytest.raises(ValueError, match="row 1: embedding has 2 values"):
        fs.ExampleSet.from_arrow(frame)


def test_files_do_not_import_pandas(tmp_path):
    code = """
        import sys, ferrostep as fs, support
        data = fs.ExampleSet(support.varied_examples())
        for name in "a.parquet", "a.arrow":
            data.write(f"{sys.argv[1]}/{name}")
            assert fs.ExampleSet.read(f"{sys.argv[1]}/{name}") == data
        print("pandas" in sys.modules)
    """
    assert python(code, tmp_path) == "False"


@pytest.mark.parametrize("kind", ["int8", "uint16", "int64", "float16", "float64"])
@pytest.mark.parametrize("start", [0, 3, 8, 13])
def test_nulls_keep_their_rows_in_a_slice(kind, start):
    missing = np.arange(30) % 3 == 1
    reward = pa.array(np.arange(30).astype(kind), mask=missing)
    table = pa.table({"embedding": [[0.0]] * 30, "quality": [1] * 30, "reward": reward})
    data = fs.ExampleSet.from_arrow(table.slice(start, 15))
    assert [example.reward for example in data] == reward.to_pylist()[start : start + 15]
