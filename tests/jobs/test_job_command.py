"""``ferrostep job``, in processes of its own."""

import json
import signal
import subprocess

import pytest
from job_support import (
    FERROSTEP,
    archived,
    eventually,
    ferrostep_job,
    host_pids,
    is_gone,
    processes_of,
)

from ferrostep.jobs import describe_local

from support import python_command

SAVES_WHEN_STOPPED = """
    signal.signal(signal.SIGTERM, lambda *_: ((model / "saved").touch(), sys.exit(0)))
    (outside / "ready").touch()
    time.sleep(600)
"""


@pytest.fixture
def request_file(script_job, tmp_path):
    def write(source):
        path = tmp_path / "request.json"
        path.write_text(script_job(source).to_json())
        return path

    return write


@pytest.fixture
def runner(request_file, tmp_path):
    command = [*FERROSTEP, "job", "run", request_file(SAVES_WHEN_STOPPED)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            eventually((tmp_path / "ready").exists)
            yield process
        finally:
            process.kill()


def test_run_describe_list_and_fetch(request_file, tmp_path):
    path = request_file('print("hello"); (model / "w").touch()')
    run = ferrostep_job("run", path, "--name", "renamed")
    assert (run.returncode, json.loads(run.stdout)["TrainingJobStatus"]) == (0, "Completed")
    assert "algo-1 | hello" in run.stderr
    assert json.loads(ferrostep_job("describe", "renamed").stdout) == json.loads(run.stdout)
    assert ferrostep_job("logs", "renamed").stdout == "algo-1 | hello\n"
    followed = ferrostep_job("logs", "renamed", "--follow", "--json")
    assert json.loads(followed.stdout) == {"host": "algo-1", "text": "hello"}
    assert ferrostep_job("list").stdout.split()[2:] == ["Completed", "renamed"]
    assert ferrostep_job("fetch", "renamed", "--out", tmp_path).stdout == f"{tmp_path / 'w'}\n"


def test_a_failed_job_exits_non_zero(request_file):
    run = ferrostep_job("run", request_file("sys.exit(1)"))
    assert (run.returncode, json.loads(run.stdout)["TrainingJobStatus"]) == (1, "Failed")


def test_validate_checks_for_a_target(request_file):
    path = request_file("")
    assert ferrostep_job("validate", path).returncode == 0
    refused = ferrostep_job("validate", path, "--for", "sagemaker")
    assert refused.returncode != 0
    assert "OutputDataConfig.S3OutputPath: SageMaker cannot reach" in refused.stderr
    assert "Traceback" not in refused.stderr


@pytest.mark.parametrize("how", ["stop", signal.SIGTERM])
def test_a_stopped_runner_keeps_the_model(runner, how):
    if how == "stop":
        assert ferrostep_job("stop", "job").returncode == 0
    else:
        runner.send_signal(how)
    job = json.loads(runner.communicate()[0])
    assert runner.returncode != 0
    assert job["TrainingJobStatus"] == "Stopped"
    assert archived(job) == {"saved": b""}


def test_a_killed_runner_leaves_a_failed_job_and_no_process(runner):
    (pid,) = eventually(lambda: host_pids("job"))
    assert describe_local("job")["TrainingJobStatus"] == "InProgress"
    runner.kill()
    runner.wait()
    job = describe_local("job")
    assert job["TrainingJobStatus"] == "Failed"
    assert "the runner was killed" in job["FailureReason"]
    assert eventually(lambda: is_gone(pid))


@pytest.mark.parametrize(
    "call", ["subprocess.Popen.__init__", "HostProcesses.start", "HostProcesses.pids"]
)
def test_a_runner_killed_as_it_starts_a_host_leaves_no_process(request_file, tmp_path, call):
    code = f"""
        import os, subprocess, sys
        from ferrostep.cli import main
        from ferrostep.jobs.local.processes import HostProcesses
        real = {call}
        {call} = lambda *a, **k: (real(*a, **k), os.kill(os.getpid(), 9))
        main(["job", "run", sys.argv[1]])
    """
    killed = subprocess.run(python_command(code, request_file("time.sleep(100)")))
    assert killed.returncode == -signal.SIGKILL
    assert eventually(lambda: not processes_of(tmp_path))


def test_a_killed_runner_leaves_no_daemon(request_file, tmp_path):
    source = """
        if os.fork() == 0:
            os.setsid()
            if os.fork():
                os._exit(0)
            (outside / "ready").touch()
        time.sleep(100)
    """
    with subprocess.Popen([*FERROSTEP, "job", "run", request_file(source)]) as runner:
        eventually((tmp_path / "ready").exists)
        assert len(processes_of(tmp_path)) >= 3
        runner.kill()
    assert eventually(lambda: not processes_of(tmp_path))
