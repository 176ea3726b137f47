"""What a local job adds to running the same program directly."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ferrostep.jobs import CreateTrainingJobRequest, build_request

from .harness import Bench, duration, measure

EXAMPLES = Path(__file__).parents[1] / "examples"
DIGITS = EXAMPLES / "digits.jsonl"
FERROSTEP = (sys.executable, "-m", "ferrostep")
SAVES_WEIGHTS = """
import os, numpy
weights = numpy.random.default_rng(0).standard_normal({count}, dtype="float32")
weights.tofile(os.environ["SM_MODEL_DIR"] + "/weights")
"""
PRINTS = "for step in range(100_000): print(f'step={step} accuracy={1 - 1 / (step + 1):.6f}')"


class Case(NamedTuple):
    request: CreateTrainingJobRequest
    direct: tuple[str | Path, ...]


def trainer_case(folder: Path, copies: int) -> Case:
    data = folder / "data.jsonl"
    data.write_bytes(DIGITS.read_bytes() * copies)
    request = build_request("job", "router", train=data, output=folder, num_epochs=20)
    options = ("--num-epochs", "20", "--out", folder / "model.safetensors")
    return Case(request, (*FERROSTEP, "train", "router", data, *options))


def script_case(folder: Path, code: str | None = None, modules: int = 0) -> Case:
    source = shutil.copytree(EXAMPLES / "job_script", folder / "source")
    if code is not None:
        (source / "train.py").write_text(code, encoding="utf-8")
    for number in range(modules):
        (source / f"module_{number}.py").write_text("value = 1\n" * 1000, encoding="utf-8")
    archive = Path(shutil.make_archive(str(source), "gztar", source))
    members = json.loads((EXAMPLES / "job_script.json").read_bytes())
    members["HyperParameters"]["sagemaker_submit_directory"] = archive.as_uri()
    members["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"] = DIGITS.as_uri()
    members["OutputDataConfig"]["S3OutputPath"] = folder.as_uri()
    return Case(CreateTrainingJobRequest(**members), (sys.executable, source / "train.py"))


CASES = {
    "router on the digits, 20 epochs": lambda folder: trainer_case(folder, 1),
    "router on ten times the digits": lambda folder: trainer_case(folder, 10),
    "the manual's script": script_case,
    "a source of 100 files": lambda folder: script_case(folder, modules=100),
    "a source of 1,000 files": lambda folder: script_case(folder, modules=1000),
    "a script that saves 10 MB": lambda folder: script_case(
        folder, SAVES_WEIGHTS.format(count=2_500_000)
    ),
    "a script that saves 100 MB": lambda folder: script_case(
        folder, SAVES_WEIGHTS.format(count=25_000_000)
    ),
    "a script that prints 100,000 lines": lambda folder: script_case(folder, PRINTS),
}


def time_case(case: Case, folder: Path) -> Mapping[str, float]:
    request = folder / "request.json"
    request.write_text(case.request.to_json(), encoding="utf-8")
    names: Iterator[str] = (f"job-{number}" for number in itertools.count())
    places = {"FERROSTEP_HOME": folder, "SM_MODEL_DIR": folder, "SM_CHANNEL_TRAIN": EXAMPLES}
    environment = os.environ | {name: str(path) for name, path in places.items()}

    def start(*command: str | Path) -> None:
        # Whole processes, so that importing botocore and reading its model are counted.
        subprocess.run(command, env=environment, capture_output=True, check=True)

    calls = {
        "job": lambda: start(*FERROSTEP, "job", "run", request, "--name", next(names)),
        "direct": lambda: start(*case.direct),
    }
    return measure(calls, rounds=5)


def run(bench: Bench) -> None:
    wanted = {name: make for name, make in CASES.items() if bench.wants(f"local job: {name}")}
    if wanted:
        print("\n### Jobs\n\n| Case | `job run` | Run directly | Overhead |\n|---|---|---|---|")
    for name, make in wanted.items():
        with tempfile.TemporaryDirectory() as folder:
            times = time_case(make(Path(folder)), Path(folder))
        cells = map(duration, (times["job"], times["direct"], times["job"] - times["direct"]))
        print(f"| local job: {name} | {' | '.join(cells)} |", flush=True)
