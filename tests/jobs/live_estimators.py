"""Requests as version 2 of the SageMaker Python SDK sends them, to moto's server, run locally."""

import importlib
import json

import boto3
import pytest
from job_support import HYPERPARAMETERS, ROLE, TORCH_SCRIPT, fetched

from ferrostep import jobs
from ferrostep.jobs.aws.policy import plan_sagemaker
from ferrostep.jobs.local.processes import isolation_fault

REPORT = """
import json, os, sys
import sibling, library
seen = {"argv": sys.argv[1:], "hps": json.loads(os.environ["SM_HPS"])}
seen["data"] = sorted(os.listdir(os.environ["SM_CHANNEL_TRAIN"]))
with open(os.path.join(os.environ["SM_MODEL_DIR"], "seen"), "w") as file:
    json.dump(seen, file)
"""
IMAGE = "123456789012.dkr.ecr.us-east-1.amazonaws.com/own:1"
TORCH = ("pytorch.PyTorch", {"framework_version": "2.6.0", "py_version": "py312"})
ESTIMATORS = [
    TORCH,
    ("sklearn.SKLearn", {"framework_version": "1.2-1"}),
    ("xgboost.XGBoost", {"framework_version": "1.7-1"}),
    ("tensorflow.TensorFlow", {"framework_version": "2.16", "py_version": "py310"}),
    ("huggingface.HuggingFace", {"image_uri": IMAGE, "py_version": "py311"}),
    ("estimator.Estimator", {"image_uri": IMAGE}),
]


@pytest.fixture
def fit(offline, s3, bucket, source, tmp_path):
    """Fits an estimator, and returns it with the request that it sent."""
    import sagemaker

    for name in ("2", "4"):
        s3.put_object(Bucket=bucket, Key=f"train/{name}", Body=b"")
    (source / "sibling.py").touch()
    (tmp_path / "library.py").touch()
    session, sent = sagemaker.Session(boto3.Session(), default_bucket=bucket), []
    session.sagemaker_client.meta.events.register(
        "before-call.sagemaker.CreateTrainingJob",
        lambda params, **_: sent.append(jobs.CreateTrainingJobRequest.from_json(params["body"])),
    )

    def run(kind, code, sharing="FullyReplicated", **options):
        (source / "train.py").write_text(code)
        module, _, name = kind.partition(".")
        options = {"instance_count": 1, "instance_type": "ml.c5.xlarge", **options}
        estimator = getattr(importlib.import_module(f"sagemaker.{module}"), name)(
            entry_point="train.py",
            source_dir=str(source),
            dependencies=[str(tmp_path / "library.py")],
            role=ROLE,
            sagemaker_session=session,
            **options,
        )
        data = sagemaker.TrainingInput(f"s3://{bucket}/train/", distribution=sharing)
        estimator.fit({"train": data}, wait=False)
        (request,) = sent
        assert plan_sagemaker(request.to_boto3()) == request.to_boto3()
        return estimator, request

    return run


@pytest.mark.parametrize(("kind", "options"), ESTIMATORS, ids=[kind for kind, _ in ESTIMATORS])
def test_each_estimators_request_runs(fit, tmp_path, kind, options):
    given = {name: value for name, value in HYPERPARAMETERS.items() if value is not None}
    _, request = fit(kind, REPORT, hyperparameters=given, **options)
    seen = json.loads(fetched(jobs.run_local(request), tmp_path / "got")["seen"])
    assert seen["data"] == ["2", "4"]
    for name in ("batch-size", "learning_rate", "k", "Upper", "digits"):
        assert seen["hps"][name] == given[name]
    assert seen["argv"][:4] == ["--Upper", "日本語", "--batch-size", "8"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"distribution": {"torch_distributed": {"enabled": True}}, "instance_type": "ml.g5.xlarge"},
    ],
    ids=["by hand", "torchrun"],
)
def test_a_torch_script_averages_gradients_over_two_hosts(fit, tmp_path, options):
    _, request = fit(
        TORCH[0], TORCH_SCRIPT, "ShardedByS3Key", instance_count=2, **TORCH[1], **options
    )
    assert fetched(jobs.run_local(request), tmp_path / "got") == {"algo-1": "3.0", "algo-2": "3.0"}


def test_under_isolation_the_source_comes_in_a_channel(fit, tmp_path):
    if fault := isolation_fault():
        pytest.skip(fault)
    _, request = fit(TORCH[0], REPORT, enable_network_isolation=True, **TORCH[1])
    assert "/opt/ml/input/data/code" in request.hyper_parameters["sagemaker_submit_directory"]
    assert "seen" in fetched(jobs.run_local(request), tmp_path / "got")


def test_output_is_where_the_sdk_looks_for_it(fit, s3, bucket):
    from sagemaker.debugger import TensorBoardOutputConfig

    code = "import sys\nfor folder in sys.argv[2::2]: open(folder + '/file', 'w').close()"
    estimator, request = fit(
        TORCH[0],
        code,
        hyperparameters={"board": "/opt/ml/board", "state": "/opt/ml/checkpoints"},
        tensorboard_output_config=TensorBoardOutputConfig(f"s3://{bucket}/board", "/opt/ml/board"),
        checkpoint_s3_uri=f"s3://{bucket}/state",
        use_spot_instances=True,
        max_wait=86400,
        **TORCH[1],
    )
    job = jobs.run_local(request)
    stored = {
        f"s3://{bucket}/{item['Key']}" for item in s3.list_objects_v2(Bucket=bucket)["Contents"]
    }
    assert stored >= {
        f"{estimator.latest_job_tensorboard_artifacts_path()}/file",
        f"s3://{bucket}/state/file",
        f"{estimator.output_path}{job['TrainingJobName']}/output/model.tar.gz",
    }


def test_a_launcher_that_only_the_image_has_is_refused(fit):
    _, request = fit(TORCH[0], "", distribution={"mpi": {"enabled": True}}, **TORCH[1])
    with pytest.raises(jobs.RequestError, match="sagemaker_mpi_enabled"):
        jobs.run_local(request)
