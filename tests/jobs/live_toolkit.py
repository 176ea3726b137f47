"""Script mode beside the ``sagemaker-training`` package, which runs scripts in AWS's images."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
from job_support import HYPERPARAMETERS, archived, channel

from ferrostep.jobs import CreateTrainingJobRequest, fetch_model, run_local
from ferrostep.jobs.aws.policy import plan_sagemaker
from ferrostep.jobs.request.script import is_program_name

from support import DIGITS, ROOT, python

pytestmark = pytest.mark.usefixtures("offline")

REPORT = """
    import shutil
    base = Path(env["SAGEMAKER_BASE_DIR"])
    if "COPIES" in env:
        shutil.copytree(base, Path(env["COPIES"], base.name))
    prefixes = ("SM_", "SAGEMAKER_", "CURRENT_HOST")
    variables = {name: text for name, text in env.items() if name.startswith(prefixes)}
    seen = {"argv": sys.argv, "cwd": os.getcwd(), **variables}
    (model / "seen").write_text(json.dumps(seen).replace(str(base), "/opt/ml"))
    (model / "seen").rename(model / env["SM_CURRENT_HOST"])
"""
RESERVED = {
    "_tuning_objective_metric": "loss",
    "default_user_module_name": "user",
    "sagemaker_container_log_level": 30,
    "sagemaker_enable_cloudwatch_metrics": False,
    "sagemaker_estimator_module": "sagemaker.pytorch.estimator",
    "sagemaker_job_name": "job",
    "sagemaker_region": "eu-west-1",
}


def on_loopback(text):
    """The toolkit resolves every host's name before it starts."""
    return re.sub(r"algo-(\d)", r"127.0.0.\1", text)


def run_toolkit(base, **variables):
    resources = base / "input/config/resourceconfig.json"
    resources.write_text(on_loopback(resources.read_text()))
    code = "from sagemaker_training.cli.train import main; main()"
    python(code, SAGEMAKER_BASE_DIR=str(base), TRAINING_JOB_NAME="job", **variables)


@pytest.mark.parametrize(
    ("encode", "reserved", "hosts", "environment"),
    [
        (json.dumps, RESERVED, 2, {}),
        (str, {}, 1, {}),
        (json.dumps, {"sagemaker_torch_distributed_enabled": True}, 2, {}),
        (json.dumps, {"sagemaker_program": "run.sh"}, 1, {}),
        (json.dumps, {"sagemaker_program": "absent.py"}, 1, {"SAGEMAKER_PROGRAM": "train.py"}),
    ],
)
def test_the_script_sees_what_the_toolkit_shows_it(
    script_mode, source, tmp_path, encode, reserved, hosts, environment
):
    (source / "run.sh").write_text(f'exec {sys.executable} train.py "$@"')
    inputs = [
        channel("my-data.v2", DIGITS.as_uri(), ContentType="text/csv"),
        channel("Train", DIGITS.as_uri(), InputMode="FastFile"),
    ]
    request = script_mode(
        REPORT,
        reserved,
        input_data_config=inputs,
        resource_config={"InstanceCount": hosts},
        environment=environment | {"COPIES": str(tmp_path / "copies")},
    )
    encoded = {name: encode(value) for name, value in HYPERPARAMETERS.items()}
    ours = archived(run_local(request.replace(hyper_parameters=request.hyper_parameters | encoded)))
    assert len(ours) == hosts
    for host, seen in ours.items():
        run_toolkit(base := tmp_path / "copies" / host, **environment)
        theirs = json.loads((base / "model" / on_loopback(host)).read_text())
        assert len(theirs) > 45
        assert json.loads(on_loopback(seen.decode())) == theirs


def test_the_same_program_names_are_refused(tmp_path):
    names = [
        "a.py",
        "b/a.sh",
        ".a",
        "a+b",
        "+a",
        "-a",
        "/a",
        "a/",
        "a//b",
        "./a",
        "a/../b",
        "a b",
        "é",
        "",
    ]
    code = """
        import sys
        from sagemaker_training import errors, process
        for name in sys.argv[1:]:
            try:
                print(bool(process.validate_entry_point(name)))
            except errors.ClientError:
                print(False)
    """
    theirs = python(code, *names, SAGEMAKER_BASE_DIR=str(tmp_path)).split()
    assert [str(is_program_name(name)) for name in names] == theirs


def test_the_manuals_script_runs_unchanged_under_the_toolkit(s3, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    packed = shutil.make_archive(tmp_path / "source", "gztar", "examples/job_script")
    s3.upload_file(packed, bucket, "source.tar.gz")
    s3.upload_file(DIGITS, bucket, "train/digits.jsonl")
    text = (ROOT / "examples/job_script.json").read_text()
    for here, there in {
        "examples/job_script": "source.tar.gz",
        "examples/digits.jsonl": "train/",
        "build/jobs": "models",
    }.items():
        text = text.replace(f"file://{here}", f"s3://{bucket}/{there}")
    request = CreateTrainingJobRequest.from_json(text)
    assert plan_sagemaker(request.to_boto3()) == json.loads(text)
    (ours,) = fetch_model(run_local(request), tmp_path / "ours")

    base = tmp_path / "ml"  # Only what the service itself puts there.
    for folder in ("input/config", "input/data/train", "model", "output"):
        (base / folder).mkdir(parents=True)
    shutil.copy(DIGITS, base / "input/data/train")
    for name, content in {
        "hyperparameters": request.hyper_parameters,
        "inputdataconfig": {"train": {"TrainingInputMode": "File"}},
        "resourceconfig": {"current_host": "algo-1", "hosts": ["algo-1"]},
    }.items():
        (base / f"input/config/{name}.json").write_text(json.dumps(content))
    run_toolkit(base)
    np.testing.assert_array_equal(np.load(ours), np.load(base / "model/weights.npy"))


def test_the_ranks_are_torchruns(script_mode, source, tmp_path):
    code = """
        names = [name for name in env if "RANK" in name or "WORLD" in name or "ROLE_" in name]
        (model / "seen").write_text(json.dumps({name: env[name] for name in names}))
    """
    job = run_local(script_mode(code, {"sagemaker_torch_distributed_enabled": True}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", *meeting, source / "train.py"]
    subprocess.run(command, env=os.environ | {"SM_MODEL_DIR": str(tmp_path)}, check=True)
    assert json.loads(archived(job)["seen"]) == json.loads((tmp_path / "seen").read_text())
