"""What archives keep, and what unpacking refuses."""

import gzip
import io
import os
import random
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from job_support import member, write_archive

from ferrostep.jobs import fetch_model, run_local
from ferrostep.jobs.storage.archives import Limits, pack, unpack

TREE = """
    (model / "empty/inner").mkdir(parents=True)
    (model / "serve").write_text("#!/bin/sh")
    (model / "serve").chmod(0o755)
    (model / "plain").touch()
"""


def link(name, to, kind=tarfile.SYMTYPE):
    return member(name, type=kind, linkname=to)


@pytest.mark.parametrize("compression", ["GZIP", "NONE"])
def test_executables_and_empty_folders_survive(script_job, tmp_path, compression):
    output = {"S3OutputPath": (tmp_path / "out").as_uri(), "CompressionType": compression}
    job = run_local(script_job(TREE, output_data_config=output))
    got = tmp_path / "got"
    got.mkdir()
    (got / "plain").touch(0o700)
    (got / "serve").touch(0o600)
    assert fetch_model(job, got) == [got / "plain", got / "serve"]
    assert [(got / name).stat().st_mode & 0o777 for name in ("plain", "serve")] == [0o600, 0o700]
    assert (got / "empty/inner").is_dir()
    if compression == "GZIP":
        with tarfile.open(tmp_path / "out/job/output/model.tar.gz") as archive:
            assert archive.getmember("empty/inner").isdir()
            assert archive.getmember("serve").mode == 0o755


def test_a_file_and_a_folder_of_one_name_keep_the_first_hosts(script_job, tmp_path, caplog):
    source = """
        names = {"algo-1": ["a", "b/inner", "c/1"], "algo-2": ["a/x", "b", "c/2"]}
        for name in names[env["SM_CURRENT_HOST"]]:
            (model / name).parent.mkdir(exist_ok=True)
            (model / name).touch()
    """
    job = run_local(script_job(source, resource_config={"InstanceCount": 2}))
    got = [str(path.relative_to(tmp_path)) for path in fetch_model(job, tmp_path)]
    assert got == ["a", "b/inner", "c/1", "c/2"]
    assert caplog.text.count("keeping the first") == 2


def test_fetching_needs_no_tarfile_filter(script_job, tmp_path, monkeypatch):
    job = run_local(script_job(TREE))
    for name in ("extractall", "extract"):  # Before Python 3.11.4, neither can be made safe.
        monkeypatch.delattr(tarfile.TarFile, name)
    assert len(fetch_model(job, tmp_path / "got")) == 2


def test_a_job_without_a_model_says_so(script_job, tmp_path):
    with pytest.raises(FileNotFoundError, match="job job saved no model"):
        fetch_model(run_local(script_job("sys.exit(1)")), tmp_path / "got")


@pytest.mark.parametrize("shrinks", [True, False])
def test_only_what_shrinks_is_compressed(tmp_path, shrinks):
    content = b"text " * 10**5 if shrinks else random.Random(0).randbytes(500_000)
    (tmp_path / "w").write_bytes(content)
    pack({"w": tmp_path / "w"}, tmp_path / "packed")
    assert ((tmp_path / "packed").stat().st_size < len(content)) == shrinks
    with tarfile.open(tmp_path / "packed", "r|gz") as archive:
        assert archive.extractfile(archive.next()).read() == content


def test_what_tar_programs_write_is_unpacked(tmp_path):
    members = [
        member(".", type=tarfile.DIRTYPE),
        member("./a", b"old"),
        member("./a", b"new", mode=0o4777),
        member("/rooted", b"r", mode=0),
        link("d/soft", "../a"),
        link("hard", "./a", tarfile.LNKTYPE),
    ]
    unpack(write_archive(tmp_path / "packed", *members), got := tmp_path / "got")
    assert [(got / name).read_bytes() for name in ("a", "d/soft", "hard")] == [b"new"] * 3
    assert [(got / name).stat().st_mode & 0o7777 for name in ("a", "rooted")] == [0o755, 0o600]


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ([member("../escaped")], "outside its folder"),
        ([member("..", type=tarfile.DIRTYPE)], "outside its folder"),
        ([link("up", ".."), member("up/escaped")], "File exists"),
        ([link("up", "..")], "outside its folder"),
        ([link("here", "."), link("up", "here/..")], "outside its folder"),
        ([link("back", "../got/a"), member("a")], "outside its folder"),
        ([link("hard", "../packed", tarfile.LNKTYPE)], "outside its folder"),
        ([link("hard", "missing", tarfile.LNKTYPE)], "names no file"),
        ([member("pipe", type=tarfile.FIFOTYPE)], "not a file, a folder or a link"),
        ([member("a"), member("a/b")], "File exists"),
        ([member(str(index)) for index in range(5)], "limit of 4 files"),
        ([member("a", bytes(600)), member("b", bytes(600))], "size limit"),
        ([member("a", bytes(600)), link("b", "a", tarfile.LNKTYPE)], "size limit"),
    ],
)
def test_a_bad_member_is_refused_and_nothing_is_left(tmp_path, members, expected):
    packed = write_archive(tmp_path / "packed", *members)
    with pytest.raises(ValueError, match=f"packed cannot be unpacked: .*{expected}"):
        unpack(packed, tmp_path / "got", Limits(entries=4, size=1000))
    assert os.listdir(tmp_path) == ["packed"]


def test_an_archive_larger_than_the_disk_is_refused_from_its_header(tmp_path):
    header = tarfile.TarInfo("huge")
    header.size = 1 << 60
    (tmp_path / "packed").write_bytes(header.tobuf())
    with pytest.raises(ValueError, match="that the disk has free"):
        unpack(tmp_path / "packed", tmp_path / "got", Limits(entries=1, size=1 << 61))


@given(position=st.integers(10, 3000), cut=st.booleans())
def test_damage_anywhere_is_noticed(tmp_path_factory, position, cut):
    folder, plain = tmp_path_factory.mktemp("damaged"), io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w") as archive:
        for name in "ab":
            archive.addfile(*member(name, random.Random(name).randbytes(700)))
    packed = bytearray(gzip.compress(plain.getvalue(), 0))
    packed[position] ^= 0xFF
    (folder / "packed").write_bytes(packed[:position] if cut else packed)
    with pytest.raises(ValueError, match="cannot be unpacked"):
        unpack(folder / "packed", folder / "got")


NAMES = st.lists(st.sampled_from(["a", "b", ".", ".."]), min_size=1, max_size=3).map("/".join)
KINDS = st.sampled_from([tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE])


@given(st.lists(st.builds(link, NAMES, NAMES, KINDS), max_size=4))
def test_no_mix_of_names_and_links_leaves_the_folder(tmp_path_factory, members):
    top = tmp_path_factory.mktemp("mixed")
    packed, got = write_archive(top / "packed", *members), top / "1/2/got"
    try:
        unpack(packed, got)
    except ValueError:
        assert not got.exists()
    outside = {str(path.relative_to(top)) for path in top.rglob("*") if got not in path.parents}
    assert outside - {"1/2/got"} == {"packed", "1", "1/2"}
    assert all(os.path.realpath(path).startswith(str(got)) for path in got.rglob("*"))
