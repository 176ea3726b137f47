"""The recipes of docs/frameworks.md that shard, as two real processes on loopback."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import ROOT


@pytest.mark.parametrize("name", ["fsdp2", "first_fsdp", "full_state_dicts", "zero_offload"])
def test_two_ranks(name, tmp_path):
    def run(rank):
        environment = {
            **os.environ,
            # DeepSpeed compiles its own optimizer with the ninja that lies beside Python.
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT / "tests"),
            "DS_ACCELERATOR": "cpu",
            "GLOO_SOCKET_IFNAME": "lo",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": "0",
            "WORLD_SIZE": "2",
            **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        }
        script = Path(__file__).with_name("sharded_ranks.py")
        command = [sys.executable, script, name, tmp_path, str(rank)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)

    with ThreadPoolExecutor(2) as ranks:
        for done in ranks.map(run, range(2)):
            assert done.returncode == 0, done.stderr
            assert done.stdout.endswith("checked\n")
