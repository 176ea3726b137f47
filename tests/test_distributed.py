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


def train_on_two_ranks(tmp_path, *options):
    """What each rank prints, on either stream, when it trains a router on its own file."""
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    main = "import sys; from ferrostep.cli import main; sys.stderr = sys.stdout; main()"

    def train(rank):
        arguments = ["train", "router", tmp_path / f"{rank}.jsonl", "--out", tmp_path / "m"]
        return python(main, *arguments, *options, RANK=str(rank), GLOO_SOCKET_IFNAME="lo", **group)

    with ThreadPoolExecutor(2) as ranks:
        return list(ranks.map(train, range(2)))


def test_each_rank_may_name_its_own_shard(digits, tmp_path):
    threes = np.array(digits.route) == "3"
    digits[threes].write(tmp_path / "0.jsonl")
    digits[~threes].write(tmp_path / "1.jsonl")
    options = ["--sharded", "--batch-size", len(digits), "--num-epochs", 5, "--json"]
    summary, alone = json.loads(train_on_two_ranks(tmp_path, *options)[0]), fs.Router()
    alone.train(digits, fs.TrainingConfig(num_epochs=5, batch_size=len(digits)))
    np.testing.assert_allclose(fs.load(tmp_path / "m").weights, alone.weights, atol=1e-5)
    assert summary["metrics"] == vars(fs.load(tmp_path / "m").evaluate(digits))


def test_every_rank_names_one_ranks_bad_file(digits, tmp_path):
    digits.write(tmp_path / "0.jsonl")
    (tmp_path / "1.jsonl").write_text('{"embedding": [1], "quality": 7}')
    first, second = train_on_two_ranks(tmp_path, "--sharded")
    assert "rank 1: " in first and "1.jsonl, line 1" in first and "1.jsonl, line 1" in second
