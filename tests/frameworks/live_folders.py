"""What Hugging Face datasets and DuckDB save or hold gives the rows that they give."""

import datasets
import duckdb
import numpy as np
import pytest

import ferrostep as fs

COLUMNS = {"route": "label", "quality": None}
FEATURES = datasets.Features(
    embedding=datasets.List(datasets.Value("float32")),
    label=datasets.ClassLabel(names=["no", "yes"]),
    tags=datasets.List(datasets.ClassLabel(names=["en", "de"])),
    box=datasets.Array2D((2, 1), "int32"),
)
DATASET = datasets.Dataset.from_dict(
    {
        "embedding": [[0.0], [1.0], [2.0]],
        "label": [0, 1, -1],
        "tags": [[1, 0], [], [0]],
        "box": np.arange(6).reshape(3, 2, 1),
    },
    FEATURES,
)
EXPECTED = fs.ExampleSet.from_arrays(
    [[0], [1], [2]],
    route=["no", "yes", None],
    tags=[["de", "en"], [], ["en"]],
    extras={"label": [0, 1, -1], "box": np.arange(6).reshape(3, 2, 1)},
)
OPTIONS = {"columns": COLUMNS, "extras": ["label", "box"]}


def test_class_names_by_every_way_in(tmp_path):
    DATASET.to_parquet(tmp_path / "a.parquet")
    DATASET.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(train=DATASET).save_to_disk(tmp_path / "one")
    for name in "a.parquet", "saved", "one", "one/train":
        assert fs.ExampleSet.read(tmp_path / name, **OPTIONS) == EXPECTED
    for source in DATASET, DATASET.with_format("torch"), DATASET.to_iterable_dataset():
        assert fs.ExampleSet.from_arrow(source, **OPTIONS) == EXPECTED
    assert fs.ExampleSet.from_arrow(DATASET.select([2, 0]), **OPTIONS) == EXPECTED[[2, 0]]


def test_a_saved_sets_caches_are_not_its_rows(tmp_path):
    DATASET.save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"more": 1}).shuffle(0)
    assert len(list(tmp_path.glob("*.arrow"))) > 1
    assert fs.ExampleSet.read(tmp_path, **OPTIONS) == EXPECTED


def test_several_splits_are_listed(tmp_path):
    splits = datasets.DatasetDict(train=DATASET, test=DATASET)
    splits.save_to_disk(tmp_path)
    with pytest.raises(ValueError, match=r"'train', 'test'"):
        fs.ExampleSet.read(tmp_path, **OPTIONS)
    with pytest.raises(ValueError, match=r"'train', 'test'"):
        fs.ExampleSet.from_arrow(splits, **OPTIONS)


def test_a_transform_is_not_dropped():
    def doubled(rows):
        return {**rows, "embedding": 2 * np.array(rows["embedding"])}

    with pytest.raises(ValueError, match="transform doubled"):
        fs.ExampleSet.from_arrow(DATASET.with_transform(doubled), **OPTIONS)
    mapped = DATASET.map(doubled, batched=True)
    assert fs.ExampleSet.from_arrow(mapped, **OPTIONS).embedding.tolist() == [[0], [2], [4]]


QUERY = """
    select [i, 0.5]::float[2] as embedding, 0.25 as quality, i as id, 'text ' || i as note,
           case when i % 3 > 0 then i % 3 end as route, case when i > 1 then i end as weight
    from range(5000) numbers(i)
"""


@pytest.mark.parametrize("kind", ["parquet", "json"])
@pytest.mark.parametrize("layout", ["partition_by (route)", "per_thread_output"])
def test_duckdbs_folders(kind, layout, tmp_path):
    duckdb.sql(f"copy ({QUERY}) to '{tmp_path / 'out'}' (format {kind}, {layout})")
    theirs = duckdb.sql(f"from read_{kind}('{tmp_path}/out/**/*.{kind}') order by id")
    data = fs.ExampleSet.read(tmp_path / "out", extras=["id", "note"])
    data = data[data["id"].argsort()]
    for source in theirs, duckdb.sql(QUERY):
        assert data == fs.ExampleSet.from_arrow(source, extras=["id", "note"])
    assert data.route[:3] == [None, "1", "2"] and data.weight[:3].tolist() == [1, 1, 2]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_they_read_our_files(name, tmp_path):
    EXPECTED.write(tmp_path / name)
    rows = duckdb.sql(f"select route, label, tags from '{tmp_path / name}'").fetchall()
    assert rows == list(zip(EXPECTED.route, [0, 1, -1], EXPECTED["tags"], strict=True))
    load = datasets.Dataset.from_parquet if "parquet" in name else datasets.Dataset.from_json
    theirs = load(str(tmp_path / name), cache_dir=tmp_path / "cache")
    assert fs.ExampleSet.from_arrow(theirs, extras=["label", "box"]) == EXPECTED
