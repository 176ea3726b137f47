"""Requests as version 3 of the SageMaker Python SDK sends them, to moto's server, run locally."""

import json
import shutil

import boto3
import pytest
from botocore.client import BaseClient
from job_support import HYPERPARAMETERS, IMAGE, TORCH_SCRIPT, fetched

from ferrostep import jobs
from ferrostep.jobs.aws.policy import plan_sagemaker

# The job holds the SDK's own drivers, so the script can ask them what they would have given it.
REPORT = """
import json, os, sys
from pathlib import Path
env, base = os.environ, os.environ["SAGEMAKER_BASE_DIR"]
drivers = Path(env["SM_CHANNEL_SM_DRIVERS"])
ours = {name: text.replace(base, "/opt/ml") for name, text in env.items() if name[:3] == "SM_"}
sys.path.insert(0, str(drivers))
from scripts import environment
from distributed_drivers import basic_script_driver

def read(path):
    return json.loads(Path(path).read_text())

environment.read_source_code_json = lambda: read(drivers / "sourcecode.json")
environment.read_distributed_json = lambda: read(drivers / "distributed.json")
environment.SM_LOG_LEVEL = 20
environment.SM_MASTER_ADDR, environment.SM_MASTER_PORT = env["MASTER_ADDR"], int(env["MASTER_PORT"])
environment.log_env_variables = lambda **_: None
names = ("resourceconfig", "inputdataconfig", "hyperparameters")
environment.set_env(*(read(f"{base}/input/config/{name}.json") for name in names), "exports")
lines = Path("exports").read_text().splitlines()
theirs = dict(line.removeprefix("export ")[:-1].split("='", 1) for line in lines)
commands = [sys.argv, basic_script_driver.create_commands()[1:]]
Path(env["SM_MODEL_DIR"], "seen").write_text(json.dumps([ours, theirs, commands]))
"""
TRUST = {
    "Version": "2012-10-17",
    "Statement": [
        {
            "Effect": "Allow",
            "Principal": {"Service": "sagemaker.amazonaws.com"},
            "Action": "sts:AssumeRole",
        }
    ],
}


@pytest.fixture
def train(offline, s3, bucket, source, tmp_path, monkeypatch):
    """Returns the request that a ModelTrainer sends."""
    from sagemaker.core.helper.session_helper import Session
    from sagemaker.core.training import configs
    from sagemaker.train import ModelTrainer

    for name in ("2", "4"):
        s3.put_object(Bucket=bucket, Key=f"train/{name}", Body=b"")
    role = boto3.client("iam").create_role(
        RoleName=bucket, AssumeRolePolicyDocument=json.dumps(TRUST)
    )

    make_call, sent = BaseClient._make_api_call, []

    def intercept(client, operation, members):  # The SDK makes clients of its own.
        if operation == "CreateTrainingJob":
            sent.append(members)
        if operation == "SimulatePrincipalPolicy":  # moto lacks it.
            return {"EvaluationResults": []}
        return make_call(client, operation, members)

    monkeypatch.setattr(BaseClient, "_make_api_call", intercept)

    def run(code, hosts=1, packed=False, start=None, **options):
        (source / "train.py").write_text(code)
        (source / "requirements.txt").write_text("--no-index\nnot-a-package")
        folder = shutil.make_archive(tmp_path / "source", "gztar", source) if packed else source
        data = configs.S3DataSource(
            s3_data_type="S3Prefix",
            s3_uri=f"s3://{bucket}/train/",
            s3_data_distribution_type="ShardedByS3Key",
        )
        trainer = ModelTrainer(
            training_image=IMAGE,
            role=role["Role"]["Arn"],
            sagemaker_session=Session(boto3.Session(), default_bucket=bucket),
            source_code=configs.SourceCode(
                source_dir=str(folder),
                requirements="requirements.txt",
                **(start or {"entry_script": "train.py"}),
            ),
            compute=configs.Compute(instance_type="ml.c5.xlarge", instance_count=hosts),
            **options,
        )
        trainer.train([configs.InputData(channel_name="train", data_source=data)], wait=False)
        request = jobs.CreateTrainingJobRequest.from_dict(*sent)
        assert plan_sagemaker(request.to_boto3()) == request.to_boto3()
        return request

    return run


@pytest.mark.parametrize("variant", ["folder", "archive", "torchrun"])
def test_the_script_sees_what_the_drivers_show_it(train, tmp_path, variant):
    from sagemaker.train.distributed import Torchrun

    options = {"archive": {"packed": True}, "torchrun": {"distributed": Torchrun()}}.get(
        variant, {}
    )
    job = jobs.run_local(train(REPORT, hyperparameters=dict(HYPERPARAMETERS), **options))
    ours, theirs, commands = json.loads(fetched(job, tmp_path / "got")["seen"])
    for variables in (ours, theirs):  # Only here does the order of keys differ.
        variables["SM_TRAINING_ENV"] = json.loads(variables["SM_TRAINING_ENV"])
    assert ours == theirs
    assert commands[0] == commands[1]
    assert (
        "requirements.txt (not installed" in job["SecondaryStatusTransitions"][0]["StatusMessage"]
    )


def test_a_torch_script_averages_gradients_over_two_hosts(train, tmp_path):
    from sagemaker.train.distributed import Torchrun

    job = jobs.run_local(train(TORCH_SCRIPT, hosts=2, distributed=Torchrun()))
    assert fetched(job, tmp_path / "got") == {"algo-1": "3.0", "algo-2": "3.0"}


@pytest.mark.parametrize("variant", ["command", "mpi"])
def test_what_needs_the_image_is_refused(train, variant):
    from sagemaker.train.distributed import MPI

    options = {"distributed": MPI()} if variant == "mpi" else {"start": {"command": "true"}}
    with pytest.raises(jobs.RequestError, match=r"no command|only plain Torchrun"):
        jobs.run_local(train("", **options))
    assert jobs.list_local() == []
