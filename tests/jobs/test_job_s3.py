"""Local jobs whose data is in S3, played by moto's server."""

import io
import json
import tarfile

import pytest
from botocore.exceptions import ClientError
from botocore.parsers import ResponseParserError
from job_support import archived, channel, statuses
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends

from ferrostep.jobs import fetch_model, run_local
from ferrostep.jobs.aws.clients import aws_errors
from ferrostep.jobs.local import runner
from ferrostep.jobs.storage import locations

COPY_INPUT = """
    import shutil
    shutil.copytree(env["SM_CHANNEL_TRAIN"], model, dirs_exist_ok=True)
"""


def fill(bucket, keys):
    """Store objects that hold their own key, directly: a thousand requests would be slow."""
    for key in keys:
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(bucket, key, key.encode())


def keys_in(s3, bucket):
    return [item["Key"] for item in s3.list_objects_v2(Bucket=bucket)["Contents"]]


def test_listing_goes_past_the_first_page(bucket):
    names = [f"{index:04}" for index in range(1005)]
    fill(bucket, (f"data/{name}" for name in names))
    location = locations.locate(f"s3://{bucket}/data")
    assert list(location.matches()) == list(location.contents()) == names


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("d/train/", {"a b?": b"d/train/a b?"}),
        ("d/train", {"a b?": b"d/train/a b?", "train2/c": b"d/train2/c"}),
        ("d/train2/c", {"c": b"d/train2/c"}),
    ],
)
def test_a_prefix_matches_as_text(script_job, bucket, prefix, expected):
    fill(bucket, ["d/train/", "d/train/a b?", "d/train2/c", "d/other"])
    inputs = [channel("train", f"s3://{bucket}/{prefix}")]
    assert archived(run_local(script_job(COPY_INPUT, input_data_config=inputs))) == expected


def test_a_manifest_names_objects(script_job, s3, bucket):
    fill(bucket, ["d/part-1", "d/part-2"])
    manifest = json.dumps([{"prefix": f"s3://{bucket}/d/part-"}, "2"])
    s3.put_object(Bucket=bucket, Key="list", Body=manifest)
    inputs = [channel("train", f"s3://{bucket}/list", "ManifestFile")]
    job = run_local(script_job(COPY_INPUT, input_data_config=inputs))
    assert archived(job) == {"2": b"d/part-2"}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["d/../../../../../../../../escaped"], "outside its folder"),
        (["d/a/b", "d/a//b"], "the same file"),
        (["d/d2/x", "d2/x"], "would both become"),
        ([], "no files at"),
    ],
)
def test_keys_that_cannot_be_placed_fail_the_job(script_job, bucket, tmp_path, keys, expected):
    fill(bucket, keys)
    job = run_local(script_job(input_data_config=[channel("train", f"s3://{bucket}/d")]))
    assert expected in job["FailureReason"]
    assert not list(tmp_path.rglob("escaped"))


def test_output_and_checkpoints_go_to_s3(script_job, s3, bucket, tmp_path):
    fill(bucket, ["state/old", "state2/other"])
    source = """
        folder = Path(env["FERROSTEP_CHECKPOINT_DIR"])
        assert os.listdir(folder) == ["old"]
        (folder / "old").rename(model / "weights")
        (folder / "new").write_text("2")
    """
    request = script_job(
        source,
        output_data_config={"S3OutputPath": f"s3://{bucket}/out/"},
        checkpoint_config={"S3Uri": f"s3://{bucket}/state"},
    )
    (weights,) = fetch_model(run_local(request), tmp_path / "got")
    assert weights.read_text() == "state/old"
    assert keys_in(s3, bucket) == ["out/job/output/model.tar.gz", "state/new", "state2/other"]


@pytest.mark.parametrize(
    ("operation", "status", "failures", "ending", "starts"),
    [
        ("ListObjectsV2", 503, 2, "Completed", 3),
        ("ListObjectsV2", 503, 3, "InternalServerError", 3),
        ("ListObjectsV2", 403, 1, "ClientError", 1),
        ("PutObject", 500, 1, "Completed", 1),
    ],
)
def test_only_platform_faults_are_retried(
    script_job, s3, bucket, monkeypatch, operation, status, failures, ending, starts
):
    remaining = [{"ResponseMetadata": {"HTTPStatusCode": status}}] * failures

    def fail(**_):
        if remaining:
            raise ClientError(remaining.pop(), operation)

    fill(bucket, ["d/a"])
    s3.meta.events.register(f"before-call.s3.{operation}", fail)
    monkeypatch.setattr(locations, "client_for", lambda _: s3)
    monkeypatch.setattr(runner, "_RETRY_PAUSE_SECONDS", 0)
    request = script_job(
        input_data_config=[channel("train", f"s3://{bucket}/d")],
        output_data_config={"S3OutputPath": f"s3://{bucket}"},
        retry_strategy={"MaximumRetryAttempts": 2},
    )
    job = run_local(request)
    assert job.get("FailureReason", job["TrainingJobStatus"]).startswith(ending)
    assert (statuses(job).count("Starting"), remaining) == (starts, [])


@pytest.mark.parametrize(
    "error",
    [ResponseParserError("a proxy's page"), ClientError({"Error": {"Code": "SlowDown"}}, "Get")],
)
def test_a_garbled_or_throttled_reply_is_a_fault_that_may_pass(error):
    with pytest.raises(ConnectionError, match="s3://b"), aws_errors("s3://b"):
        raise error


def test_an_archive_cannot_unpack_outside_its_folder(s3, bucket, tmp_path):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("fine"))
        archive.addfile(tarfile.TarInfo("../escaped"))
    s3.put_object(Bucket=bucket, Key="model.tar.gz", Body=packed.getvalue())
    description = {
        "TrainingJobName": "job",
        "TrainingJobStatus": "Completed",
        "ModelArtifacts": {"S3ModelArtifacts": f"s3://{bucket}/model.tar.gz"},
    }
    with pytest.raises(ValueError, match="cannot be unpacked"):
        fetch_model(description, tmp_path / "got")
    assert not (tmp_path / "got").exists()
