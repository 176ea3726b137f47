"""SageMaker calls, against botocore's Stubber."""

import json
import pickle
from datetime import UTC, datetime

import boto3
import pytest
from botocore.stub import Stubber

from ferrostep import jobs
from ferrostep.cli import main
from ferrostep.jobs import CreateTrainingJobRequest
from ferrostep.jobs.aws import sagemaker

ARN = "arn:aws:sagemaker:us-east-1:123456789012:training-job/every-field"
NAMED = {"TrainingJobName": "every-field"}
SUMMARY = {**NAMED, "TrainingJobArn": ARN, "CreationTime": datetime(2027, 1, 1, tzinfo=UTC)}


@pytest.fixture
def stub(isolated, monkeypatch):
    client = boto3.client("sagemaker")
    monkeypatch.setattr(sagemaker, "client_for", lambda _: client)
    with Stubber(client) as stubber:
        yield stubber
        stubber.assert_no_pending_responses()


def add_description(stub, status, secondary, **members):
    reply = SUMMARY | {
        "TrainingJobStatus": status,
        "SecondaryStatus": secondary,
        "ModelArtifacts": {"S3ModelArtifacts": "s3://bucket/model.tar.gz"},
        "StoppingCondition": {},
    }
    stub.add_response("describe_training_job", reply | members, NAMED)


def test_submit_sends_every_field(stub, full):
    stub.add_response("create_training_job", {"TrainingJobArn": ARN}, full)
    assert jobs.submit(CreateTrainingJobRequest(**full), client=stub.client) == ARN


def test_file_uris_are_refused_before_any_call(stub, full):
    full["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"] = "file:///data"
    full["DebugHookConfig"]["S3OutputPath"] = "file://debug"
    with pytest.raises(jobs.RequestError) as caught:
        jobs.submit(CreateTrainingJobRequest(**full))
    assert [fault.partition(":")[0] for fault in caught.value.faults] == [
        "InputDataConfig[0].DataSource.S3DataSource.S3Uri",
        "DebugHookConfig.S3OutputPath",
    ]


def test_the_trainer_is_told_of_a_moved_checkpoint_folder(stub):
    request = jobs.build_request("a", "router", train="s3://b/t", output="s3://b/o").replace(
        checkpoint_config={"S3Uri": "s3://b/c", "LocalPath": "/state"}
    )
    expected = request.to_boto3() | {"Environment": {"FERROSTEP_CHECKPOINT_DIR": "/state"}}
    stub.add_response("create_training_job", {"TrainingJobArn": ARN}, expected)
    assert jobs.submit(request) == ARN


def test_a_rejection_hides_environment_values(stub, full):
    message = "Value '{api_token=hunter2-secret}' at 'environment' failed"
    stub.add_client_error("create_training_job", "ValidationException", message)
    with pytest.raises(OSError, match=r"ValidationException.*api_token=<redacted>"):
        jobs.submit(CreateTrainingJobRequest(**full))


def test_wait_polls_until_the_job_completes(stub):
    add_description(stub, "InProgress", "SomethingNew")
    add_description(stub, "Completed", "Completed", Environment={"TOKEN": "hunter2"})
    description = jobs.wait("every-field", poll_seconds=0)
    assert description["TrainingJobStatus"] == "Completed"
    assert description["Environment"] == {"TOKEN": "<redacted>"}


@pytest.mark.parametrize(
    ("status", "secondary", "members", "expected"),
    [
        ("Stopped", "MaxRuntimeExceeded", {}, "ended as Stopped: MaxRuntimeExceeded"),
        ("Failed", "Failed", {"FailureReason": "no data"}, "ended as Failed: no data"),
    ],
)
def test_any_other_ending_is_an_error(stub, status, secondary, members, expected):
    add_description(stub, "Stopping", "Stopping")
    add_description(stub, status, secondary, **members)
    with pytest.raises(jobs.JobNotCompletedError, match=expected) as caught:
        jobs.wait("every-field", poll_seconds=0)
    assert pickle.loads(pickle.dumps(caught.value)).description == caught.value.description


@pytest.mark.parametrize("status", ["Completed", "Stopped"])
def test_the_command_fails_unless_the_job_completes(stub, full, tmp_path, capsys, status):
    (tmp_path / "request.json").write_text(json.dumps(full))
    stub.add_response("create_training_job", {"TrainingJobArn": ARN}, full)
    add_description(stub, status, status)
    code = main(["job", "submit", str(tmp_path / "request.json"), "--wait"])
    assert bool(code) == (status != "Completed")
    assert json.loads(capsys.readouterr().out)["TrainingJobStatus"] == status


def test_stop_and_list(stub):
    summary = SUMMARY | {"TrainingJobStatus": "Stopping"}
    stub.add_response("stop_training_job", {}, NAMED)
    stub.add_response("list_training_jobs", {"TrainingJobSummaries": [summary], "NextToken": "n"})
    stub.add_response("list_training_jobs", {"TrainingJobSummaries": [summary]})
    jobs.stop("every-field")
    assert jobs.list_jobs() == [summary] * 2
