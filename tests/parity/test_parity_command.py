"""`ferrostep parity`, which also checks the recorded AdamW and tokenizer vectors."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import ferrostep as fs
from ferrostep.cli import main
from ferrostep.parity import adamw, recordings


def failed_checks(capsys):
    assert main(["parity", "--json"]) == 1
    output = capsys.readouterr()
    report = json.loads(output.out)
    assert not report["passed"]
    return [name for name, check in report["checks"].items() if not check["passed"]], output.err


@pytest.mark.parametrize("level", ["scalar", "avx2", "avx512"])
def test_it_passes_with_numpy_alone_up_to_each_instruction_set(level):
    program = (
        "import sys; sys.modules.update(torch=None, sklearn=None, jax=None, optax=None);"
        "from ferrostep.cli import main; sys.exit(main(['parity', '--json']))"
    )
    environment = {**os.environ, "FERROSTEP_SIMD": level}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    checks = json.loads(done.stdout)["checks"].values()
    assert all(check["largest_error"] <= check["tolerance"] for check in checks)
    sources = {check["against"].split()[0] for check in checks}
    assert sources == {
        "reference",
        "candle-nn",
        "torch",
        "optax",
        "kizzasi-tokenizer",
        "scikit-learn",
    }


def test_the_table_has_a_row_for_each_check(capsys):
    assert main(["parity"]) == 0
    rows = capsys.readouterr().out.splitlines()[3:]
    assert len(rows) == len(fs.parity.run())
    assert all(row.endswith(" ok") for row in rows)


def test_a_wrong_kernel_fails_every_optimizer_check(monkeypatch, capsys):
    def without_decay(param, config, **options):
        return fs.AdamW(param, config, weight_decay=0, **options)

    monkeypatch.setattr(adamw, "AdamW", without_decay)
    failed, complaints = failed_checks(capsys)
    checks = [f"{result.subject} against {result.against}" for result in fs.parity.run()]
    assert failed == [name for name in checks if name.startswith("Adam")] and len(failed) == 15
    assert "no weight decay" in complaints


@pytest.mark.parametrize("factor", [1.001, np.nan])
@pytest.mark.parametrize(
    ("recording", "array", "check"),
    [
        ("adamw", "optax.strong_decay.float32", "AdamW float32 against optax"),
        ("tokenizer", "loss", "tokenizer loss against kizzasi"),
        ("network", "squared.end1", "network squared against scikit-learn"),
    ],
)
def test_one_wrong_value_fails_its_check(
    tmp_path, monkeypatch, capsys, recording, array, check, factor
):
    arrays = recordings.load(recording)[1]
    arrays[array].flat[np.abs(arrays[array]).argmax()] *= factor
    monkeypatch.setattr(recordings, "FOLDER", shutil.copytree(recordings.FOLDER, tmp_path / "copy"))
    np.savez(recordings.FOLDER / f"{recording}.npz", **arrays)
    (failed,), complaints = failed_checks(capsys)
    assert failed.startswith(check)
    assert "worst" in complaints
