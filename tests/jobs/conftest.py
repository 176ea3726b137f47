import contextlib
import json
import socket
import sys
import textwrap
import uuid
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
from job_support import IMAGE, ROLE, SAMPLES

from ferrostep.jobs import CreateTrainingJobRequest, list_local, run_local, stop_local

PRELUDE = """\
import json, os, signal, subprocess, sys, time
from pathlib import Path
env = os.environ
model = Path(env["SM_MODEL_DIR"])
outside = Path(sys.argv[0]).parent
"""


@pytest.fixture
def full():
    """A request that sets all 28 members."""
    return json.loads((SAMPLES / "full_request.json").read_text())


@pytest.fixture
def script_job(tmp_path):
    """Makes a request whose entry point is a Python script."""

    def make(source="", *, name="job", algorithm=None, **members):
        script = tmp_path / f"{name}.py"
        script.write_text(PRELUDE + textwrap.dedent(source))
        return CreateTrainingJobRequest(
            training_job_name=name,
            role_arn=ROLE,
            algorithm_specification={
                "TrainingImage": "example/image",
                "TrainingInputMode": "File",
                "ContainerEntrypoint": [sys.executable, "-S", str(script)],
                **(algorithm or {}),
            },
            output_data_config={"S3OutputPath": (tmp_path / "out").as_uri()},
        ).replace(**members)

    return make


@pytest.fixture
def remote(full):
    """The same, as SageMaker would take it."""
    full["AlgorithmSpecification"]["TrainingImage"] = IMAGE
    return full


@pytest.fixture
def source(tmp_path):
    """The folder of a script-mode job's source."""
    (tmp_path / "my source").mkdir()
    return tmp_path / "my source"


@pytest.fixture
def script_mode(source, tmp_path):
    """Makes a request in script mode, encoded as the SDK's estimators encode it."""

    def make(code="", hyperparameters=None, *, name="job", **members):
        (source / "train.py").write_text(PRELUDE + textwrap.dedent(code))
        given = {"sagemaker_program": "train.py", "sagemaker_submit_directory": source.as_uri()}
        given |= hyperparameters or {}
        return CreateTrainingJobRequest(
            training_job_name=name,
            role_arn=ROLE,
            algorithm_specification={"TrainingImage": IMAGE, "TrainingInputMode": "File"},
            hyper_parameters={key: json.dumps(value) for key, value in given.items()},
            output_data_config={"S3OutputPath": (tmp_path / "out").as_uri()},
        ).replace(**members)

    return make


@pytest.fixture
def start(isolated):
    """Runs a job in the background and returns its future."""
    with ThreadPoolExecutor() as pool:
        yield lambda request, **options: pool.submit(run_local, request, **options)
        for job in list_local():
            with contextlib.suppress(ValueError):
                stop_local(job["TrainingJobName"])


@pytest.fixture(scope="session")
def moto_endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(isolated, moto_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_endpoint)
    return boto3.client("s3")


@pytest.fixture
def offline(isolated, tmp_path, monkeypatch):
    """For AWS's own packages: no telemetry, and a failure if one looks beyond loopback."""
    config = tmp_path / "sdk.yaml"
    config.write_text(
        "SchemaVersion: '1.0'\nSageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}"
    )
    monkeypatch.setenv("SAGEMAKER_USER_CONFIG_OVERRIDE", str(config))
    strangers, resolve = [], socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            strangers.append(host)
            raise socket.gaierror(f"{host} is not loopback")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert strangers == []


@pytest.fixture
def bucket(s3):
    name = f"bucket-{uuid.uuid4().hex}"
    s3.create_bucket(Bucket=name)
    return name
