"""What a local job's program is given, and what is kept of its work."""

import json
import logging
import os
import shutil
import stat
import sys
from datetime import UTC, datetime

import pytest
from botocore.validate import validate_parameters
from job_support import SAMPLES, archived, channel, eventually, statuses

from ferrostep.jobs import describe_local, fetch_model, list_local, logs_local, run_local
from ferrostep.jobs.request.schema import operation

LIST_INPUT = """
    folder = Path(env["SM_CHANNEL_TRAIN"])
    names = sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file())
    (model / env["SM_CURRENT_HOST"]).write_text(" ".join(names))
"""


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "100% data #1"
    (folder / "nested").mkdir(parents=True)
    for name in ("a", "b", "nested/c"):
        (folder / name).write_text(name)
    return folder


def test_a_job_runs_without_docker_or_credentials(script_job, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION", "PATH"):
        monkeypatch.delenv(name)
    source = """
        (model / "weights").write_text("w")
        Path(env["SM_OUTPUT_DATA_DIR"], "report").write_text("r")
    """
    job = run_local(script_job(source, tags=[{"Key": "a", "Value": "b"}]))
    assert statuses(job) == ["Starting", "Downloading", "Training", "Uploading", "Completed"]
    validate_parameters(job, operation("DescribeTrainingJob").output_shape)
    assert (tmp_path / "out/job/output/model.tar.gz").is_file()
    assert (archived(job), archived(job, "output")) == ({"weights": b"w"}, {"report": b"r"})
    assert describe_local("job") == job
    assert not (tmp_path / "home/jobs/job/work").exists()


def test_the_program_sees_the_container_contract(script_job, data, monkeypatch):
    monkeypatch.setenv("SM_CHANNEL_STALE", "left over")
    source = """
        files = Path(env["SM_INPUT_CONFIG_DIR"]).iterdir()
        config = {path.stem: json.loads(path.read_text()) for path in files}
        (model / "seen").write_text(json.dumps([dict(env), config, sys.argv[1:]]))
        Path(env["SM_CHANNEL_MY-DATA"], "a").write_text("overwritten")
    """
    arguments = ["$(echo no); *", "two words", ""]
    hyperparameters = {"batch-size": "8", "k": '"x y"', "sagemaker_region": "r"}
    request = script_job(
        source,
        algorithm={"ContainerArguments": arguments},
        hyper_parameters=hyperparameters,
        environment={"GREETING": "$HOME\n"},
        input_data_config=[channel("my-data", f"file://{data}", ContentType="text/csv")],
    )
    env, config, argv = json.loads(archived(run_local(request))["seen"])
    assert argv == arguments
    assert config["hyperparameters"] == hyperparameters
    assert config["inputdataconfig"]["my-data"] == {
        "TrainingInputMode": "File",
        "S3DistributionType": "FullyReplicated",
        "RecordWrapperType": "None",
        "ContentType": "text/csv",
    }
    assert config["resourceconfig"]["hosts"] == json.loads(env["SM_HOSTS"]) == ["algo-1"]
    assert json.loads(env["SM_HPS"]) == {"batch-size": 8, "k": "x y"}
    assert json.loads(env["SM_USER_ARGS"]) == ["--batch-size", "8", "-k", "x y"]
    assert (env["SM_HP_BATCH-SIZE"], env["GREETING"]) == ("8", "$HOME\n")
    assert env["SM_CHANNEL_MY-DATA"] == env["SAGEMAKER_BASE_DIR"] + "/input/data/my-data"
    assert env["TRAINING_JOB_NAME"] == "job"
    assert "SM_CHANNEL_STALE" not in env
    assert (data / "a").read_text() == "a"


def test_the_largest_hyperparameters_still_start(script_job):
    request = script_job(hyper_parameters={f"k{i}": "v" * 2500 for i in range(100)})
    assert run_local(request)["TrainingJobStatus"] == "Completed"


@pytest.mark.parametrize(
    ("hosts", "distribution", "expected"),
    [
        (2, "FullyReplicated", [b"a b nested/c"] * 2),
        (2, "ShardedByS3Key", [b"a nested/c", b"b"]),
        (4, "ShardedByS3Key", [b"a", b"b", b"nested/c", b""]),
    ],
)
def test_each_host_gets_its_share(script_job, data, hosts, distribution, expected):
    request = script_job(
        LIST_INPUT,
        input_data_config=[channel("train", data.as_uri(), distribution=distribution)],
        resource_config={"InstanceCount": hosts},
    )
    assert list(archived(run_local(request)).values()) == expected


def test_a_relative_manifest_picks_files(script_job, data, monkeypatch):
    monkeypatch.chdir(data)
    (data / "list").write_text(json.dumps([{"prefix": "file://./"}, "b", "nested/c"]))
    inputs = [channel("train", "file://list", "ManifestFile")]
    job = run_local(script_job(LIST_INPUT, input_data_config=inputs))
    assert archived(job) == {"algo-1": b"b nested/c"}


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        ('[{"prefix": "file://nested"}, "../a"]', "outside its folder"),
        ('[{"prefix": "file://."}, "missing"]', "No such file"),
        ('[{"prefix": "file://."}]', "no files at"),
        ('["a"]', "a manifest is a list"),
        ("[", "not valid JSON"),
    ],
)
def test_bad_input_fails_before_training(script_job, data, monkeypatch, manifest, expected):
    monkeypatch.chdir(data)
    (data / "list").write_text(manifest)
    job = run_local(script_job(input_data_config=[channel("a", "file://list", "ManifestFile")]))
    assert statuses(job) == ["Starting", "Downloading", "Failed"]
    assert expected in job["FailureReason"]


def test_a_fast_file_channel_of_one_file_is_read_only_and_reads_as_file_mode(script_job, data):
    source = """
        (model / "mode").write_text(oct(Path(env["SM_CHANNEL_X"], "a").stat().st_mode))
        Path(env["SM_INPUT_CONFIG_DIR"], "inputdataconfig.json").rename(model / "config")
    """
    inputs = [channel("x", (data / "a").as_uri(), InputMode="FastFile")]
    seen = archived(run_local(script_job(source, input_data_config=inputs)))
    assert seen["mode"] == b"0o100400"
    assert json.loads(seen["config"])["x"]["TrainingInputMode"] == "File"


def test_metrics_keep_their_last_match(script_job):
    source = r"""
        print("loss=0.9 diverged=1")
        sys.stderr.buffer.write(b"\xff" * 300_000 + b"\nacc=0.1\racc=0.75\r\n")
        print("diverged=nan acc=unknown")
        print("loss=1 loss=2.5e-1", end="")
    """
    names = ["loss", "acc", "diverged", "absent"]
    definitions = [{"Name": name, "Regex": rf"{name}=(\S+)"} for name in names]
    job = run_local(script_job(source, algorithm={"MetricDefinitions": definitions}))
    validate_parameters(job, operation("DescribeTrainingJob").output_shape)
    metrics = job["FinalMetricDataList"]
    assert {item["MetricName"]: item["Value"] for item in metrics} == {"loss": 0.25, "acc": 0.75}
    assert all(isinstance(item["Timestamp"], datetime) for item in metrics)


def test_a_flood_of_output_reaches_the_logger_whole_and_in_order(script_job, caplog):
    caplog.set_level(logging.INFO, "ferrostep.jobs")
    run_local(script_job('print("\\n".join(map(str, range(100_000))))'))
    lines = "\n".join(text for text in caplog.messages if text.startswith("algo-1 | "))
    assert lines.splitlines() == [f"algo-1 | {number}" for number in range(100_000)]


@pytest.mark.parametrize("compression", ["GZIP", "NONE"])
def test_the_model_can_be_fetched(script_job, tmp_path, compression):
    output = {"S3OutputPath": (tmp_path / "o t").as_uri(), "CompressionType": compression}
    source = '(model / "d").mkdir(); (model / "d/w").write_text("1")'
    job = run_local(script_job(source, output_data_config=output))
    assert (tmp_path / "o t/job/output/model/d/w").exists() == (compression == "NONE")
    assert fetch_model(job, tmp_path / "got") == [tmp_path / "got/d/w"]
    assert (tmp_path / "got/d/w").read_text() == "1"


def test_checkpoints_are_restored_and_synced(script_job, data, tmp_path):
    source = """
        folder = Path(env["SAGEMAKER_BASE_DIR"], "state")
        assert str(folder) == env["FERROSTEP_CHECKPOINT_DIR"]
        (folder / "a").rename(folder / "moved")
        Path(env["FERROSTEP_TENSORBOARD_DIR"], "events").write_text("e")
    """
    board = tmp_path / "board"
    request = script_job(
        source,
        checkpoint_config={"S3Uri": data.as_uri(), "LocalPath": "/opt/ml/state/"},
        tensor_board_output_config={"S3OutputPath": board.as_uri(), "LocalPath": "/opt/ml/../x"},
    )
    assert run_local(request)["TrainingJobStatus"] == "Completed"
    assert sorted(os.listdir(data)) == ["b", "moved", "nested"]
    assert os.listdir(board / "job/tensorboard-output") == ["events"]


def test_two_jobs_keep_their_tensorboard_logs_apart(script_job, tmp_path):
    source = 'Path(env["FERROSTEP_TENSORBOARD_DIR"], "events").write_text(env["TRAINING_JOB_NAME"])'
    board = {"S3OutputPath": (tmp_path / "board").as_uri()}
    for name in ("a", "b"):
        run_local(script_job(source, name=name, tensor_board_output_config=board))
    for name in ("a", "b"):
        assert (tmp_path / "board" / name / "tensorboard-output/events").read_text() == name


@pytest.mark.parametrize("store", ["folder", "link from another home", "s3"])
def test_a_second_job_is_kept_from_a_running_jobs_checkpoints(
    script_job, start, tmp_path, monkeypatch, request, store
):
    first = second = (tmp_path / "state").as_uri()
    if store == "s3":
        first = second = f"s3://{request.getfixturevalue('bucket')}/state"
    source = """
        (outside / "ready").touch()
        while not (outside / "done").exists():
            time.sleep(0.01)
    """
    running = start(script_job(source, checkpoint_config={"S3Uri": first}))
    eventually((tmp_path / "ready").exists)
    if store.startswith("link"):
        (tmp_path / "link").symlink_to("state")
        second = (tmp_path / "link").as_uri()
        monkeypatch.setenv("FERROSTEP_HOME", str(tmp_path / "other"))
    rival = script_job(name="rival", checkpoint_config={"S3Uri": second + "/"})
    try:
        with pytest.raises(ValueError, match="another job is running with its checkpoints"):
            run_local(rival)
        assert not list(tmp_path.glob("*/jobs/rival"))
    finally:
        (tmp_path / "done").touch()
    running.result()
    assert run_local(rival)["TrainingJobStatus"] == "Completed"


def test_an_entry_point_is_told_that_sagemaker_sets_no_variables(script_job, caplog):
    first = run_local(script_job())["SecondaryStatusTransitions"][0]["StatusMessage"]
    assert "ContainerEntrypoint bypasses the toolkit" in first
    assert first in caplog.text


def test_an_entry_point_finds_its_code_and_folders_as_on_sagemaker(script_job, source):
    (source / "run.py").write_text(
        "import os, shutil\n"
        "base = os.environ.get('SAGEMAKER_BASE_DIR', '/opt/ml')\n"
        "shutil.copy(base + '/input/config/hyperparameters.json', base + '/model')"
    )
    request = script_job(
        algorithm={"ContainerEntrypoint": [sys.executable, "/opt/ml/input/data/code/run.py"]},
        input_data_config=[channel("code", source.as_uri())],
    )
    assert archived(run_local(request)) == {"hyperparameters.json": b"{}"}


def test_a_log_is_read_while_the_job_runs_and_after(script_job, start, tmp_path):
    source = """
        print("first", env["SM_CURRENT_HOST"])
        print("unfinished", end="")
        while not (outside / "go").exists():
            time.sleep(0.01)
        sys.stderr.write(" line")
    """
    start(script_job(source, resource_config={"InstanceCount": 2}))
    eventually(list_local)
    followed = logs_local("job", follow=True)
    assert {next(followed).text, next(followed).text} == {"first algo-1", "first algo-2"}
    (tmp_path / "go").touch()
    assert sorted(followed) == [("algo-1", "unfinished line"), ("algo-2", "unfinished line")]
    assert [str(line) for line in logs_local("job")] == [
        f"{host} | {text}"
        for host in ("algo-1", "algo-2")
        for text in (f"first {host}", "unfinished line")
    ]
    with pytest.raises(ValueError, match="no local job is named other"):
        logs_local("other")


def test_a_folder_that_cannot_be_removed_does_not_fail_the_job(script_job, monkeypatch, caplog):
    def refuse(*_, **__):
        raise PermissionError("busy")

    with monkeypatch.context() as patch:
        patch.setattr(os, "rmdir", refuse)  # Permissions would not stop root.
        job = run_local(script_job('(model / "w").write_text("1")'))
    assert job["TrainingJobStatus"] == "Completed"
    assert "could not remove" in caplog.text


def test_output_that_cannot_be_uploaded_is_kept(script_job, tmp_path):
    (tmp_path / "out").write_text("a file where the folder should be")
    job = run_local(script_job('(model / "w").write_text("1")'))
    assert job["TrainingJobStatus"] == "Failed"
    assert "files are kept in" in job["FailureReason"]
    assert len(list(tmp_path.glob("home/jobs/job/work/*/algo-1/model/w"))) == 1


def test_records_are_private_and_hold_no_environment_values(script_job, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    job = run_local(script_job("sys.exit(3)", environment={"TOKEN": "hunter2"}))
    folder = tmp_path / "home/jobs/job"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    stored = "".join(path.read_text() for path in folder.iterdir())
    assert "TOKEN" in job["Environment"]
    assert "hunter2" not in f"{job}{stored}{caplog.text}"


def test_a_name_is_used_once(script_job):
    first = run_local(script_job())
    with pytest.raises(ValueError, match="a job named job exists"):
        run_local(script_job())
    assert describe_local("job") == first


@pytest.mark.parametrize("name", ["absent", "../job", ""])
def test_an_unknown_job_is_an_error(name):
    with pytest.raises(ValueError, match=r"no local job|not a job name"):
        describe_local(name)


def test_version_1_records_read_and_others_are_refused(tmp_path):
    jobs = tmp_path / "home/jobs"
    for name in ("old", "new", "broken"):
        (jobs / name).mkdir(parents=True)
    shutil.copy(SAMPLES / "record_v1.json", jobs / "old/job.json")
    (jobs / "new/job.json").write_text('{"version": 2}')
    (jobs / "broken/job.json").write_text('{"version": 1, "descr')
    (metric,) = describe_local("old")["FinalMetricDataList"]
    assert metric["Timestamp"] == datetime(2027, 1, 2, 10, 0, 4, tzinfo=UTC)
    with pytest.raises(ValueError, match="has version 2"):
        describe_local("new")
    with pytest.raises(ValueError, match="is damaged"):
        describe_local("broken")
    assert [job["TrainingJobName"] for job in list_local()] == ["old"]
