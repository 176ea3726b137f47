"""Writes samples of what only models store into a new folder. Existing samples never change."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np

import ferrostep as fs

ROWS = np.arange(48)
DATA = fs.ExampleSet.from_arrays(
    np.c_[np.eye(12)[ROWS % 12], ROWS * 7 % 13 / 8],
    route=[str(row % 12) for row in ROWS],
    reward=ROWS * 5 % 7,
)
PLAIN = fs.TrainingConfig(learning_rate=0.1, num_epochs=4)
HIDDEN = (9, 5)


def stop(epoch):
    if epoch.epoch == 2:
        raise StopIteration


def updated():
    start = np.arange(26).reshape(13, 2) / 26
    models = {
        "tokenizer": fs.ContinuousTokenizer.from_weights(start, start.T),
        "router": fs.Router(),
        "scorer": fs.Scorer(),
    }
    models["scorer"].train(DATA)
    for model in models.values():
        model.update(DATA)
    return models


if __name__ == "__main__":
    folder, router = Path(sys.argv[1]), fs.Router()
    folder.mkdir()
    history = router.train(DATA, PLAIN, checkpoint=folder / "plain-run", callback=stop)
    expected = {"routes": router.routes, "first": router.predict_proba(DATA)[0].tolist()}
    (folder / "objects.pickle").write_bytes(pickle.dumps((history, fs.BatchConfig(shuffle=False))))
    if hasattr(router, "update"):
        fs.Router().train(DATA, checkpoint=folder / "chosen-run", callback=stop)
        for name, model in updated().items():
            model.save(folder / f"{name}.safetensors")
            expected[name] = [model.update(DATA), model.update(DATA)]
    for kind in (fs.Router, fs.Scorer):
        model, name = kind(hidden=HIDDEN), f"hidden-{kind.__name__.lower()}"
        model.train(DATA, PLAIN, checkpoint=folder / f"{name}-run", callback=stop)
        model.update(DATA, PLAIN)
        model.save(folder / f"{name}.safetensors")
        expected[name] = [model.update(DATA, PLAIN), model.update(DATA, PLAIN)]
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
