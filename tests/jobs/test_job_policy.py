"""No field is silently ignored by a local run."""

import re
import socket
from pathlib import Path

import pytest
from job_support import archived, channel

from ferrostep.jobs import RequestError, build_request, list_local, run_local
from ferrostep.jobs.image import trainer_faults, uses_trainer
from ferrostep.jobs.local import policy
from ferrostep.jobs.local.processes import isolation_fault

FILE_SYSTEM = {
    "FileSystemId": "fs-0123456789",
    "FileSystemAccessMode": "ro",
    "FileSystemType": "EFS",
    "DirectoryPath": "/",
}
GROUP = {"InstanceType": "ml.c5.xlarge", "InstanceCount": 2, "InstanceGroupName": "a"}
TWO_HOSTS = {"resource_config": {"InstanceCount": 2}}


def algorithm(**members):
    return {"algorithm_specification": {"TrainingInputMode": "File", **members}}


def inputs(*channels):
    return {"input_data_config": list(channels)}


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        (algorithm(TrainingImage="pytorch:2"), "would need Docker"),
        (algorithm(AlgorithmName="bought"), "exist only on AWS"),
        (algorithm(TrainingImage="a", ContainerEntrypoint=["python a.py"]), "no shell is used"),
        ({"algorithm_specification": None}, "AlgorithmSpecification: is required"),
        ({"algorithm": {"MetricDefinitions": [{"Name": "a", "Regex": "("}]}}, "not a regular"),
        ({"algorithm": {"MetricDefinitions": [{"Name": "a", "Regex": "a"}]}}, "needs a (group)"),
        ({"environment": {"A": "\0"}}, "Environment.A"),
        (inputs(channel("a", "file://a", InputMode="Pipe")), "Pipe input mode"),
        (inputs(channel("a", "file://a", "Converse")), "use S3Prefix or ManifestFile"),
        (inputs(channel("a", "https://bucket/a")), "s3://bucket/key"),
        (inputs(channel("a", "s3://a"), channel("A", "s3://a")), "would share"),
        (inputs(channel("a", "file:///no/such/data")), "/no/such/data does not exist"),
        (inputs({"ChannelName": "a", "DataSource": {"FileSystemDataSource": FILE_SYSTEM}}), "AWS"),
        ({"resource_config": {"InstanceGroups": [GROUP]}}, "InstanceGroups"),
        ({"resource_config": {"InstanceCount": 65}}, "from 1 to 64"),
        ({"resource_config": {"VolumeKmsKeyId": "key"}}, "VolumeKmsKeyId: a local run does not"),
        ({"enable_inter_container_traffic_encryption": True, **TWO_HOSTS}, "does not encrypt"),
        ({"enable_network_isolation": True, **TWO_HOSTS}, "cannot be enforced"),
    ],
)
def test_what_cannot_be_done_is_refused_before_a_job_exists(script_job, members, expected):
    with pytest.raises(RequestError, match=re.escape(expected)):
        run_local(script_job(**members))
    assert list_local() == []


def test_each_of_the_28_is_honoured_reported_or_refused(full):
    with pytest.raises(RequestError) as caught:
        policy.plan_local(full)
    refused = [fault.partition(":")[0] for fault in caught.value.faults]
    assert refused == ["ServerlessJobConfig", "OutputDataConfig.KmsKeyId"]
    del full["ServerlessJobConfig"]
    reported = policy.plan_local(full, waive=["OutputDataConfig.KmsKeyId"]).not_applied
    assert {"OutputDataConfig.KmsKeyId", "ResourceConfig.InstanceType"} <= set(reported)
    assert full.keys() - {re.split("[. ]", path)[0] for path in reported} == {
        "TrainingJobName",
        "HyperParameters",
        "Environment",
        "InputDataConfig",
        "CheckpointConfig",
        "TensorBoardOutputConfig",
        "EnableNetworkIsolation",
        "EnableManagedSpotTraining",
        "RetryStrategy",
    }


def test_the_manual_covers_every_field(full):
    manual = (Path(__file__).parents[2] / "docs/jobs.md").read_text(encoding="utf-8")
    first_cells = "".join(re.findall(r"^\|[^|]*", manual, flags=re.MULTILINE))
    assert [name for name in full if f"`{name}`" not in first_cells] == []


def test_unapplied_fields_are_logged_and_described(script_job, full, caplog):
    job = run_local(script_job(vpc_config=full["VpcConfig"]))
    expected = "VpcConfig (traffic is not restricted)"
    assert expected in caplog.text
    assert expected in job["SecondaryStatusTransitions"][0]["StatusMessage"]


def test_only_encryption_can_be_waived(script_job):
    with pytest.raises(ValueError, match="cannot waive EnableNetworkIsolation"):
        run_local(script_job(), waive=["EnableNetworkIsolation"])


@pytest.mark.parametrize(
    ("image", "ours"),
    [
        ("ferrostep", True),
        ("registry.example:5000/team/ferrostep:1.0", True),
        ("registry.example/ferrostep@sha256:ab12", True),
        ("ferrostep/other", False),
        ("other:ferrostep", False),
        ("ferrostep-gpu", False),
    ],
)
def test_our_image_is_known_by_its_repository(image, ours):
    assert uses_trainer({"AlgorithmSpecification": {"TrainingImage": image}}) == ours


@pytest.mark.parametrize(("isolate", "expected"), [(False, b"True True"), (True, b"False False")])
def test_isolation_removes_the_network_and_credentials(script_job, isolate, expected):
    if isolate and (fault := isolation_fault()):
        pytest.skip(fault)
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"""
            import socket
            reached = socket.socket().connect_ex({server.getsockname()}) == 0
            (model / "seen").write_text(f"{{reached}} {{'AWS_ACCESS_KEY_ID' in env}}")
        """
        job = run_local(script_job(source, enable_network_isolation=isolate))
    assert archived(job) == {"seen": expected}


def test_isolation_is_refused_where_it_is_unavailable(script_job, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RequestError, match="needs Linux and the unshare program"):
        run_local(script_job(enable_network_isolation=True))


def test_a_model_channel_stands_in_for_embed_dim_and_cannot_be_sharded():
    places = {"train": "s3://b/t", "output": "s3://b/o"}
    with pytest.raises(RequestError, match="needs embed_dim"):
        build_request("a", "tokenizer", **places)
    request = build_request("a", "tokenizer", start_from="s3://b/m", **places).to_boto3()
    assert request["InputDataConfig"][1] == channel("model", "s3://b/m")
    assert list(trainer_faults(request)) == []
    request["InputDataConfig"][1] = channel("model", "s3://b/m", distribution="ShardedByS3Key")
    (fault,) = trainer_faults(request)
    assert "every host needs the whole model" in fault
