"""Rewrites the recorded vectors from the originals: python tests/parity/record.py"""

import json
import tempfile
from pathlib import Path

import numpy as np
import record_cases
import sklearn
from original_optimizers import PATHS, VERSIONS
from originals_client import ask, ask_for_arrays, training_arguments, version
from sklearn.base import clone
from sklearn.neural_network import MLPClassifier, MLPRegressor

import ferrostep as fs
from ferrostep import reference
from ferrostep.parity import recordings

TEST_FOLDER = Path(__file__).with_name("recorded")
KEPT_STEPS = [1, 2, 3, 10, 50, 200]
# Each case's settings, and the options that only torch has.
CASES = {
    "defaults": ({}, {}),
    "strong_decay": ({"learning_rate": 0.01, "weight_decay": 0.1}, {}),
    "short_memory": ({"learning_rate": 0.1, "beta1": 0.5, "beta2": 0.9, "eps": 1e-3}, {}),
    "no_momentum": ({"learning_rate": 3e-4, "weight_decay": 0, "beta1": 0, "beta2": 0.95}, {}),
    "amsgrad": ({"learning_rate": 0.01, "beta2": 0.9}, {"amsgrad": True}),
    "maximize": ({"learning_rate": 0.01, "weight_decay": 0.1}, {"maximize": True}),
}


def save(name, about, arrays):
    (recordings.FOLDER / f"{name}.json").write_text(json.dumps(about, indent=2) + "\n")
    np.savez_compressed(recordings.FOLDER / f"{name}.npz", **arrays)


def record_adamw():
    start, grads = reference.probe()
    arrays, cases = {"start": start, "grads": grads}, {}
    sources = {library: {"version": VERSIONS[library], "cases": []} for library in PATHS}
    for name, (fields, options) in CASES.items():
        config = fs.TrainingConfig(**fields)
        cases[name] = {"config": config.to_dict(), "options": options}
        for library in ["torch"] if options else PATHS:
            sources[library]["cases"].append(name)
            for dtype in ("float32", "float64"):
                path = PATHS[library](start.astype(dtype), grads.astype(dtype), config, **options)
                arrays[f"{library}.{name}.{dtype}"] = path[np.array(KEPT_STEPS) - 1]
    save("adamw", {"sources": sources, "steps": KEPT_STEPS, "cases": cases}, arrays)


def record_tokenizer(scratch):
    """The start is ferrostep's, because the original's own takes no seed."""
    random = np.random.default_rng(0)
    signal = random.standard_normal((75, 7)) @ random.standard_normal((7, 37))
    rows = (signal + 0.3 * random.standard_normal(signal.shape)).astype(np.float32)
    config = fs.TrainingConfig(learning_rate=3e-3, weight_decay=0.05, num_epochs=40, batch_size=16)
    start = fs.ContinuousTokenizer(37, 9)
    start.export_kizzasi(scratch / "start")
    arguments = training_arguments(scratch / "start", rows, config)
    trained = ask_for_arrays("train_tokenizer", **arguments, out=TEST_FOLDER / "trained.kizzasi")
    inputs = {"rows": rows, "start_encoder": start.encoder, "start_decoder": start.decoder}
    about = {"version": version("kizzasi-tokenizer"), "config": config.to_dict()}
    save("tokenizer", about, {**inputs, **trained})


def record_network():
    settings = {"alpha": 0.1, "learning_rate_init": 0.003, "epsilon": 1e-5, "max_iter": 8}
    random = np.random.default_rng(0)
    x = random.standard_normal((150, 21)).astype(np.float32)
    signal = np.tanh(x[:, :3] * x[:, 3:6] + x[:, 6:9])
    runs = {
        "softmax": (MLPClassifier((100,), batch_size=130), signal.argmax(axis=1).astype(np.uint32)),
        "logistic": (MLPClassifier((19, 7), "logistic", batch_size=32), np.float32(signal > 0)),
        "squared": (MLPRegressor("squared_error", (33, 17), "tanh", batch_size=17), signal),
        "poisson": (
            MLPRegressor("poisson", (9,), "identity", batch_size=64),
            np.exp(signal).round(),
        ),
    }
    arrays, cases = {"x": x}, {}
    for loss, (model, y) in runs.items():
        model.set_params(shuffle=False, random_state=0, **settings)
        start = clone(model).set_params(learning_rate_init=1e-300).fit(np.float64(x), y)
        model.fit(np.float64(x), y)
        arrays[f"{loss}.y"], arrays[f"{loss}.loss"] = y, np.array(model.loss_curve_)
        for name, fitted in [("start", start), ("end", model)]:
            for at, array in enumerate(fitted.coefs_ + fitted.intercepts_):
                arrays[f"{loss}.{name}{at}"] = np.float32(array)
        names = [*settings, "activation", "batch_size", "beta_1", "beta_2"]
        cases[loss] = {
            "loss": loss,
            "widths": [x.shape[1], *map(len, model.intercepts_)],
            "settings": {name: getattr(model, name) for name in names},
        }
    save("network", {"version": f"scikit-learn {sklearn.__version__}", "cases": cases}, arrays)


def record_records():
    crates = ("ruvector-sona", "kizzasi-tokenizer", "serde_json")
    lines = [{"versions": [version(crate) for crate in crates], "presets": ask("presets")}]
    for kind in record_cases.BUILDERS:
        for arguments in record_cases.generate(kind, count=30, seed=0):
            reply = ask(f"build_{kind}", **arguments)
            lines.append({"kind": kind, "arguments": arguments, "reply": reply})
    (TEST_FOLDER / "records.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    record_adamw()
    record_network()
    record_records()
    with tempfile.TemporaryDirectory() as folder:
        record_tokenizer(Path(folder))
