"""Fits a linear classifier to the examples in the channel named train."""

import argparse
import json
import os
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--ridge", type=float, default=1.0)
ridge = parser.parse_args().ridge

files = sorted(Path(os.environ["SM_CHANNEL_TRAIN"]).glob("*.jsonl"))
rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
x = np.array([row["embedding"] for row in rows])
routes, labels = np.unique([row["route"] for row in rows], return_inverse=True)

targets = np.eye(len(routes))[labels]
weights = np.linalg.solve(x.T @ x + ridge * np.eye(x.shape[1]), x.T @ targets)
print(f"accuracy={np.mean((x @ weights).argmax(axis=1) == labels):.3f}")
np.save(Path(os.environ["SM_MODEL_DIR"], "weights.npy"), weights)
