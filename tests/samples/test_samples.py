"""What earlier releases stored still opens, whole."""

import json
import pickle
import shutil
from pathlib import Path

import make_samples as made
import pytest
import torch

import ferrostep as fs

from support import bits_of

pytestmark = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name
)


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", made.new_models())
def test_models_open_and_checkpoints_resume(name, folder, expected, tmp_path):
    assert vars(fs.load(folder / f"{name}.safetensors").evaluate(made.DATA)) == pytest.approx(
        expected[name], rel=1e-5
    )
    run, seen = shutil.copytree(folder / f"{name}-run", tmp_path / "run"), []
    resumed = made.new_models()[name].train(
        made.DATA, checkpoint=run, callback=seen.append, **made.RUN
    )
    assert resumed.loss == pytest.approx(
        made.new_models()[name].train(made.DATA, **made.RUN).loss, rel=1e-4
    )
    assert [epoch.epoch for epoch in seen] == [3, 4]


@pytest.mark.parametrize("kind", made.OPTIMIZERS)
def test_optimizer_state(kind, folder):
    optimizer = made.stepped_optimizer(kind, 0)
    optimizer.load(folder / f"{kind}-optimizer.safetensors")
    assert repr(optimizer.state_dict()) == repr(made.stepped_optimizer(kind, 3).state_dict())


def test_torch_optimizer_state(folder):
    optimizer = made.stepped_torch_optimizer(0)
    optimizer.load_state_dict(torch.load(folder / "torch-optimizer.pt"))
    torch.testing.assert_close(
        optimizer.state_dict()["state"], made.stepped_torch_optimizer(3).state_dict()["state"]
    )


def test_orders_positions_and_pickles(folder, expected):
    assert made.orders() == expected["orders"]
    data, pickled, scorer, optimizer = pickle.loads((folder / "objects.pickle").read_bytes())
    assert data == made.DATA == fs.ExampleSet.read(folder / "examples.jsonl")
    assert (
        bits_of(scorer) == bits_of(fs.load(folder / "scorer.safetensors")) and optimizer.steps == 3
    )
    restored = made.DATA.batches(seed=7, batch_size=8)
    restored.load_state_dict(expected["position"])
    for batches in (pickled, restored):
        assert [row for batch in batches for row in batch.index] == expected["orders"]["uniform"][
            8:
        ]
