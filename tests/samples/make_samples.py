"""Writes a sample of each stored format into a new folder. Existing samples never change."""

import json
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

import ferrostep as fs
import ferrostep.torch

ROWS = np.arange(20)
DATA = fs.ExampleSet.from_arrays(
    np.arange(80).reshape(20, 4) * 7 % 13 / 8,
    quality=ROWS % 4 / 4,
    route=list("abbc") * 5,
    weight=ROWS % 3,
    reward=ROWS * 2,
    tags=[["en"], []] * 10,
)
RUN = {
    "batching": fs.BatchConfig(batch_size=8, epochs=4, early_stopping_patience=9),
    "validation": DATA,
}
OPTIMIZERS = {
    "plain": (np.float32, {}),
    "compact": (
        ml_dtypes.bfloat16,
        {"moments": "8bit", "amsgrad": True, "schedule": fs.Schedule(2)},
    ),
    "bf16": (np.float16, {"moments": "bf16", "lazy": True}),
    "bytes": (np.float32, {"moments": "8bit", "lazy": True}),
}
GRADIENT = np.float32([1, -2, 0, 0.5, 64])


def new_models():
    start = np.arange(8).reshape(4, 2) / 8
    return {
        "tokenizer": fs.ContinuousTokenizer.from_weights(start, start.T),
        "router": fs.Router(),
        "scorer": fs.Scorer(),
    }


def stepped_optimizer(kind, steps, **changes):
    dtype, options = OPTIMIZERS[kind]
    optimizer = fs.AdamW(np.ones(5, dtype), **options | changes)
    for _ in range(steps):
        optimizer.step(GRADIENT)
    return optimizer


def spiked_optimizer():
    """8-bit moments that have set a value aside, and keep low bits in AMSGrad's maximum."""
    optimizer = fs.AdamW(np.ones(5, np.float32), moments="8bit", amsgrad=True)
    for step in range(9):
        optimizer.step(GRADIENT * np.float32([1, 1, 1, 1e12 if step == 5 else 1, 1]))
    return optimizer


def stepped_torch_optimizer(steps, moments="8bit"):
    param = torch.ones(5, dtype=torch.bfloat16)
    param.grad = torch.tensor(GRADIENT).bfloat16()
    optimizer = ferrostep.torch.AdamW([param], moments=moments)
    for _ in range(steps):
        optimizer.step()
    return optimizer


def plain_values():
    model, epochs = new_models()["tokenizer"], []
    history = model.train(DATA, callback=epochs.append, **RUN)
    return fs.Schedule(2, "cosine", 9), history, epochs[0], model.evaluate(DATA)


def orders():
    drawn = {
        kind: next(iter(DATA.batches(seed=7, sampling=kind))).index.tolist()
        for kind in ("uniform", "weighted", "balanced")
    }
    return drawn | {
        "split": [DATA.split(0.25, 7, stratify=how)[1].reward.tolist() for how in (False, True)]
    }


def stop_halfway(epoch):
    if epoch.epoch == 2:
        raise StopIteration


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    expected = {"orders": orders()}
    for name, model in new_models().items():
        model.train(DATA, checkpoint=folder / f"{name}-run", callback=stop_halfway, **RUN)
        model.save(folder / f"{name}.safetensors")
        expected[name] = vars(model.evaluate(DATA))
    for name in OPTIMIZERS:
        stepped_optimizer(name, 3).save(folder / f"{name}-optimizer.safetensors")
    spiked_optimizer().save(folder / "spiked-optimizer.safetensors")
    torch.save(stepped_torch_optimizer(3).state_dict(), folder / "torch-optimizer.pt")
    (folder / "torch-optimizer.pickle").write_bytes(pickle.dumps(stepped_torch_optimizer(3)))
    (folder / "values.pickle").write_bytes(pickle.dumps(plain_values()))
    new_models()["tokenizer"].export_kizzasi(folder / "tokenizer.kizzasi")
    DATA.write(folder / "examples.jsonl")
    batches = DATA.batches(seed=7, batch_size=8)
    next(iter(batches))
    expected["position"] = batches.state_dict()
    (folder / "objects.pickle").write_bytes(
        pickle.dumps((DATA, batches, model, stepped_optimizer("plain", 3)))
    )
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
