"""Jobs that run ferrostep's own trainer."""

import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet
import pytest
from job_support import archived, channel, eventually, host_pids, statuses

import ferrostep as fs
from ferrostep import jobs
from ferrostep.cli import main
from ferrostep.jobs.trainer import rank_variables
from ferrostep.recipe import Recipe

from support import normal

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples/digits.jsonl"
OPTIONS = {"embed_dim": 4, "num_epochs": 3, "learning_rate": 0.01}


@pytest.fixture
def request_for(tmp_path):
    def make(name="job", train=DIGITS, **options):
        output = tmp_path / "out"
        return jobs.build_request(
            name, "tokenizer", train=train, output=output, **OPTIONS | options
        )

    return make


@pytest.fixture
def encoder_of(tmp_path):
    def fetch(job):
        (path,) = jobs.fetch_model(job, tmp_path / job["TrainingJobName"])
        return fs.load(path).encoder

    return fetch


@pytest.fixture
def trained_directly(tmp_path):
    def train(data=DIGITS, **options):
        Recipe("tokenizer", **OPTIONS | options).run([data], tmp_path / "direct.safetensors")
        return fs.load(tmp_path / "direct.safetensors").encoder

    return train


def test_a_job_trains_hidden_layers(tmp_path):
    request = jobs.build_request("job", "router", train=DIGITS, output=tmp_path, hidden=(32, 16))
    (path,) = jobs.fetch_model(jobs.run_local(request), tmp_path / "fetched")
    model = fs.load(path)
    assert model.hidden == (32, 16) and model.evaluate(fs.ExampleSet.read(DIGITS)).accuracy > 0.97


def epochs_logged(tmp_path, name):
    log = (tmp_path / "home/jobs" / name / "algo-1.log").read_text()
    return [int(epoch) for epoch in re.findall(r"epoch=(\d+) ", log)]


@pytest.mark.parametrize(
    "encode",
    [
        str,
        json.dumps,
        lambda value: value if isinstance(value, str) else json.dumps(value),
        lambda value: json.dumps(str(value)),
    ],
)
def test_hyperparameters_convert_from_every_encoding(encode):
    reading = {"columns": {"embedding": "it's, here", "quality": None}, "extras": ["id"]}
    recipe = Recipe(
        "router", learning_rate=1.5777777777770001, shuffle=False, seed=2**63 + 1, **reading
    )
    encoded = {name: encode(value) for name, value in dataclasses.asdict(recipe).items()}
    assert jobs.recipe_from_hyperparameters(encoded | {"sagemaker_region": '"x"'}) == recipe


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"learning_rat": "1"}, "did you mean learning_rate?"),
        ({"num_epochs": "2.5"}, "num_epochs: must be an integer"),
        ({"shuffle": "no"}, "shuffle: must be true or false"),
        ({"seed": "None"}, "seed: must be an integer"),
        ({"seed": "-1"}, "seed"),
        ({"batch_size": "9" * 30}, "batch_size"),
        ({"learning_rate": "nan"}, "learning_rate"),
        ({"columns": "embeding=v"}, 'did you mean "embedding"'),
        ({"columns": '{"embedding": 1}'}, "columns: must be a JSON object"),
        ({"columns": "v"}, "FIELD=NAME"),
        ({"on_error": "ignore"}, "on_error must be one of"),
        ({"embed_dim": "None"}, "needs embed_dim"),
        ({"model": "gpt"}, "model must be one of"),
    ],
)
def test_a_bad_hyperparameter_is_refused_before_the_job_starts(request_for, changes, expected):
    request = request_for()
    request = request.replace(hyper_parameters=request.hyper_parameters | changes)
    for launch in (jobs.run_local, jobs.submit):
        with pytest.raises(jobs.RequestError, match=re.escape(expected)):
            launch(request)
    assert jobs.list_local() == []


@pytest.mark.parametrize(
    ("distributions", "expected"),
    [
        ({"training": "FullyReplicated"}, "needs a channel named train"),
        ({"train": "FullyReplicated", "test": "FullyReplicated"}, "reads only train"),
        ({"train": "FullyReplicated", "validation": "ShardedByS3Key"}, "only if train is too"),
    ],
)
def test_channels_the_trainer_cannot_use_are_refused(request_for, distributions, expected):
    inputs = [channel(name, "file://a", distribution=how) for name, how in distributions.items()]
    with pytest.raises(jobs.RequestError, match=expected):
        jobs.run_local(request_for().replace(input_data_config=inputs))


def test_a_config_survives_the_request():
    config = fs.TrainingConfig(learning_rate=1.5777777777770001e-3, num_epochs=7)
    request = jobs.build_request("a", "scorer", config, train="s3://b/t", output="s3://b/o")
    assert jobs.recipe_from_hyperparameters(request.hyper_parameters) == Recipe(
        "scorer", **config.to_dict()
    )


def test_a_job_trains_the_model_the_library_would(
    request_for, encoder_of, trained_directly, tmp_path
):
    board = {"S3OutputPath": (tmp_path / "board").as_uri()}
    job = jobs.run_local(request_for(validation=DIGITS).replace(tensor_board_output_config=board))
    np.testing.assert_array_equal(encoder_of(job), trained_directly())
    summary = json.loads(archived(job, "output")["summary.json"])
    metrics = {item["MetricName"]: item["Value"] for item in job["FinalMetricDataList"]}
    assert metrics.keys() == {"train:loss", "validation:loss"}
    assert metrics["train:loss"] == summary["loss"]
    assert len(list((tmp_path / "board").rglob("events.*"))) == 1


def test_a_job_maps_columns_chooses_and_starts_from_an_earlier_job(tmp_path):
    table = {"vector": list(normal(200, 4)), "score": normal(200, 4)[:, 0] + normal(200, seed=1)}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "day.parquet")
    columns = {"embedding": "vector", "reward": "score", "quality": None}
    options = {"train": tmp_path / "day.parquet", "output": tmp_path / "out", "plot": "loss.svg"}
    model, start = fs.Scorer(), None
    for name, written in [("first", columns), ("second", "embedding=vector,reward=score,quality=")]:
        request = jobs.build_request(name, "scorer", columns=written, start_from=start, **options)
        job = jobs.run_local(request)
        model.train(fs.ExampleSet.read(options["train"], columns=columns))
        assert archived(job, "model")["model.safetensors"] == model.__getstate__()
        start = job["ModelArtifacts"]["S3ModelArtifacts"]
    output = archived(job, "output")
    assert (
        json.loads(output["summary.json"])["chosen"]["method"] == "ridge" and "loss.svg" in output
    )


def test_the_examples_are_usable(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    request = jobs.CreateTrainingJobRequest.read("examples/job.json")
    job = jobs.run_local(request.replace(output_data_config={"S3OutputPath": tmp_path.as_uri()}))
    assert json.loads(archived(job, "output")["summary.json"])["metrics"]["accuracy"] > 0.9
    assert main(["job", "validate", "examples/job_sagemaker.json", "--for", "sagemaker"]) == 0


def test_bad_data_becomes_the_failure_reason(request_for, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"embedding": [1], "quality": 7}\n')
    job = jobs.run_local(request_for(train=tmp_path / "bad.jsonl"))
    assert re.match(r"AlgorithmError: .*bad\.jsonl.*quality", job["FailureReason"])


def test_the_image_entry_point_needs_only_sagemakers_folders(tmp_path, trained_directly):
    for folder in ("input/config", "input/data/train", "model", "output", "checkpoints"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "input/data/train/digits.jsonl").symlink_to(DIGITS)
    for name, content in {
        "hyperparameters": {"model": '"tokenizer"'} | {k: str(v) for k, v in OPTIONS.items()},
        "inputdataconfig": {"train": {"TrainingInputMode": "File"}},
        "resourceconfig": {"current_host": "algo-1", "hosts": ["algo-1"]},
    }.items():
        (tmp_path / f"input/config/{name}.json").write_text(json.dumps(content))
    lines = re.findall(r"^(?:ENTRYPOINT|CMD) (.*)", (ROOT / "Dockerfile").read_text(), re.M)
    _, *arguments = (word for line in lines for word in json.loads(line))
    environment = os.environ | {"SAGEMAKER_BASE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, *arguments], env=environment, check=True)
    model = fs.load(tmp_path / "model/model.safetensors")
    np.testing.assert_array_equal(model.encoder, trained_directly())
    assert os.listdir(tmp_path / "checkpoints")


def test_ranks_come_from_the_host_list():
    resources = {"hosts": ["algo-2", "algo-1"], "current_host": "algo-2"}
    assert rank_variables(resources | {"network_interface_name": "eth0"}) == {
        "RANK": "1",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "algo-1",
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "eth0",
    }


def test_an_interrupted_then_stopped_job_loses_nothing(
    request_for, start, encoder_of, trained_directly, tmp_path
):
    request = request_for(num_epochs=10**6, checkpoint=tmp_path / "state").replace(
        enable_managed_spot_training=True, stopping_condition={"MaxWaitTimeInSeconds": 86400}
    )
    running = start(request)
    eventually(lambda: jobs.list_local() and host_pids("job") and epochs_logged(tmp_path, "job"))
    os.kill(host_pids("job")[0], signal.SIGTERM)
    eventually(lambda: statuses(jobs.describe_local("job")).count("Training") == 2)
    resumed_at = len(epochs_logged(tmp_path, "job"))
    eventually(lambda: len(epochs_logged(tmp_path, "job")) > resumed_at)
    jobs.stop_local("job")
    assert encoder_of(running.result()).shape == (64, 4)
    logged = epochs_logged(tmp_path, "job")
    assert logged.count(1) == 1

    total = logged[-1] + 3
    rerun = jobs.run_local(request_for("rerun", num_epochs=total, checkpoint=tmp_path / "state"))
    assert len(epochs_logged(tmp_path, "rerun")) <= 3
    np.testing.assert_array_equal(encoder_of(rerun), trained_directly(num_epochs=total))


def test_sharded_hosts_match_one_process(request_for, encoder_of, trained_directly, tmp_path):
    folder, lines = tmp_path / "shards", DIGITS.read_text().splitlines(keepends=True)
    folder.mkdir()
    (folder / "a.jsonl").write_text("".join(lines[:70]))
    (folder / "b.jsonl").write_text("".join(lines[70:100]))
    # One batch holds every row, so the order is immaterial. The third host gets no file.
    options = {"batch_size": 100, "validation": folder, "instance_count": 3}
    job = jobs.run_local(request_for(train=folder, sharded=True, **options))
    assert json.loads(archived(job, "output")["summary.json"])["rows"] == 100
    np.testing.assert_allclose(encoder_of(job), trained_directly(folder, batch_size=100), atol=1e-5)


def test_a_dead_rank_fails_the_job_and_a_rerun_resumes(request_for, start, encoder_of, tmp_path):
    options = {"instance_count": 2, "checkpoint": tmp_path / "state", "batch_size": 256}
    running = start(request_for(num_epochs=10**6, **options))
    eventually((tmp_path / "state/checkpoint.safetensors").exists)
    ranks = [psutil.Process(pid) for pid in host_pids("job")]
    addresses = {link.laddr.ip for rank in ranks for link in rank.net_connections()}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    ranks[1].kill()
    assert "algo-2 was killed by signal 9" in running.result()["FailureReason"]

    total = epochs_logged(tmp_path, "job")[-1] + 3
    rerun = jobs.run_local(request_for("rerun", num_epochs=total, **options))
    assert epochs_logged(tmp_path, "rerun")[0] > 1
    unbroken = request_for("unbroken", num_epochs=total, **options | {"checkpoint": None})
    np.testing.assert_array_equal(encoder_of(rerun), encoder_of(jobs.run_local(unbroken)))
