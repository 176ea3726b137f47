"""Routers and scorers with hidden layers."""

import json
import pickle

import numpy as np
import pytest
import torch

import ferrostep as fs
from ferrostep.cli import main
from ferrostep.jobs.hyperparameters import recipe_from_hyperparameters, to_hyperparameters

from support import DIGITS, bits_of, clustered, normal

X = normal(3000, 6)
PRODUCT = X[:, 0] * X[:, 1]
each_kind = pytest.mark.parametrize("kind", [fs.Router, fs.Scorer])


def crossed(x=X, rows=None):
    """No linear model does better on it than chance."""
    data = fs.ExampleSet.from_arrays(
        x, route=np.where(PRODUCT > 0, "same", "other"), reward=PRODUCT
    )
    return data[:rows]


def score(model, data):
    metrics = model.evaluate(data)
    return metrics.accuracy if isinstance(model, fs.Router) else metrics.r2


@pytest.mark.parametrize("hidden", [32, (256,), [40, 24]])
def test_they_learn_what_a_line_cannot_and_stop_themselves(hidden):
    train, test = crossed().split(0.2)
    linear, router = fs.Router(), fs.Router(hidden=hidden)
    linear.train(train)
    chosen = router.train(train).chosen
    assert score(linear, test) < 0.6 and score(router, test) > 0.96
    assert chosen.method == "held_out" and chosen.held_out_rows > 1000
    train, test = fs.ExampleSet.from_arrays(X, reward=1e4 + 300 * PRODUCT).split(0.2)
    scorer = fs.Scorer(hidden=hidden)
    scorer.train(train)
    assert score(scorer, test) > 0.98


@each_kind
def test_raw_units_and_sorted_rows_change_little(kind):
    raw = np.c_[
        X * [1e-3, 1e3, 1, 50, 1e5, 1] + [0, 1e4, -40, 0, 1.7e9, 0], np.full(len(X), 20260104)
    ]
    scores = []
    for data in (crossed(), crossed(raw)):
        model = kind(hidden=(64,))
        model.train(data[np.argsort(PRODUCT[:2400])])
        scores.append(score(model, data[2400:]))
    assert min(scores) > 0.95 and scores[1] == pytest.approx(scores[0], abs=0.015)


def test_noise_is_not_memorized():
    labels = np.random.default_rng(1).choice(["a", "b"], 600, p=[0.7, 0.3])
    router = fs.Router(hidden=(256,))
    router.train(fs.ExampleSet.from_arrays(normal(600, 40), route=labels))
    chances = router.predict_proba(normal(200, 40, seed=2))[:, 0]
    assert np.abs(chances - np.mean(labels == "a")).max() < 0.05


@each_kind
@pytest.mark.parametrize("hidden", [(37,), (70, 19), (5, 131, 9)])
@pytest.mark.parametrize("size", [7, 300])
def test_a_plain_run_is_torchs(kind, hidden, size):
    weight, start = np.arange(300) % 4, fs.TrainingConfig(num_epochs=1, learning_rate=0.01)
    data = clustered(300, 45, reward=normal(300) / 2, weight=weight)
    model = kind(hidden=hidden)
    model.update(data, start)  # An update leaves the inputs as they are.
    params = [
        torch.tensor(a, dtype=torch.float64, requires_grad=True) for it in model.layers for a in it
    ]
    optimizer = torch.optim.AdamW(params, lr=1e-3, weight_decay=0, eps=1e-4)
    x, own = torch.tensor(data.embedding).double(), torch.tensor([ord(r) - 97 for r in data.route])
    for rows in torch.arange(300).split(size):
        out = x[rows]
        for at in range(0, len(params), 2):
            out = (out.relu() if at else out) @ params[at] + params[at + 1]
        picked = (out.log_softmax(1) if kind is fs.Router else out).gather(1, own[rows, None])[:, 0]
        losses = -picked if kind is fs.Router else (picked - torch.tensor(data.reward)[rows]) ** 2
        optimizer.zero_grad()
        (losses * torch.tensor(weight / weight.mean())[rows]).mean().backward()
        optimizer.step()
    config = fs.TrainingConfig(weight_decay=0, eps=1e-4, num_epochs=1, batch_size=size)
    model.train(data, config, batching=fs.BatchConfig(shuffle=False))
    for ours, theirs in zip([a for it in model.layers for a in it], params, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=2e-5)


@each_kind
def test_layers_give_the_predictions_for_one_row_and_many(kind):
    model, data = kind(hidden=(33, 20)), crossed(X * 7 + 3, 500)
    model.train(data, fs.TrainingConfig(num_epochs=3))
    out = data.embedding
    for at, (weights, bias) in enumerate(model.layers):
        out = (out.clip(0) if at else out) @ weights + bias
    predict = model.predict_proba if kind is fs.Router else model.predict
    expected = torch.tensor(out).softmax(1) if kind is fs.Router else out
    np.testing.assert_allclose(predict(data), expected, atol=1e-5)
    np.testing.assert_allclose(predict(data.embedding[7]), expected[7], atol=1e-5)
    assert model.hidden == (33, 20) and repr(model).endswith("6 -> 33 -> 20 -> 2>")
    with pytest.raises(AttributeError, match="layers"):
        _ = model.weights
    with pytest.raises(ValueError, match="row 0"):
        predict([-np.inf, 0, 0, 0, 0, 0])


@each_kind
def test_a_run_has_the_same_bits_resumed_on_disk_and_on_other_threads(kind, tmp_path):
    data, whole = crossed(rows=1200), kind(hidden=(200, 50))
    history = whole.train(data)

    def interrupt(epoch):
        if epoch.epoch == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kind(hidden=(200, 50)).train(data, checkpoint=tmp_path / "run", callback=interrupt)
    with pytest.raises(ValueError, match="another run"):
        kind(hidden=(200, 51)).train(data, checkpoint=tmp_path / "run")
    data.write(tmp_path / "rows.jsonl")
    on_disk = fs.ExampleSet.read(tmp_path / "rows.jsonl", storage="disk")
    for threads, rows, folder in [(1, data, tmp_path / "run"), (5, on_disk, None)]:
        fs.set_num_threads(threads)
        model = kind(hidden=(200, 50))
        assert model.train(rows, checkpoint=folder) == history and bits_of(model) == bits_of(whole)


@each_kind
def test_updates_need_a_config_add_routes_and_survive_saving(kind, tmp_path):
    model, config = kind(hidden=(24, 8)), fs.TrainingConfig(learning_rate=1e-9)
    model.train(clustered(reward=normal(300)))
    with pytest.raises(ValueError, match="needs a config"):
        model.update(clustered())
    before = model.layers
    model.update(clustered(routes="0b"), config)
    assert model.routes == ["0", "a", "b", "c"]
    np.testing.assert_allclose(model.layers[0][0], before[0][0], atol=1e-6)
    np.testing.assert_allclose(model.layers[2][0][:, 1:], before[2][0], atol=1e-6)
    model.save(tmp_path / "model")
    copies = [model, fs.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))]
    assert len({(it.update(clustered(), fs.TrainingConfig()), bits_of(it)) for it in copies}) == 1
    assert pickle.loads(pickle.dumps(kind(hidden=(3, 4)))).hidden == (3, 4)


@pytest.mark.parametrize(
    ("hidden", "message"),
    [
        ((8, 0), "from 1 to"),
        ((-1,), "negative"),
        ("64", "list of"),
        ((1.5,), "integer"),
        ([1] * 65, "limit"),
    ],
)
def test_widths_that_make_no_sense_are_refused(hidden, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fs.Router(hidden=hidden)


def test_too_many_weights_are_refused_at_once():
    with pytest.raises(ValueError, match="over the limit"):
        fs.Router(hidden=(1 << 20, 1 << 20)).train(clustered())


def test_the_command(digits, tmp_path, capsys):
    out, same = str(tmp_path / "model"), fs.Router(hidden=(40, 20))
    assert main(["train", "router", str(DIGITS), "--hidden", "40,20", "--out", out, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["chosen"]["method"] == "held_out"
    same.train(digits)
    assert bits_of(fs.load(out)) == bits_of(same)
    further = ["train", str(DIGITS), "--from", out, "--out", out, "--num-epochs", "1"]
    assert main(further) == main([*further, "--hidden", "40,20"]) == 0
    assert main([*further, "--hidden", "40"]) != 0 and "keeps it" in capsys.readouterr().err
    assert main(["train", "tokenizer", str(DIGITS), "--hidden", "4", "--out", out]) != 0
    assert "hidden applies to a router" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["256,64", "[256, 64]", "(256, 64)", '"256,64"', (256, 64)])
def test_a_jobs_hyperparameter(text):
    given = to_hyperparameters({"model": "scorer", "hidden": text})
    assert recipe_from_hyperparameters(given).hidden == [256, 64]
