"""Kills ``job run`` at random moments around the start of its hosts."""

import random
import subprocess
import time

import psutil
import pytest
from job_support import FERROSTEP, eventually, processes_of

from ferrostep.jobs import describe_local


@pytest.mark.parametrize("seed", range(40))
def test_no_process_is_left(script_mode, tmp_path, seed):
    code = 'subprocess.Popen(["sleep", "100"], start_new_session=True); time.sleep(100)'
    path = tmp_path / "request.json"
    path.write_text(script_mode(code, resource_config={"InstanceCount": 3}).to_json())
    with subprocess.Popen([*FERROSTEP, "job", "run", path]) as runner:
        while runner.poll() is None and not psutil.Process(runner.pid).children():
            pass
        time.sleep(random.Random(seed).random() ** 3 / 5)
        runner.kill()
    assert eventually(lambda: not processes_of(tmp_path))
    assert "the runner was killed" in describe_local("job")["FailureReason"]
