"""A set owns its values, wherever it keeps them."""

import errno
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import ferrostep as fs

from support import normal, python, python_command, varied_examples

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets limits")
OWNING = ["auto", "memory", "disk"]
NAMES = ["a.jsonl", "a.parquet", "a.arrow"]
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
MEASURING = """
import re, resource, sys, numpy as np, ferrostep as fs
def used(label):
    return int(re.search(label + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
def cap(kind, label, more):
    resource.setrlimit(kind, (used(label) + more,) * 2)
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("FERROSTEP_TMPDIR", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """160 MB of arrays in each format. The JSON is short, since its numbers are."""
    folder = tmp_path_factory.mktemp("large")
    x = np.broadcast_to(np.arange(1000, dtype=np.float32) % 10, (40_000, 1000))
    data = fs.ExampleSet.from_arrays(x, extras={"id": np.arange(len(x))})
    for name in NAMES:
        data.write(folder / name)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("storage", OWNING)
def test_changing_the_arrays_changes_no_set(storage):
    x, ids = normal(5, 3), np.arange(5)
    given = {"attention": x, "extras": {"id": ids}}
    table = fs.ExampleSet.from_arrays(x, **given, storage="shared").to_arrow()
    sets = [
        fs.ExampleSet.from_arrays(x, **given, storage=storage),
        fs.ExampleSet.from_arrow(table, extras=["id"], storage=storage),
    ]
    x[:], ids[:] = 0, 0
    for data in sets:
        assert (data.embedding == normal(5, 3)).all() and (data.attention == normal(5, 3)).all()
        assert data["id"].tolist() == [0, 1, 2, 3, 4]
        for column in (data.embedding, data["id"]):
            with pytest.raises(ValueError, match="WRITEABLE"):
                column.flags.writeable = True


@pytest.mark.parametrize("storage", OWNING)
def test_a_set_outlives_its_arrow_file(storage, tmp_path):
    original, path = fs.ExampleSet.from_arrays(normal(2000, 8)), tmp_path / "a.arrow"
    original.write(path)
    data = fs.ExampleSet.read(path, storage=storage)
    pyarrow.feather.write_feather(data.to_arrow(), path)
    assert data == original == fs.ExampleSet.read(path)
    path.write_bytes(b"")
    assert data == original


@pytest.mark.parametrize("storage", [*OWNING, "shared"])
def test_every_storage_gives_the_same_set(storage, tmp_path):
    data = fs.ExampleSet(varied_examples() * 20)
    for name in NAMES:
        data.write(tmp_path / name)
    back = fs.ExampleSet.read([tmp_path / name for name in NAMES * 2], storage=storage)
    assert list(back) == list(data) * 6 and pickle.loads(pickle.dumps(back)) == back


@pytest.mark.parametrize("storage", OWNING)
def test_arrays_of_several_pieces(storage):
    x, rows = normal(9000, 300, dtype=np.float64), np.arange(9000)
    x[8000, 2] = np.inf
    fields = {
        "route": rows % 7,
        "weight": rows,
        "tags": [[str(row)] * (row % 2) for row in rows],
        "attention": [None if row % 3 else [row] for row in rows],
        "extras": {"id": rows, "text": [None if row < 5000 else str(row) for row in rows]},
    }
    with pytest.warns(UserWarning, match=r"row 8000: embedding\[2\]"):
        data, whole = (
            fs.ExampleSet.from_arrays(x, **fields, storage=kind, on_error="skip")
            for kind in (storage, "shared")
        )
    assert data == whole and data["id"].tolist() == [*range(8000), *range(8001, 9000)]


@linux
def test_the_private_file_has_no_name_and_goes_with_the_set(scratch):
    def is_mapped():
        return str(scratch) in Path("/proc/self/maps").read_text()

    data = fs.ExampleSet.from_arrays(normal(10, 3), storage="disk")
    view = data[2:4].embedding
    del data
    assert is_mapped() and not os.listdir(scratch) and (view == normal(10, 3)[2:4]).all()
    del view
    assert not is_mapped()


@linux
def test_nothing_is_left_after_a_kill(scratch):
    code = """
        import numpy as np, ferrostep as fs
        data = fs.ExampleSet.from_arrays(np.ones((1000, 1000)), storage="disk")
        print(flush=True), input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python_command(code), **pipes) as child:
        child.stdout.readline()
        assert str(scratch) in Path(f"/proc/{child.pid}/maps").read_text()
        child.kill()
    assert not os.listdir(scratch)


@linux
def test_a_temporary_folder_in_memory_is_passed_over():
    code = """
        import ferrostep as fs
        data = fs.ExampleSet.from_arrays([[1.0]], storage="disk")
        maps = open("/proc/self/maps").read()
        print("(deleted)" in maps, "/dev/shm" in maps)
    """
    assert python(code, TMPDIR="/dev/shm", FERROSTEP_TMPDIR="") == "True False"


def test_a_missing_folder_is_named(scratch):
    scratch.rmdir()
    with pytest.raises(FileNotFoundError, match="scratch"):
        fs.ExampleSet.from_arrays([[1.0]], storage="disk")
    with pytest.raises(ValueError, match=r"storage must be one of.*disk"):
        fs.ExampleSet.from_arrays([[1.0]], storage="ram")


@linux
@pytest.mark.parametrize("name", NAMES)
def test_a_full_disk(name, large, scratch):
    code = """
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)
try:
    fs.ExampleSet.read(sys.argv[1], storage="disk")
except OSError as error:
    print(error.errno, error)
"""
    message = python(MEASURING + code, large / name)
    assert message.startswith(str(errno.EFBIG)) and "no room on disk" in message
    assert name in message and "FERROSTEP_TMPDIR" in message and str(scratch) in message


@linux
@pytest.mark.parametrize("name", NAMES)
def test_under_a_memory_cap_a_set_goes_to_disk_or_says_how(name, large, scratch):
    code = """
# Just short of the arrays. Loading pyarrow and writing Parquet take most of it.
cap(resource.RLIMIT_DATA, "VmData", 150 << 20)
try:
    fs.ExampleSet.read(sys.argv[1], storage="memory")
except MemoryError as error:
    print(error)
data = fs.ExampleSet.read(sys.argv[1], extras=["id"])
data[::2].write(sys.argv[2])
print(sum(int(batch["id"].sum() + batch.embedding.sum()) for batch in data.batches()))
"""
    refusal, total = python(MEASURING + code, large / name, scratch / name, **ONE_THREAD).split(
        "\n"
    )
    assert name in refusal and 'storage="disk"' in refusal
    assert int(total) == sum(range(40_000)) + 40_000 * 4500


@linux
@pytest.mark.parametrize("name", NAMES)
def test_reading_to_disk_needs_a_fixed_buffer(name, large, scratch):
    code = """
import pyarrow.compute, pyarrow.parquet
before = used("VmHWM")
data = fs.ExampleSet.read(sys.argv[1], storage="disk")
print(used("VmHWM") - before)
"""
    assert int(python(MEASURING + code, large / name)) < 110 << 20


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """461 MB of arrays, as other tools save them."""
    folder = tmp_path_factory.mktemp("tables")
    x = np.tile(normal(3000, 384), (100, 1))
    table = fs.ExampleSet.from_arrays(x, storage="shared").to_arrow()
    (folder / "shards").mkdir()
    pyarrow.parquet.write_table(table[:1500], folder / "shards/0.parquet")
    for number in range(1, 200):
        os.link(folder / "shards/0.parquet", folder / f"shards/{number}.parquet")
    pyarrow.feather.write_feather(table, folder / "zstd.arrow", "zstd", 1)
    yield folder
    shutil.rmtree(folder)


@linux
@pytest.mark.parametrize(("source", "out"), [("shards", "a.arrow"), ("zstd.arrow", "a.parquet")])
def test_converting_peaks_near_the_arrays_size(source, out, tables):
    code = """
import pyarrow.compute, pyarrow.parquet
from ferrostep.cli import main
before = used("VmHWM")
main(["convert", *sys.argv[1:]])
print(used("VmHWM") - before)
"""
    peak = int(python(MEASURING + code, tables / source, tables / out).split()[-1])
    assert peak < 1.3 * 300_000 * 384 * 4


@linux
def test_joining_small_views_takes_little_memory():
    code = """
rows = np.arange(1_000_000)
data = fs.ExampleSet.from_arrays(rows[:, None], route=rows % 9, extras={"id": rows})
kept = fs.ExampleSet.from_arrays([[-1]], extras={"id": [-1]})
before = used("VmRSS")
for start in range(0, 3000, 100):
    kept = fs.ExampleSet.concat([kept, data[start : start + 10]])
print(len(kept), (kept["id"] == kept.embedding[:, 0]).all(), used("VmRSS") - before < 2 << 20)
"""
    assert python(MEASURING + code) == "301 True True"


def test_a_long_arrow_file_is_written_in_batches(tmp_path):
    data = fs.ExampleSet.from_arrays(np.arange(300_000)[:, None])
    data.write(tmp_path / "a.arrow")
    assert pa.ipc.open_file(tmp_path / "a.arrow").num_record_batches == 3
    assert fs.ExampleSet.read(tmp_path / "a.arrow", storage="shared") == data


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_pieces_that_differ_share_one_schema(name, tmp_path):
    x = normal(7000, 1000)
    attention = [[1.0, 2.0]] * 3000 + [None] * 3000 + [[3.0]] * 1000
    data = fs.ExampleSet.from_arrays(x, attention=attention)[::-1]
    data.write(tmp_path / name)
    assert fs.ExampleSet.read(tmp_path / name) == data


@linux
@pytest.mark.parametrize("name", NAMES)
def test_a_dangling_link_is_written_through(name, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / name).symlink_to("inner/hop")
    (tmp_path / "inner/hop").symlink_to(f"real-{name}")
    data = fs.ExampleSet(varied_examples())
    data.write(tmp_path / name)
    assert (tmp_path / name).is_symlink()
    assert fs.ExampleSet.read(tmp_path / f"inner/real-{name}") == data


@linux
@pytest.mark.parametrize("stream", ["/dev/fd/{}", "/proc/self/fd/{}", "/proc/thread-self/fd/{}"])
def test_an_open_log_is_never_replaced(stream, tmp_path):
    (tmp_path / "log").write_text("earlier")
    with open(tmp_path / "log", "a") as log:
        (tmp_path / "out.jsonl").symlink_to(stream.format(log.fileno()))
        with pytest.raises(OSError, match="open stream"):
            fs.ExampleSet(varied_examples()).write(tmp_path / "out.jsonl")
    assert (tmp_path / "log").read_text() == "earlier"


@linux
def test_standard_output_is_never_replaced(tmp_path):
    (tmp_path / "log").write_text("earlier")
    code = "import ferrostep as fs; fs.ContinuousTokenizer(2, 1).save('/dev/stdout')"
    with open(tmp_path / "log", "a") as log:
        done = subprocess.run(python_command(code), stdout=log, stderr=subprocess.PIPE, text=True)
    assert "open stream" in done.stderr and (tmp_path / "log").read_text() == "earlier"


@linux
def test_pipes_and_loops_of_links_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe.jsonl")
    (tmp_path / "loop.jsonl").symlink_to("loop.jsonl")
    for name, message in {"pipe.jsonl": "not a regular file", "loop.jsonl": "loop"}.items():
        with pytest.raises(OSError, match=message):
            fs.ExampleSet(varied_examples()).write(tmp_path / name)
    assert (tmp_path / "pipe.jsonl").is_fifo() and (tmp_path / "loop.jsonl").is_symlink()
