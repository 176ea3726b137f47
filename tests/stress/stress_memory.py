"""Long runs keep memory flat, and valgrind finds nothing."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

import ferrostep as fs
import ferrostep.torch

from support import ROOT, clustered, normal


def resident():
    return psutil.Process().memory_info().rss


def growth(work, repeats):
    for _ in range(repeats // 20):
        work()
    before = resident()
    for _ in range(repeats):
        work()
    return resident() - before


def test_a_million_steps():
    optimizer, grads = (
        fs.AdamW({"a": normal(9), "b": normal(3, 4).T}, max_grad_norm=1),
        {"a": normal(9), "b": normal(4, 3)},
    )
    assert growth(lambda: optimizer.step(grads), 10**6) < 1 << 20


def test_a_million_torch_steps():
    param = torch.ones(9, requires_grad=True)
    param.grad = torch.ones(9)
    assert growth(ferrostep.torch.AdamW([param]).step, 10**6) < 1 << 20


def test_a_thousand_epochs_of_batches():
    batches = clustered(5000, 64).batches(sampling="balanced")

    def epoch():
        return [
            (batch.embedding.sum(), batch.index.size, batch.route[0], batch.attention.size)
            for batch in batches
        ]

    assert growth(epoch, 1000) < 4 << 20


def test_a_thousand_epochs_and_a_million_steps_of_training(tmp_path):
    sizes = []
    data, config = clustered(2000), fs.TrainingConfig(num_epochs=1000, batch_size=2)
    fs.Router().train(
        data,
        config,
        validation=data,
        checkpoint=tmp_path,
        callback=lambda _: sizes.append(resident()),
    )
    assert np.ptp(sizes[50:]) < 2 << 20


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")
def test_valgrind_finds_no_fault_in_our_code(tmp_path):
    """Python and NumPy have reports of their own, so only those that pass through us count."""
    tests = [
        "optimizer/test_refusals.py",
        "optimizer/test_state.py",
        "examples/test_set.py",
        "models/test_inference.py",
    ]
    log = tmp_path / "valgrind.log"
    valgrind = [
        "valgrind",
        f"--log-file={log}",
        "--num-callers=6",
        "--fair-sched=yes",
        "--error-limit=no",
    ]
    environment = {**os.environ, "PYTHONMALLOC": "malloc", "OPENBLAS_NUM_THREADS": "1"}
    chosen = ["-k", "not damage and not trusted and not exactly and not shape3"]
    scripts = [["stress/every_path.py"], ["stress/torch_paths.py"]]
    for arguments in (["-m", "pytest", "-q", *chosen, *tests], *scripts):
        subprocess.run(
            [*valgrind, sys.executable, *arguments], cwd=ROOT / "tests", env=environment, check=True
        )
        assert not re.findall(r".*(?:\b_core\b|ferrostep_core|pulp::).*", log.read_text())
