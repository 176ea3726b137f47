"""Two real processes on loopback."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrostep as fs

from support import DIGITS, ROOT, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def test_models_and_the_torch_optimizer(tmp_path):
    script = (ROOT / "tests" / "distributed_ranks.py").read_text()
    with ThreadPoolExecutor(2) as ranks:
        runs = [
            ranks.submit(python, script, tmp_path, rank, GLOO_SOCKET_IFNAME="lo")
            for rank in range(2)
        ]
    assert [run.result() for run in runs] == ["checked"] * 2


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_torchrun(digits, tmp_path):
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()} -m ferrostep"
    arguments = [
        *launch.split(),
        "train",
        "router",
        DIGITS,
        "--num-epochs",
        3,
        "--out",
        tmp_path / "m",
        "--json",
    ]
    printed = python(
        "from torch.distributed.run import main; main()", *arguments, GLOO_SOCKET_IFNAME="lo"
    )
    alone = fs.Router()
    assert json.loads(printed)["loss"] == pytest.approx(
        alone.train(digits, fs.TrainingConfig(num_epochs=3)).loss[-1]
    )
    np.testing.assert_allclose(fs.load(tmp_path / "m").weights, alone.weights, atol=1e-5)


def test_each_rank_may_name_its_own_shard(digits, tmp_path):
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    options = ["--sharded", "--batch-size", len(digits), "--num-epochs", 5, "--out", tmp_path / "m"]

    def train(rank, shard):
        shard.write(tmp_path / f"{rank}.jsonl")
        main = "import sys; from ferrostep.cli import main; sys.exit(main())"
        arguments = ["train", "router", tmp_path / f"{rank}.jsonl", *options]
        python(main, *arguments, RANK=str(rank), GLOO_SOCKET_IFNAME="lo", **group)

    threes = np.array(digits.route) == "3"
    with ThreadPoolExecutor(2) as ranks:
        list(ranks.map(train, range(2), [digits[threes], digits[~threes]]))
    alone = fs.Router()
    alone.train(digits, fs.TrainingConfig(num_epochs=5, batch_size=len(digits)))
    np.testing.assert_allclose(fs.load(tmp_path / "m").weights, alone.weights, atol=1e-5)
