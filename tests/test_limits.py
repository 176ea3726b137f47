"""Input past the stated limits is refused, in a process with little memory and CPU time."""

import gzip
import sys

import pytest

from support import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses resource limits")

GOOD = b'{"embedding":[0],"quality":1}\n'
CAPPED_READ = """
    import resource, sys, ferrostep as fs
    resource.setrlimit(resource.RLIMIT_DATA, (1500 << 20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    try:
        fs.ExampleSet.read(sys.argv[1])
    except ValueError as error:
        print(error)
"""


def endless(start, filler):
    """A gzip file of some megabytes that expands to 32 GB."""
    return gzip.compress(start) + gzip.compress(filler * ((8 << 20) // len(filler))) * 4096


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: endless(GOOD + b'{"route":"', b"a"), "limit of 64 MiB"),
        (lambda: endless(GOOD, b"\n"), "limit of 64 MiB"),
        (lambda: endless(b"", b"["), "limit of 64 MiB"),
        (lambda: endless(b"", GOOD), "limit of 200 times"),
        (lambda: b'{"quality":1,"embedding":[' + b"0," * 2**20 + b"0]}", "limit of 1048576"),
        (lambda: b'{"x":' + b"[" * 10**6 + b"]" * 10**6 + b"}", "limit of 127 levels"),
    ],
    ids=["line", "blank lines", "brackets", "expansion", "width", "nesting"],
)
def test_refused(make, message, tmp_path):
    (tmp_path / "data.jsonl").write_bytes(make())
    assert message in python(
        CAPPED_READ, tmp_path / "data.jsonl", FERROSTEP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1"
    )
