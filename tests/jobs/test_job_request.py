import copy
import dataclasses
import json
import pickle
import subprocess
import sys

import pytest
from botocore import xform_name
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from job_support import SAMPLES, channel

from ferrostep.jobs import CreateTrainingJobRequest as Request
from ferrostep.jobs import RequestError
from ferrostep.jobs.request.schema import MAX_FAULTS, operation

from support import python

SECRET = "hunter2-secret"


def snake(value):
    if isinstance(value, list):
        return [snake(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        xform_name(key): item if key.endswith(("Parameters", "Environment")) else snake(item)
        for key, item in value.items()
    }


def put(members, path, value):
    *parents, last = (int(part) if part.isdigit() else part for part in path.split("."))
    for part in parents:
        members = members[part]
    members[last] = value


def faults_of(members):
    with pytest.raises(RequestError) as caught:
        Request.from_dict(members)
    return caught.value.faults


def test_all_28_members_are_attributes_and_round_trip(full):
    request = Request.from_json(json.dumps(full))
    assert len(full) == 28
    assert dataclasses.asdict(request) == {xform_name(key): value for key, value in full.items()}
    assert request.to_boto3() == json.loads(request.to_json()) == full


def test_snake_case_reads_the_same_and_user_maps_keep_their_keys(full):
    assert Request.from_json(json.dumps(snake(full))).to_boto3() == full
    assert Request(**snake(full)) == Request(**full)


def test_members_beyond_the_28_pass_through(full):
    newer = operation("CreateTrainingJob").input_shape.members.keys() - full.keys()
    if "DetailedObservabilityConfig" not in newer:
        pytest.skip("this botocore knows only the 28")
    full["DetailedObservabilityConfig"] = {"HostMetrics": {"MetricLevel": "BASIC"}}
    request = Request(**snake(full))
    assert request.replace(tags=full["Tags"]).to_boto3() == full
    assert request != request.replace(detailed_observability_config=None)


SOURCE = "InputDataConfig.0.DataSource"


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("TrainingJobName", "../a_b", "TrainingJobName: '../a_b' does not match"),
        ("TrainingJobName", "name\n", "does not match"),
        ("TrainingJobName", "a" * 64, "length must be at most 63"),
        ("RoleArn", None, "RoleArn: is required"),
        ("role_arn", "x", "RoleArn: is given in both spellings"),
        ("HyperParamters", {}, "did you mean HyperParameters?"),
        ("HyperParameters", {f"k{i}": "" for i in range(101)}, "entries must be at most 100"),
        ("HyperParameters.depth", 3, "HyperParameters.depth: must be a string, not int"),
        ("Environment.1st", "x", "Environment['1st'] (the key)"),
        ("RetryStrategy.MaximumRetryAttempts", 31, "must be at most 30, not 31"),
        ("ResourceConfig.InstanceCount", True, "must be an integer, not bool"),
        ("ResourceConfig.InstanceCount", 2**31, "must be at most 2147483647"),
        ("ResourceConfig.InstanceType", "ml.c5.xlarg", "did you mean ml.c5.xlarge?"),
        ("ResourceConfig.VolumeSizeInGB", None, "must be an integer, not null"),
        ("ResourceConfig.KeepAlivePeriodInSeconds", 60, "combined with EnableManagedSpot"),
        ("ResourceConfig.SelectedInstanceCount", 1, "SelectedInstanceCount"),
        ("AlgorithmSpecification.TrainingInputMode", "Stream", "one of Pipe, File, FastFile"),
        ("AlgorithmSpecification.AlgorithmName", "mine", "exactly one of TrainingImage and"),
        ("Tags.0.Key", "a*b", "Tags[0].Key: 'a*b' does not match"),
        ("Tags", [{"Key": "a", "Value": ""}] * 2, "Key 'a' appears 2 times"),
        ("StoppingCondition.MaxWaitTimeInSeconds", 599, "at least MaxRuntimeInSeconds (600)"),
        ("StoppingCondition", {}, "is required with EnableManagedSpotTraining"),
        ("InputDataConfig", [channel("a", "s3://b")] * 2, "ChannelName 'a' appears 2 times"),
        ("InputDataConfig.0.ChannelName", "..", "cannot name a folder"),
        ("InputDataConfig.0.CompressionType", "Gzip", "Gzip needs Pipe"),
        ("InputDataConfig.0", channel("a", "s3://b", "ManifestFile", InputMode="FastFile"), "S3Pr"),
        ("StoppingCondition.MaxWaitTimeInSeconds", 3600.0, "must be an integer, not float"),
        ("StoppingCondition.MaxWaitTimeInSeconds", 0, "must be at least 1"),
        ("StoppingCondition.MaxRuntimeInSeconds", "600", "must be an integer, not str"),
        ("StoppingCondition.MaxRuntimeInSeconds", 10**7, "must be at most 2419200"),
        ("StoppingCondition", {"MaxWaitTimeInSecond": 10**5}, "did you mean MaxWaitTimeInSeconds"),
        ("StoppingCondition", [], "must be an object"),
        ("OutputDataConfig", {"S3OutputPth": "s3://b"}, "did you mean S3OutputPath?"),
        ("AlgorithmSpecification.TrainingImage", 5, "must be a string"),
        (
            "InputDataConfig.0",
            channel("a", "s3://b", InputMode="pipe", CompressionType="Gzip"),
            "'pipe' is not",
        ),
        (f"{SOURCE}.S3DataSource", "s3://b", "must be an object"),
        (SOURCE, {}, "needs exactly one source"),
        (f"{SOURCE}.S3DataSource.S3Uri", "/data", "[0].DataSource.S3DataSource.S3Uri: '/data'"),
    ],
)
def test_a_fault_names_its_path_and_cause(full, path, value, expected):
    put(full, path, value)
    (fault,) = faults_of(full)
    assert expected in fault


def test_waiting_needs_spot_or_retries(full):
    full["EnableManagedSpotTraining"] = False
    del full["RetryStrategy"]
    assert "needs EnableManagedSpotTraining" in faults_of(full)[0]


def test_one_value_of_the_wrong_type_is_one_fault_wherever_it_is(full):
    del full["RetryStrategy"]  # So that the waiting time rests on the spot setting alone.
    for path in paths_in(full):
        members = copy.deepcopy(full)
        put(members, path, 0.5)
        (fault,) = faults_of(members)
        assert fault.endswith("not float")


def test_all_faults_are_reported_at_once(full):
    put(full, "TrainingJobName", "a_b")
    put(full, "VpcConfig.Subnets", [])
    put(full, "StoppingCondition.MaxWaitTimeInSeconds", 1)
    assert [fault.partition(":")[0] for fault in faults_of(full)] == [
        "TrainingJobName",
        "VpcConfig.Subnets",
        "StoppingCondition.MaxWaitTimeInSeconds",
    ]
    assert len(faults_of({f"Key{i}": 1 for i in range(100_000)})) == MAX_FAULTS


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def paths_in(value, prefix=""):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield f"{prefix}{key}"
            yield from paths_in(value[key], f"{prefix}{key}.")


@settings(deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data(), value=JSON)
def test_any_value_anywhere_is_kept_or_refused(full, data, value):
    members = copy.deepcopy(full)
    put(members, data.draw(st.sampled_from(list(paths_in(full)))), value)
    try:
        request = Request.from_dict(members)
    except RequestError as error:
        assert error.faults
    else:
        assert request.to_boto3() == {k: v for k, v in members.items() if v is not None}


def test_environment_values_are_never_shown(full):
    request = Request(**full)
    assert "api_token" in repr(request)
    assert SECRET not in repr(request) + str(request)
    for environment in ({"A": SECRET * 50}, {"A": [SECRET]}, {"a b": SECRET}, [SECRET], SECRET):
        assert SECRET not in str(faults_of(full | {"Environment": environment}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(full, tmp_path, encoding):
    path = tmp_path / "request.json"
    path.write_text(json.dumps(full, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert Request.read(path) == Request.from_json("\ufeff" + json.dumps(full)) == Request(**full)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "not valid JSON"),
        ('{\n"a": 1,}', "line 2"),
        ("[]", "must be a JSON object"),
        ('{"Tags": [], "Tags": []}', "'Tags' appears twice"),
        pytest.param("[" * 1_000_000, "nested", id="deep"),
        pytest.param(" " * (5 << 20), "at most 4 MiB", id="large"),
        ("{}", "RoleArn: is required"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, expected):
    path = tmp_path / "request.json"
    path.write_text(text)
    with pytest.raises(ValueError, match=rf"(?s)request\.json: .*{expected}"):
        Request.read(path)


def test_a_request_shares_nothing_and_copies(full):
    request = Request(**full)
    assert pickle.loads(pickle.dumps(request)) == copy.deepcopy(request) == request
    full["Tags"].clear()
    request.to_boto3()["Tags"].clear()
    assert len(request.tags) == 1
    with pytest.raises(AttributeError):
        request.role_arn = "other"
    request.hyper_parameters["depth"] = 3
    with pytest.raises(RequestError, match="depth") as caught:
        request.to_boto3()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_importing_needs_neither_unix_nor_the_extra():
    absent = "['fcntl', 'boto3', 'botocore', 'regex', 'psutil', 'torch']"
    code = (
        f"import os, signal, sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "del os.killpg, signal.SIGKILL\n"
        "import ferrostep.jobs; ferrostep.jobs.CreateTrainingJobRequest()"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ferrostep[aws]" in result.stderr.splitlines()[-1]


def test_version_1_pickles_open_in_a_process_that_has_imported_nothing():
    code = """
        import pickle, sys
        stored = pickle.load(open(sys.argv[1], "rb"))
        from ferrostep.jobs import CreateTrainingJobRequest
        assert stored.pop("request") == CreateTrainingJobRequest.read(sys.argv[2])
        print(*stored.values(), sep="|")
    """
    assert python(code, SAMPLES / "objects_v1.pickle", SAMPLES / "full_request.json") == (
        "invalid request:\n  RoleArn: is required|job old ended as Stopped: MaxRuntimeExceeded"
    )
