"""Script mode, run locally. The live_*.py files compare it with AWS's own packages."""

import json
import os
import shutil
import sys
import tarfile

import pytest
from job_support import archived, channel, member, write_archive

from ferrostep.cli import main
from ferrostep.jobs import CreateTrainingJobRequest, RequestError, list_local, run_local
from ferrostep.jobs.local import sources
from ferrostep.jobs.storage.archives import Limits

from support import ROOT

SOURCE, PROGRAM = "sagemaker_submit_directory", "sagemaker_program"
REPORT = """
    seen = {"argv": sys.argv, "env": dict(env), "cwd": os.getcwd(), "python": sys.executable}
    (model / env["SM_CURRENT_HOST"]).write_text(json.dumps(seen))
"""
USES_ITS_SOURCE = """
    from helpers.answer import ANSWER
    (model / "answer").write_text(ANSWER)
    Path("train.py").write_text("spoilt")
"""


def seen_by(job, host="algo-1"):
    assert job["TrainingJobStatus"] == "Completed", job["FailureReason"]
    return json.loads(archived(job)[host])


def with_source(request, uri):
    return request.replace(hyper_parameters=request.hyper_parameters | {SOURCE: uri})


def first_status(job):
    return job["SecondaryStatusTransitions"][0]["StatusMessage"]


@pytest.mark.parametrize(
    "kind", ["folder", "relative", "archive", "s3 archive", "s3 folder", "s3 folder/", "channel"]
)
def test_the_source_comes_from_anywhere(script_mode, source, tmp_path, monkeypatch, request, kind):
    (source / "helpers").mkdir()
    (source / "helpers/answer.py").write_text("ANSWER = '42'")
    job = script_mode(USES_ITS_SOURCE)
    packed = shutil.make_archive(tmp_path / "sourcedir", "gztar", source)
    monkeypatch.chdir(tmp_path)
    uri = {"folder": source.as_uri(), "relative": "file://my source"}.get(kind, f"file://{packed}")
    if kind.startswith("s3"):
        s3, bucket = request.getfixturevalue("s3"), request.getfixturevalue("bucket")
        s3.upload_file(packed, bucket, "code.tar.gz")
        for name in ("train.py", "helpers/answer.py"):
            s3.upload_file(source / name, bucket, f"code/{name}")
        uri = f"s3://{bucket}/code" + kind.replace(" archive", ".tar.gz").replace(" folder", "")[2:]
    elif kind == "channel":  # As the SDK sends it under network isolation.
        job = job.replace(input_data_config=[channel("code", uri)])
        uri = "/opt/ml/input/data/code/sourcedir.tar.gz"
    assert archived(run_local(with_source(job, uri))) == {"answer": b"42"}
    assert (source / "train.py").read_text() != "spoilt"
    assert sorted(os.listdir(tmp_path / "home/jobs/job")) == [
        "algo-1.log",
        "job.json",
        "runner.lock",
    ]


def test_the_source_may_be_the_program_alone_or_hold_the_jobs_own_folders(
    script_mode, source, tmp_path
):
    alone = with_source(script_mode(REPORT, name="alone"), (source / "train.py").as_uri())
    around = script_mode(REPORT, {PROGRAM: "my_train.py", SOURCE: tmp_path.as_uri()})
    shutil.copy(source / "train.py", tmp_path / "my_train.py")
    assert [seen_by(run_local(job))["argv"] for job in (alone, around)] == [
        ["train.py"],
        ["my_train.py"],
    ]


def test_arguments_and_variables_are_the_toolkits(script_mode, tmp_path):
    given = {
        "batch-size": 8,
        "k": "$(touch injected); *",
        "nothing": None,
        "table": {"b": 2, "a": 1},
        "flag": True,
        "_tuning_objective_metric": "loss",
        "sagemaker_container_log_level": 10,
        "sagemaker_estimator_class_name": "PyTorch",
    }
    seen = seen_by(run_local(script_mode(REPORT, given)))
    env, base = seen["env"], seen["env"]["SAGEMAKER_BASE_DIR"]
    assert seen["argv"] == [
        *("train.py", "--batch-size", "8", "--flag", "True", "-k", "$(touch injected); *"),
        *("--nothing", "", "--table", "a=1,b=2"),
    ]
    assert json.loads(env["SM_USER_ARGS"]) == seen["argv"][1:]
    assert {name: env[name] for name in env if name.startswith("SM_HP_")} == {
        "SM_HP_BATCH-SIZE": "8",
        "SM_HP_K": "$(touch injected); *",
        "SM_HP_NOTHING": "",
        "SM_HP_TABLE": '{"a":1,"b":2}',
        "SM_HP_FLAG": "true",
    }
    assert env["SM_FRAMEWORK_PARAMS"] == '{"sagemaker_estimator_class_name":"PyTorch"}'
    assert (env["SM_LOG_LEVEL"], env["SM_OUTPUT_INTERMEDIATE_DIR"]) == (
        "10",
        f"{base}/output/intermediate",
    )
    assert (seen["cwd"], seen["python"]) == (f"{base}/code", sys.executable)
    assert not list(tmp_path.rglob("injected"))


def test_container_paths_in_settings_lead_to_the_hosts_folders(script_mode, tmp_path):
    given = {"out": "/opt/ml/model", "state": "/state/last", "other": "/opt/mlflow"}
    request = script_mode(
        REPORT,
        given,
        environment={"CACHE": "/opt/ml/cache"},
        checkpoint_config={"S3Uri": (tmp_path / "state").as_uri(), "LocalPath": "/state/"},
    )
    job = run_local(request)
    env = seen_by(job)["env"]
    assert json.loads(env["SM_HPS"]) == {
        "out": env["SM_MODEL_DIR"],
        "state": env["FERROSTEP_CHECKPOINT_DIR"] + "/last",
        "other": "/opt/mlflow",
    }
    assert env["CACHE"] == env["SAGEMAKER_BASE_DIR"] + "/cache"
    assert job["HyperParameters"] == request.hyper_parameters


def test_the_status_says_what_is_not_pulled_or_installed(script_mode, source, tmp_path, capsys):
    assert "requirements" not in first_status(run_local(script_mode(name="plain")))
    (source / "requirements.txt").write_text("--no-index\nnot-a-package")
    job = run_local(script_mode())
    assert job["TrainingJobStatus"] == "Completed"
    (tmp_path / "request.json").write_text(script_mode().to_json())
    assert main(["job", "validate", str(tmp_path / "request.json"), "--for", "local"]) == 0
    for message in (first_status(job), capsys.readouterr().out):
        assert "TrainingImage (not pulled" in message
        assert "requirements.txt (not installed" in message


@pytest.mark.parametrize("first_line", ["#!/bin/sh", ""])
def test_a_shell_script_gets_its_arguments_as_they_are_and_this_python(
    script_mode, source, first_line
):
    (source / "run.sh").write_text(f'{first_line}\nexec python train.py "$@"\n')
    seen = seen_by(run_local(script_mode(REPORT, {PROGRAM: "run.sh", "text": "a  b; $HOME"})))
    assert seen["argv"] == ["train.py", "--text", "a  b; $HOME"]
    assert seen["python"] == sys.executable


@pytest.mark.parametrize("program", ["tools/go.py", "tools.go"])
def test_a_program_in_a_subfolder_or_package_imports_from_the_top(script_mode, source, program):
    (source / "tools").mkdir()
    (source / "tools/go.py").write_text("import train")
    if is_package := program == "tools.go":
        (source / "setup.py").write_text("raise SystemExit(1)")
    job = run_local(script_mode(REPORT, {PROGRAM: program}))
    assert seen_by(job)["argv"][0].endswith("tools/go.py")
    assert ("setup.py (not installed" in first_status(job)) == is_package


def test_hosts_under_torchrun_get_their_ranks_and_one_meeting_place(script_mode):
    given = {"sagemaker_torch_distributed_enabled": True, "sagemaker_mpi_enabled": False}
    job = run_local(script_mode(REPORT, given, resource_config={"InstanceCount": 2}))
    first, second = (seen_by(job, host)["env"] for host in ("algo-1", "algo-2"))
    ranks = [(env["RANK"], env["LOCAL_RANK"], env["WORLD_SIZE"]) for env in (first, second)]
    assert ranks == [("0", "0", "2"), ("1", "0", "2")]
    assert (first["MASTER_ADDR"], first["MASTER_PORT"]) == ("127.0.0.1", second["MASTER_PORT"])


def test_a_restarted_host_gets_a_clean_source(script_mode, tmp_path):
    code = """
        Path("train.py").write_text("spoilt")
        if not (started := Path(env["FERROSTEP_CHECKPOINT_DIR"], "started")).exists():
            started.touch()
            os.kill(os.getpid(), signal.SIGKILL)
    """
    request = script_mode(
        code,
        checkpoint_config={"S3Uri": (tmp_path / "state").as_uri()},
        enable_managed_spot_training=True,
        stopping_condition={"MaxWaitTimeInSeconds": 86400},
    )
    assert run_local(request)["TrainingJobStatus"] == "Completed"


def test_intermediate_output_is_copied_where_the_request_says(script_mode, tmp_path):
    code = 'Path(env["SM_OUTPUT_INTERMEDIATE_DIR"], "plot").write_text("1")'
    run_local(script_mode(code, {"sagemaker_s3_output": (tmp_path / "live").as_uri()}))
    assert (tmp_path / "live/job/output/intermediate/plot").read_text() == "1"


def test_a_failure_quotes_the_error_without_secrets(script_mode):
    environment = {"TOKEN": "hunter2", "DEBUG": "1"}
    job = run_local(script_mode('raise KeyError(env["TOKEN"] + " 1")', environment=environment))
    assert "algo-1 exited with code 1: KeyError: '<redacted> 1'" in job["FailureReason"]


def test_an_empty_model_is_warned_of(script_mode, caplog):
    run_local(script_mode())
    assert "saved nothing in SM_MODEL_DIR" in caplog.text


def assert_refused(request, expected, tmp_path):
    with pytest.raises(RequestError) as caught:
        run_local(request)
    (fault,) = caught.value.faults
    assert expected in fault
    assert (list_local(), list(tmp_path.glob("home/jobs/*"))) == ([], [])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({PROGRAM: "trian.py"}, "no file trian.py; did you mean train.py?"),
        ({PROGRAM: "../train.py"}, "must be a path inside the source"),
        ({PROGRAM: "/bin/true"}, "must be a path inside the source"),
        ({PROGRAM: "-c"}, "must be a path inside the source"),
        ({PROGRAM: "train.py; true"}, "must be a path inside the source"),
        ({PROGRAM: 7}, "must be a path inside the source"),
        ({PROGRAM: None}, "sagemaker_program: is required"),
        ({SOURCE: None}, "sagemaker_submit_directory: is required"),
        ({SOURCE: ["file://a"]}, "must be a URI"),
        ({SOURCE: "file:///no/such/source"}, "no files at file:///no/such/source"),
        ({SOURCE: "/opt/ml/code"}, "a path in the image"),
        (
            {SOURCE: "/opt/ml/input/data/code/a.tar.gz"},
            "the channel 'code', which the request lacks",
        ),
        ({"sagemaker_mpi_enabled": True}, "needs the image's launcher"),
        ({"sagemaker_s3_output": "there"}, "sagemaker_s3_output: must start with"),
        ({"text": "a\0"}, "NUL"),
    ],
)
def test_a_bad_setting_is_one_fault_and_no_job(script_mode, tmp_path, given, expected):
    assert_refused(script_mode("", given), expected, tmp_path)


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ([member("train.py"), member("../../../../escaped")], "outside its folder"),
        ([member("train.py", type=tarfile.SYMTYPE, linkname=__file__)], "outside its folder"),
        ([member("source/train.py")], "did you mean source/train.py?"),
        (None, "is not a tar archive"),
    ],
)
def test_a_bad_archive_is_one_fault_and_no_job(script_mode, tmp_path, members, expected):
    (packed := tmp_path / "source.tar.gz").write_bytes(b"PK")
    if members:
        write_archive(packed, *members)
    assert_refused(script_mode("", {SOURCE: packed.as_uri()}), expected, tmp_path)
    assert not list(tmp_path.rglob("escaped"))


def test_a_source_past_the_size_limit_is_refused_without_being_copied(
    script_mode, source, tmp_path
):
    header = tarfile.TarInfo("huge")
    header.size = sources.SOURCE_LIMITS.size + 1
    (tmp_path / "huge.tar").write_bytes(header.tobuf())
    request = script_mode("", {SOURCE: (tmp_path / "huge.tar").as_uri()})
    assert_refused(request, "size limit of 4 GiB", tmp_path)
    with (source / "sparse").open("wb") as file:
        file.truncate(header.size)
    assert_refused(script_mode(), "size limit of 4 GiB", tmp_path)


def test_a_folder_of_too_many_files_is_refused(script_mode, source, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "SOURCE_LIMITS", Limits(entries=3, size=1 << 20))
    for name in "abcd":
        (source / name).touch()
    assert_refused(script_mode(), "limit of 3 files", tmp_path)


@pytest.fixture
def model_trainer(script_mode, source, tmp_path):
    """Makes a request of the shape that the SDK's ModelTrainer sends."""

    def make(code=None, distributed=None, driver="basic_script_driver.py"):
        request, drivers = script_mode(REPORT), tmp_path / "drivers"
        drivers.mkdir()
        code = {"entry_script": "train.py", "command": None, "requirements": None} | (code or {})
        (drivers / "sourcecode.json").write_text(json.dumps(code))
        (drivers / "distributed.json").write_text(json.dumps(distributed or {}))
        (drivers / "sm_train.sh").write_text(f"exit 1 # {driver}")
        start = {
            "ContainerEntrypoint": ["/bin/bash"],
            "ContainerArguments": ["-c", "/opt/ml/input/data/sm_drivers/sm_train.sh"],
        }
        return request.replace(
            algorithm_specification=request.algorithm_specification | start,
            hyper_parameters={"z-rate": "0.5", "k": "true"},
            input_data_config=[
                channel("code", source.as_uri()),
                channel("sm_drivers", drivers.as_uri()),
            ],
        )

    return make


def test_a_model_trainer_request_gets_the_drivers_arguments(model_trainer):
    job = run_local(model_trainer(distributed={"smp": None}, driver="torchrun_driver.py"))
    seen = seen_by(job)
    assert seen["argv"] == ["train.py", "--z-rate", "0.5", "--k", "true"]
    assert (seen["env"]["SM_HP_Z_RATE"], seen["env"]["RANK"]) == ("0.5", "0")
    assert seen["cwd"] == seen["env"]["SM_SOURCE_DIR"]
    assert "bypasses" not in first_status(job)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"code": {"command": "python train.py"}}, "needs an entry_script"),
        ({"code": {"entry_script": "other.py"}}, "no file other.py"),
        ({"distributed": {"mpi_additional_options": None}}, "only plain Torchrun"),
    ],
)
def test_what_the_drivers_need_an_image_for_is_refused(model_trainer, tmp_path, options, expected):
    assert_refused(model_trainer(**options), expected, tmp_path)


def test_the_manual_shows_the_example_whole_and_it_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    for name in ("job_script/train.py", "job_script.json"):
        assert (ROOT / "examples" / name).read_text() in (ROOT / "docs/jobs.md").read_text()
    request = CreateTrainingJobRequest.read("examples/job_script.json")
    job = run_local(request.replace(output_data_config={"S3OutputPath": tmp_path.as_uri()}))
    (accuracy,) = job["FinalMetricDataList"]
    assert accuracy["Value"] > 0.9
