"""Helpers that the job tests share."""

import io
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from urllib.parse import unquote

import psutil

from ferrostep.jobs import describe_local, fetch_model

ROLE = "arn:aws:iam::123456789012:role/training"
IMAGE = "763104351884.dkr.ecr.us-east-1.amazonaws.com/pytorch-training:2.6.0-cpu-py312"
SAMPLES = Path(__file__).parent / "samples"
FERROSTEP = [sys.executable, "-m", "ferrostep"]


# Values that the toolkit and the SDK's drivers each spell in a way of their own.
HYPERPARAMETERS = {
    "batch-size": 8,
    "learning_rate": 1e-5,
    "k": "two words; $HOME",
    "Upper": "日本語",
    "nothing": None,
    "flag": False,
    "digits": "007",
    "quoted_number": "12",
    "empty": "",
    "layers": [1, "a", None],
    "table": {"b": {"c": None}, "a": 1.0},
}
# Two hosts add up their ranks, as AWS's own torch examples find each other.
TORCH_SCRIPT = """
import json, os, torch, torch.distributed as dist
hosts, host = json.loads(os.environ["SM_HOSTS"]), os.environ["SM_CURRENT_HOST"]
if "RANK" in os.environ:
    dist.init_process_group("gloo")
else:
    dist.init_process_group("gloo", rank=hosts.index(host), world_size=len(hosts))
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
(name,) = os.listdir(os.environ["SM_CHANNEL_TRAIN"])
model(torch.tensor([float(name)])).backward()
with open(os.path.join(os.environ["SM_MODEL_DIR"], host), "w") as file:
    file.write(str(model.module.weight.grad.item()))
del model  # It keeps gloo's threads alive, and they can abort an interpreter that is exiting.
dist.barrier()
dist.destroy_process_group()
"""


def fetched(description, folder):
    """The text of each file in a completed job's model."""
    assert description["TrainingJobStatus"] == "Completed", description["FailureReason"]
    return {path.name: path.read_text() for path in fetch_model(description, folder)}


def channel(name, uri, data_type="S3Prefix", distribution="FullyReplicated", **members):
    source = {"S3DataType": data_type, "S3Uri": uri, "S3DataDistributionType": distribution}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}, **members}


def archived(description, kind="model"):
    """The files in one of a local job's archives."""
    model = Path(unquote(description["ModelArtifacts"]["S3ModelArtifacts"].removeprefix("file://")))
    with tarfile.open(model.with_name(f"{kind}.tar.gz")) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def member(name, content=b"", **attributes):
    """An entry for `write_archive`."""
    header = tarfile.TarInfo(name)
    for key, value in {"size": len(content), **attributes}.items():
        setattr(header, key, value)
    return header, io.BytesIO(content)


def write_archive(path, *members):
    with tarfile.open(path, "w:gz") as archive:
        for header, content in members:
            archive.addfile(header, io.BytesIO(content.getvalue()))
    return path


def statuses(description):
    return [step["Status"] for step in description["SecondaryStatusTransitions"]]


def eventually(condition):
    """Poll for a true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + 90
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.02)
    return value


def host_pids(name):
    """The process of each host of a job that is training, from its status message."""
    message = describe_local(name)["SecondaryStatusTransitions"][-1]["StatusMessage"]
    return [int(part.split()[-1]) for part in message.split(", ") if " is process " in part]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def processes_of(folder):
    """Every live process that a job recorded under `folder` has started."""
    return [
        process
        for process in psutil.process_iter(["environ", "status"])
        if str(folder) in (process.info["environ"] or {}).get("SAGEMAKER_BASE_DIR", "")
        and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def ferrostep_job(*arguments):
    return subprocess.run([*FERROSTEP, "job", *map(str, arguments)], capture_output=True, text=True)
