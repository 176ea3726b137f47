"""SageMaker calls, against botocore's Stubber."""

import json
import pickle
from datetime import UTC, datetime

import boto3
import pytest
from botocore.stub import Stubber
from job_support import IMAGE, ROLE, channel

from ferrostep import jobs
from ferrostep.cli import main
from ferrostep.jobs import CreateTrainingJobRequest
from ferrostep.jobs.aws import sagemaker
from ferrostep.jobs.aws.policy import plan_sagemaker

ARN = "arn:aws:sagemaker:us-east-1:123456789012:training-job/every-field"
NAMED = {"TrainingJobName": "every-field"}
SUMMARY = {**NAMED, "TrainingJobArn": ARN, "CreationTime": datetime(2027, 1, 1, tzinfo=UTC)}

PLACES = {"train": "s3://b/t", "output": "s3://b/o"}
ON_AWS = {"image": "123456789012.dkr.ecr.us-east-1.amazonaws.com/ferrostep", "role_arn": ROLE}
C5, M5 = {"InstanceType": "ml.c5.xlarge"}, {"InstanceType": "ml.m5.xlarge"}
ONE, VOLUME = {"InstanceCount": 1}, {"VolumeSizeInGB": 30}
GROUP = C5 | ONE | {"InstanceGroupName": "a"}
PLAN = "arn:aws:sagemaker:us-east-1:123456789012:training-plan/plan"
RULE = {"RuleConfigurationName": "a", "RuleEvaluatorImage": "b"}
VPC = {"SecurityGroupIds": ["sg-1"], "Subnets": ["subnet-1"]}


@pytest.fixture
def stub(isolated, monkeypatch):
    client = boto3.client("sagemaker")
    monkeypatch.setattr(sagemaker, "client_for", lambda *_: client)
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


def test_submit_sends_every_field(stub, remote):
    stub.add_response("create_training_job", {"TrainingJobArn": ARN}, remote)
    assert jobs.submit(CreateTrainingJobRequest(**remote), client=stub.client) == ARN


def test_file_uris_are_refused_before_any_call(stub, remote):
    remote["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"] = "file:///data"
    remote["DebugHookConfig"]["S3OutputPath"] = "file://debug"
    with pytest.raises(jobs.RequestError) as caught:
        jobs.submit(CreateTrainingJobRequest(**remote))
    assert [fault.partition(":")[0] for fault in caught.value.faults] == [
        "InputDataConfig[0].DataSource.S3DataSource.S3Uri",
        "DebugHookConfig.S3OutputPath",
    ]


def test_the_trainer_is_told_of_a_moved_checkpoint_folder(stub):
    request = jobs.build_request("a", "router", **PLACES, **ON_AWS).replace(
        checkpoint_config={"S3Uri": "s3://b/c", "LocalPath": "/state"}
    )
    expected = request.to_boto3() | {"Environment": {"FERROSTEP_CHECKPOINT_DIR": "/state"}}
    stub.add_response("create_training_job", {"TrainingJobArn": ARN}, expected)
    assert jobs.submit(request) == ARN


def test_a_rejection_hides_environment_values(stub, remote):
    message = "Value '{api_token=hunter2-secret}' at 'environment' failed"
    stub.add_client_error("create_training_job", "ValidationException", message)
    with pytest.raises(OSError, match=r"ValidationException.*api_token=<redacted>"):
        jobs.submit(CreateTrainingJobRequest(**remote))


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
def test_the_command_fails_unless_the_job_completes(stub, remote, tmp_path, capsys, status):
    (tmp_path / "request.json").write_text(json.dumps(remote))
    stub.add_response("create_training_job", {"TrainingJobArn": ARN}, remote)
    add_description(stub, status, status)
    code = main(["job", "submit", str(tmp_path / "request.json"), "--wait", "--quiet"])
    assert bool(code) == (status != "Completed")
    assert json.loads(capsys.readouterr().out)["TrainingJobStatus"] == status


@pytest.mark.parametrize(
    ("code", "status"), [("ThrottlingException", 400), ("InternalFailure", 500), ("Other", 429)]
)
def test_wait_outlasts_faults_that_pass(stub, code, status, caplog):
    for ending in ("InProgress", "Completed"):
        for _ in range(30):
            stub.add_client_error("describe_training_job", code, http_status_code=status)
        add_description(stub, ending, ending)
    assert jobs.wait("every-field", poll_seconds=0)["TrainingJobStatus"] == "Completed"
    assert caplog.text.count("trying again") == 2


@pytest.mark.parametrize("code", ["ValidationException", "AccessDeniedException"])
def test_wait_gives_up_on_faults_that_stay(stub, code):
    stub.add_client_error("describe_training_job", code)
    with pytest.raises(OSError, match=code):
        jobs.wait("every-field", poll_seconds=0)


def test_the_builders_local_defaults_are_refused(stub, tmp_path, capsys):
    request = jobs.build_request("a", "router", **PLACES)
    (tmp_path / "request.json").write_text(request.to_json())
    assert main(["job", "validate", str(tmp_path / "request.json"), "--for", "sagemaker"]) == 1
    with pytest.raises(jobs.RequestError) as caught:
        jobs.submit(request)
    assert str(caught.value) in capsys.readouterr().err
    paths = [fault.partition(":")[0] for fault in caught.value.faults]
    assert paths == ["AlgorithmSpecification.TrainingImage", "RoleArn"]


def image(name, mode=None):
    config = {"TrainingImageConfig": {"TrainingRepositoryAccessMode": mode}} if mode else {}
    return {
        "AlgorithmSpecification": {"TrainingImage": name, "TrainingInputMode": "File", **config}
    }


def resources(*parts, **members):
    return {"ResourceConfig": {key: part[key] for part in (*parts, members) for key in part}}


def script(source, program="train.py"):
    return {"HyperParameters": {"sagemaker_program": program, "sagemaker_submit_directory": source}}


def source_with(**members):
    item = channel("a", "s3://b")
    item["DataSource"]["S3DataSource"] |= members
    return {"InputDataConfig": [item]}


def planned(changes):
    base = NAMED | {"RoleArn": ROLE, "OutputDataConfig": {"S3OutputPath": "s3://b"}}
    members = base | image(IMAGE) | resources(C5, ONE, VOLUME) | changes
    return plan_sagemaker(CreateTrainingJobRequest(**members).to_boto3())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (image("pytorch/pytorch:latest"), "is not in Amazon ECR"),
        (image("ghcr.io/team/image", "Platform"), "is not in Amazon ECR"),
        (image("registry.example/image", "Vpc"), "VpcConfig: is required"),
        ({"AlgorithmSpecification": None}, "AlgorithmSpecification: is required"),
        ({"ResourceConfig": None}, "needs InstanceType"),
        (resources(C5, VOLUME, InstanceCount=0), "must be at least 1"),
        (resources(C5, ONE), "VolumeSizeInGB: is required for ml.c5.xlarge"),
        (resources(ONE, InstanceType="ml.g4dn.xlarge", VolumeKmsKeyId="k"), "its own disks"),
        (resources(ONE, InstancePreferences=[C5, C5]), "'ml.c5.xlarge' appears 2 times"),
        (resources(InstancePreferences=[C5 | ONE, M5]), "in every preference or in none"),
        (resources(ONE, InstancePreferences=[C5 | ONE, M5 | ONE]), "either in the preferences"),
        (resources(InstancePreferences=[C5, M5]), "either in the preferences"),
        (
            resources(
                ONE, InstancePreferences=[C5 | {"TrainingPlanArns": [PLAN]}], TrainingPlanArn=PLAN
            ),
            "cannot be combined with ResourceConfig.TrainingPlanArn",
        ),
        (resources(C5, VOLUME, InstanceGroups=[GROUP]), "cannot be combined with InstanceType"),
        (resources(VOLUME, InstanceGroups=[GROUP, GROUP]), "'a' appears 2 times"),
        (source_with(InstanceGroupNames=["b"]), "no group is 'b'"),
        (source_with(ModelAccessConfig={"AcceptEula": False}), "AcceptEula: must be true"),
        ({"OutputDataConfig": {"S3OutputPath": "s3://b--az1--x-s3/o", "KmsKeyId": "k"}}, "Express"),
        ({"DebugRuleConfigurations": [RULE, RULE]}, "'a' appears 2 times"),
        ({"ProfilerConfig": {"ProfilingIntervalInMilliseconds": 300}}, "one of 100, 200"),
        (script('"file://code"'), "SageMaker cannot reach file://code"),
        (script("s3://b/code/"), "one .tar.gz file, not a folder"),
        (script("s3://b/code.tar.gz", "../train.py"), "must be a path inside the source"),
        (script("s3://b/code.tar.gz") | image(ON_AWS["image"]), "runs only its trainer"),
    ],
)
def test_what_aws_refuses_is_one_fault(changes, expected):
    with pytest.raises(jobs.RequestError) as caught:
        planned(changes)
    (fault,) = caught.value.faults
    assert expected in fault


def test_a_serverless_evaluation_needs_its_type(remote):
    remote["ServerlessJobConfig"]["JobType"] = "Evaluation"
    with pytest.raises(jobs.RequestError, match="EvaluationType: is required"):
        plan_sagemaker(remote)


@pytest.mark.parametrize(
    "changes",
    [
        image("727897471807.dkr.ecr.cn-north-1.amazonaws.com.cn/a/b@sha256:ab12"),
        image("123456789012.dkr.ecr-fips.us-gov-west-1.amazonaws.com/a:1"),
        image("123456789012.dkr-ecr.us-east-1.on.aws/a"),
        image("registry.example/image", "Vpc") | {"VpcConfig": VPC},
        {"AlgorithmSpecification": {"AlgorithmName": "bought", "TrainingInputMode": "File"}},
        resources(ONE, InstanceType="ml.g5.xlarge"),
        resources(C5, ONE, VOLUME, VolumeKmsKeyId="key"),
        resources(ONE, InstancePreferences=[C5, M5], TrainingPlanArn=PLAN),
        resources(InstancePreferences=[C5 | ONE, M5 | ONE]),
        resources(VOLUME, InstanceGroups=[GROUP]) | source_with(InstanceGroupNames=["a"]),
        script('"s3://b/source/sourcedir.tar.gz"'),
        script("/opt/ml/code"),
    ],
)
def test_what_aws_takes_is_sent_unchanged(changes):
    assert planned(changes).items() >= changes.items()


def test_stop_and_list(stub):
    summary = SUMMARY | {"TrainingJobStatus": "Stopping"}
    stub.add_response("stop_training_job", {}, NAMED)
    stub.add_response("list_training_jobs", {"TrainingJobSummaries": [summary], "NextToken": "n"})
    stub.add_response("list_training_jobs", {"TrainingJobSummaries": [summary]})
    jobs.stop("every-field")
    assert jobs.list_jobs() == [summary] * 2
