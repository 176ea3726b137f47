import gzip
import json
import os
import stat

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ferrostep as fs

from support import clustered, normal, varied_examples

EXAMPLES = varied_examples()
LINES = [example.to_json() for example in EXAMPLES]
RECORDS = [json.loads(line) for line in LINES]
GOOD = '{"embedding":[1,2.0],"quality":1}'


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.jsonl", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return fs.ExampleSet.read(path, **options)

    return read


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.jsonl.gz", "a.JSON.GZ"])
@pytest.mark.parametrize("repeats", [1, 700], ids=["one piece", "many pieces"])
def test_writes_serdes_bytes_and_reads_them_back(name, repeats, tmp_path):
    fs.ExampleSet(EXAMPLES * repeats).write(tmp_path / name)
    with (gzip.open if name.lower().endswith("gz") else open)(tmp_path / name, "rb") as file:
        lines = LINES * repeats
        assert file.read().decode() == (
            "\n".join(lines) + "\n" if "jsonl" in name else f"[{','.join(lines)}]"
        )
    assert list(fs.ExampleSet.read(tmp_path / name)) == EXAMPLES * repeats


FORMS = {
    "bom and crlf": lambda rows: "\ufeff" + "".join(json.dumps(row) + "\r\n" for row in rows),
    "blank lines": lambda rows: "\n \n" + "\n\n\t\n".join(map(json.dumps, rows)),
    "utf-16": lambda rows: "\n".join(map(json.dumps, rows)).encode("utf-16"),
    "pretty records": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "pretty array": lambda rows: json.dumps(rows, indent=2, sort_keys=True) + "\n",
    "other keys": lambda rows: json.dumps([{"id": [{"a": "}"}, {}], **row} for row in rows]),
    "gzip members": lambda rows: b"".join(
        gzip.compress(json.dumps(row).encode() + b"\n") for row in rows
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(form, read):
    assert list(read(FORMS[form](RECORDS * 200))) == EXAMPLES * 200


@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1),
    st.sampled_from(["{}", "{:.17e}", "{:.60f}"]),
)
def test_any_spelling_of_an_f32_reads_exactly(tmp_path_factory, values, spelling):
    path = tmp_path_factory.getbasetemp() / "spellings.jsonl"
    path.write_text(f'{{"embedding":[{", ".join(map(spelling.format, values))}],"quality":1}}')
    assert fs.ExampleSet.read(path).embedding.tobytes() == np.float32(values).tobytes()


BAD = [
    ('{"embedding":[1],"quality":1}', "embedding has 1 values, but earlier rows have 2"),
    ('{"embedding":[1,NaN],"quality":1}', "embedding: NaN and infinity"),
    ('{"embedding":[1,null],"quality":1}', "embedding: invalid type: null"),
    ('{"embedding":[1,1e39],"quality":1}', "embedding: number out of range"),
    ('{"embedding":[1,2],"quality":2}', "quality must be from 0 to 1"),
    ('{"embedding":[1,2],"quality":"1"}', "quality: invalid type: string"),
    ('{"embedding":[1,2]}', "missing field `quality`"),
    ('{"embedding":[1,2],"quality":1,"quality":0}', "duplicate field `quality`"),
    ('{"embedding":[1,2],"quality":1,"Weight":2}', 'unknown key "Weight"; did you mean "weight"'),
    ('{"embedding":[1,2],"quality":1,"x":' + "[" * 999 + "]" * 999 + "}", "nested deeper"),
    ('{"embedding":[1,', "embedding: EOF"),
    ("embedding,quality", 'not JSON: expected value, found "embedding,quality"'),
]


@pytest.mark.parametrize(("line", "message"), BAD, ids=lambda text: text[:40])
@pytest.mark.parametrize("before", [2, 70_000])
def test_a_bad_line_is_located_or_skipped(line, message, before, read):
    text = "\n".join([GOOD] * before + [line] + [GOOD] * before + [line, GOOD])
    with pytest.raises(ValueError, match=rf"data\.jsonl, line {before + 1}: {message}"):
        read(text)
    with pytest.warns(UserWarning, match="skipped 2"):
        data = read(text, on_error="skip")
    assert len(data) == 2 * before + 1 and f"line {2 * before + 2}:" in data.skipped.reasons[1]


def test_faults_in_arrays_and_pretty_records_are_located(read):
    rows = [json.loads(GOOD)] * 3 + [{"embedding": [1, 2], "quality": "high"}, json.loads(GOOD)]
    for text, place in [
        (json.dumps(rows), "line 1, example 4"),
        (FORMS["pretty records"](rows), "line 27"),
    ]:
        with pytest.raises(ValueError, match=f"{place}: quality"):
            read(text)
        with pytest.warns(UserWarning, match=place):
            assert len(read(text, on_error="skip")) == 4


def test_only_so_many_reasons_are_kept(read):
    with pytest.warns(UserWarning):
        skipped = read(GOOD + "\n{}" * 5000, on_error="skip").skipped
    assert (skipped.count, len(skipped.reasons)) == (5000, 1000)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_truncated_file_is_never_a_shorter_set(on_error, read):
    lines, array = f"{GOOD}\n{GOOD}".encode(), f"[{GOOD},\n{GOOD}]".encode()
    packed = gzip.compress(lines)
    cuts = [lines[:end] for end in range(len(GOOD) + 2, len(lines))]
    for content in cuts + [whole[:end] for whole in (array, packed) for end in range(len(whole))]:
        with pytest.raises(ValueError, match=r"data\.jsonl"):
            read(content, on_error=on_error)


@pytest.mark.parametrize(
    "text", ["", " \n", "[]", f"[{GOOD}] x", f"[{GOOD},]", f"[{GOOD}\n{GOOD}]"]
)
def test_empty_and_malformed_files(text, read):
    with pytest.raises(ValueError, match=r"data\.jsonl"):
        read(text)


def test_folders_and_lists(tmp_path):
    (tmp_path / "inner").mkdir()
    data = fs.ExampleSet(EXAMPLES)
    for name, part in {
        "a.jsonl": data[:9],
        "b.parquet": data[9:20],
        "inner/c.json.gz": data[20:],
        ".hidden.json": data,
    }.items():
        part.write(tmp_path / name)
    (tmp_path / "README.md").write_text("notes")
    assert list(fs.ExampleSet.read(tmp_path)) == EXAMPLES
    assert (
        list(fs.ExampleSet.read([tmp_path / "inner", str(tmp_path / "a.jsonl")]))
        == EXAMPLES[20:] + EXAMPLES[:9]
    )
    clustered().write(tmp_path / "z.jsonl")
    with pytest.raises(ValueError, match=r"z\.jsonl.* 12 values.* 4"):
        fs.ExampleSet.read(tmp_path)
    (tmp_path / "e.jsonl.zst").touch()
    with pytest.raises(ValueError, match="zst"):
        fs.ExampleSet.read(tmp_path)
    with pytest.raises(FileNotFoundError, match="missing"):
        fs.ExampleSet.read(tmp_path / "missing.jsonl")


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
def test_a_failed_write_leaves_the_old_file(name, tmp_path):
    array = normal(9000, 8)
    data = fs.ExampleSet.from_arrays(array, storage="shared")
    data.write(tmp_path / name)
    before, array[8000, 1] = (tmp_path / name).read_bytes(), np.nan
    with pytest.raises(ValueError, match=r"row 8000: embedding\[1\]"):
        data.write(tmp_path / name)
    assert (tmp_path / name).read_bytes() == before and os.listdir(tmp_path) == [name]


@pytest.mark.skipif(os.name != "posix", reason="uses links and modes")
def test_replacing_keeps_links_and_permissions(tmp_path):
    (tmp_path / "real.jsonl").touch(0o600)
    (tmp_path / "link.jsonl").symlink_to("real.jsonl")
    fs.ExampleSet(EXAMPLES).write(tmp_path / "link.jsonl")
    assert len(fs.ExampleSet.read(tmp_path / "real.jsonl")) == 30
    assert stat.S_IMODE((tmp_path / "real.jsonl").stat().st_mode) == 0o600
