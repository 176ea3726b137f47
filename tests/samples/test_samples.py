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


def assert_moments_alike(found, expected):
    """8-bit moments are coded anew when a later version loads them."""
    for name in ("exp_avg", "exp_avg_sq"):
        assert found(name).tolist() == pytest.approx(expected(name).tolist(), rel=0.1)


@pytest.mark.parametrize("kind", made.OPTIMIZERS)
def test_optimizer_state(kind, folder):
    path = folder / f"{kind}-optimizer.safetensors"
    if folder.name == "v1" and kind in ("bf16", "bytes"):
        pytest.skip("version 1 had no such moments")
    loaded, full = made.stepped_optimizer(kind, 0), made.stepped_optimizer(kind, 0, moments=None)
    loaded.load(path)
    found, expected = loaded.state_dict(), made.stepped_optimizer(kind, 3).state_dict()
    if (kind, folder.name) == ("compact", "v1"):
        assert (found.pop("arrays")["0.master_residual"][[0, 1, 3, 4]] != 0).all()
        del expected["arrays"]
    assert repr(found) == repr(expected)

    full.load_state_dict(loaded.state_dict())
    arrays = [
        o.state_dict()["arrays"] for o in (full, made.stepped_optimizer(kind, 3, moments=None))
    ]
    assert_moments_alike(*(lambda name, each=each: each[f"0.{name}"] for each in arrays))


def test_8_bit_state_with_a_spike(folder):
    if folder.name in ("v1", "v2"):
        pytest.skip("no value was set aside then")
    loaded = made.spiked_optimizer()
    loaded.step(made.GRADIENT)
    loaded.load(folder / "spiked-optimizer.safetensors")
    assert repr(loaded.state_dict()) == repr(made.spiked_optimizer().state_dict())


@pytest.mark.parametrize("suffix", ["pt", "pickle"])
def test_torch_optimizer_state(folder, suffix):
    path, optimizer = folder / f"torch-optimizer.{suffix}", made.stepped_torch_optimizer(0)
    if suffix == "pt":
        optimizer.load_state_dict(torch.load(path))
    else:
        optimizer = pickle.loads(path.read_bytes())
        optimizer.param_groups[0]["params"][0].grad = torch.tensor(made.GRADIENT).bfloat16()
    optimizer.step()
    full = made.stepped_torch_optimizer(0, moments=None)
    full.load_state_dict(optimizer.state_dict())
    found, expected = (
        o.state_dict()["state"][0] for o in (full, made.stepped_torch_optimizer(4, None))
    )
    assert found["step"] == 4 and "moments" not in full.param_groups[0]
    assert_moments_alike(found.get, expected.get)


def test_pickled_schedules_histories_and_metrics(folder):
    found, expected = pickle.loads((folder / "values.pickle").read_bytes()), made.plain_values()
    assert list(map(type, found)) == list(map(type, expected)) and found[0] == expected[0]
    assert found[1].loss == pytest.approx(expected[1].loss, rel=1e-4) and repr(found)
    assert (found[2].epoch, found[3].mse) == (1, pytest.approx(expected[3].mse, rel=1e-4))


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
