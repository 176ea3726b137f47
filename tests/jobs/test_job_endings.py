"""Every way in which a local job ends other than by completing at the first try."""

import os
import signal

import pytest
from job_support import archived, eventually, host_pids, is_gone, statuses

from ferrostep.jobs import describe_local, logs_local, run_local, stop_local
from ferrostep.jobs.local.runner import MAX_INTERRUPTIONS

# The parent dies of SIGTERM at once, as a wrapper script would; its child saves slowly.
SAVING_CHILD = """
    if os.fork() == 0:
        def save(*_):
            time.sleep(0.3)
            (model / "saved").write_text("late")
            os._exit(0)
        signal.signal(signal.SIGTERM, save)
        (outside / "ready").touch()
    time.sleep(600)
"""
SPOT = {
    "enable_managed_spot_training": True,
    "stopping_condition": {"MaxRuntimeInSeconds": 600, "MaxWaitTimeInSeconds": 600},
}


def test_a_failing_script_is_not_retried_and_its_output_is_kept(script_job):
    source = """
        (model / "partial").write_text("1")
        Path(env["SM_OUTPUT_DIR"], "failure").write_text("bad data " + "x" * 5000)
        sys.exit(1)
    """
    job = run_local(script_job(source, retry_strategy={"MaximumRetryAttempts": 3}))
    assert statuses(job) == ["Starting", "Downloading", "Training", "Uploading", "Failed"]
    assert job["FailureReason"].startswith("AlgorithmError: bad data x")
    assert len(job["FailureReason"]) == 1024
    assert archived(job) == {"partial": b"1"}


def test_without_a_failure_file_the_reason_names_the_exit_code(script_job):
    assert "algo-1 exited with code 7" in run_local(script_job("sys.exit(7)"))["FailureReason"]


def test_stopping_gives_the_whole_group_its_grace(script_job, start, tmp_path):
    running = start(script_job(SAVING_CHILD))
    eventually((tmp_path / "ready").exists)
    stop_local("job")
    assert describe_local("job")["TrainingJobStatus"] in ("Stopping", "Stopped")
    job = running.result()
    assert statuses(job)[-2:] == ["Stopping", "Stopped"]
    assert archived(job) == {"saved": b"late"}
    with pytest.raises(ValueError, match="already ended as Stopped"):
        stop_local("job")


def test_running_out_of_time_is_a_stop(script_job):
    job = run_local(script_job(SAVING_CHILD, stopping_condition={"MaxRuntimeInSeconds": 2}))
    assert (job["TrainingJobStatus"], job["SecondaryStatus"]) == ("Stopped", "MaxRuntimeExceeded")
    assert archived(job) == {"saved": b"late"}


def test_a_program_that_ignores_sigterm_is_killed(script_job, start, tmp_path):
    source = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        (outside / "ready").touch()
        time.sleep(600)
    """
    running = start(script_job(source), grace_seconds=0.1)
    eventually((tmp_path / "ready").exists)
    (pid,) = eventually(lambda: host_pids("job"))
    stop_local("job")
    assert running.result()["TrainingJobStatus"] == "Stopped"
    assert is_gone(pid)


@pytest.mark.parametrize("own_session", [False, True])
def test_nothing_outlives_a_completed_job(script_job, own_session):
    source = f"""
        child = subprocess.Popen(["sleep", "600"], start_new_session={own_session})
        (model / "pid").write_text(str(child.pid))
    """
    assert is_gone(int(archived(run_local(script_job(source)))["pid"]))


def test_a_killed_supervisor_fails_the_job_and_takes_its_host_along(script_job):
    source = """
        (model / "pid").write_text(str(os.getpid()))
        while "is process" not in (outside / "home/jobs/job/job.json").read_text():
            time.sleep(0.01)
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(100)
    """
    job = run_local(script_job(source))
    assert "algo-1 was killed by signal 9" in job["FailureReason"]
    assert eventually(lambda: is_gone(int(archived(job)["pid"])))


def test_a_sigterm_to_every_process_leaves_the_program_time_to_save(script_job):
    source = """
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(0.2)
        (model / "saved").touch()
    """
    job = run_local(script_job(source))
    assert (job["TrainingJobStatus"], archived(job)) == ("Completed", {"saved": b""})


def test_a_program_that_cannot_start_fails_the_job(script_job, tmp_path):
    (tmp_path / "program").write_text("#!/no/such/interpreter")
    (tmp_path / "program").chmod(0o700)
    job = run_local(script_job(algorithm={"ContainerEntrypoint": [str(tmp_path / "program")]}))
    assert "exited with code 127" in job["FailureReason"]
    assert "cannot start" in next(logs_local("job")).text


def test_a_dead_host_fails_the_job_without_waiting_for_the_rest(script_job):
    source = """
        if env["SM_CURRENT_HOST"] == "algo-2":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
    """
    job = run_local(script_job(source, resource_config={"InstanceCount": 2}))
    assert "algo-2 was killed by signal 9" in job["FailureReason"]


def test_the_failure_reason_covers_every_host_that_failed(script_job):
    source = """
        Path(env["SM_OUTPUT_DIR"], "failure").write_text(env["SM_CURRENT_HOST"] + "!" * 2000)
        sys.exit(1)
    """
    job = run_local(script_job(source, resource_config={"InstanceCount": 2}))
    assert "algo-1!" in job["FailureReason"]
    assert "algo-2!" in job["FailureReason"]


def test_an_interrupted_spot_job_resumes_from_its_checkpoint(script_job, start, tmp_path):
    source = """
        step = Path(env["FERROSTEP_CHECKPOINT_DIR"], "step")
        if step.exists():
            step.replace(model / "resumed")
        else:
            (model / "lost").touch()
            step.write_text("5")
            time.sleep(600)
    """
    store = tmp_path / "checkpoints"
    running = start(script_job(source, checkpoint_config={"S3Uri": store.as_uri()}, **SPOT))
    eventually((store / "step").exists)  # Synced while the job still runs.
    os.kill(eventually(lambda: host_pids("job"))[0], signal.SIGKILL)
    job = running.result()
    assert statuses(job)[2:6] == ["Training", "Interrupted", "Starting", "Downloading"]
    assert job["TrainingJobStatus"] == "Completed"
    assert archived(job) == {"resumed": b"5"}


def test_a_spot_job_is_not_restarted_for_ever(script_job):
    job = run_local(script_job("os.kill(os.getpid(), signal.SIGKILL)", **SPOT))
    assert job["TrainingJobStatus"] == "Failed"
    assert statuses(job).count("Interrupted") == MAX_INTERRUPTIONS
