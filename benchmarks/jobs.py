"""What a local job adds to the same training run by `ferrostep train`."""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ferrostep.jobs import build_request

from .harness import Bench, duration, measure

CASE = "local job: router on the digits, 20 epochs"
DIGITS = Path(__file__).parents[1] / "examples" / "digits.jsonl"


def run(bench: Bench) -> None:
    if not bench.wants(CASE):
        return
    with tempfile.TemporaryDirectory() as folder:
        request, model = Path(folder, "request.json"), Path(folder, "model.safetensors")
        job = build_request("job", "router", train=DIGITS, output=folder, num_epochs=20)
        request.write_text(job.to_json(), encoding="utf-8")
        names = (f"job-{number}" for number in itertools.count())

        def ferrostep(*arguments: str | Path) -> None:
            # Whole processes, so that importing botocore and reading its model are counted.
            subprocess.run(
                [sys.executable, "-m", "ferrostep", *arguments],
                env=os.environ | {"FERROSTEP_HOME": folder},
                capture_output=True,
                check=True,
            )

        times = measure(
            {
                "job": lambda: ferrostep("job", "run", request, "--name", next(names)),
                "train": lambda: ferrostep(
                    "train", "router", DIGITS, "--num-epochs", "20", "--out", model
                ),
            }
        )
    cells = map(duration, (times["job"], times["train"], times["job"] - times["train"]))
    print("\n### Jobs\n\n| Case | `job run` | `train` | Overhead |\n|---|---|---|---|")
    print(f"| {CASE} | {' | '.join(cells)} |", flush=True)
