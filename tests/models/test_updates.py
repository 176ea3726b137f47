"""Learning that goes on from call to call."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ferrostep as fs

from support import MODELS, bits_of, clustered, normal

DATA = clustered(quality=np.linspace(0.1, 1, 300))
each_model = pytest.mark.parametrize("name", MODELS)
each_rule = pytest.mark.parametrize("config", [None, fs.TrainingConfig(learning_rate=0.01)])


def rewarded(rows, seed, sign=1, noise=0.5, **fields):
    x = normal(rows, 16, seed=seed)
    reward = sign * x @ normal(16, seed=99) / 4 + noise * normal(rows, seed=seed + 1000)
    return fs.ExampleSet.from_arrays(x, reward=reward, **fields)


def test_the_tokenizers_updates_are_one_run_of_torchs_adamw():
    model = MODELS["tokenizer"]()
    params = [torch.tensor(w, requires_grad=True) for w in (model.encoder, model.decoder)]
    optimizer = torch.optim.AdamW(params, weight_decay=1e-4)
    for piece in (DATA[0], DATA[1:20], DATA[20], DATA.embedding[21:50]):
        x = torch.tensor(np.atleast_2d(getattr(piece, "embedding", piece)), dtype=torch.float32)
        optimizer.zero_grad()
        loss = (x @ params[0] @ params[1] - x).square().mean()
        loss.backward()
        optimizer.step()
        assert model.update(piece) == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(model.encoder, params[0].detach(), atol=1e-6)


@each_model
@each_rule
def test_the_state_survives_saving_and_copying(name, config, tmp_path):
    model = MODELS[name]()
    model.update(DATA[:100], config)
    model.save(tmp_path / "model")
    copies = [fs.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    for other in (model, *copies):
        for piece in (DATA[100], DATA[101:200], clustered(9, routes="az")):
            other.update(piece, config)
    assert {other.__getstate__() for other in copies} == {model.__getstate__()}


@each_model
def test_training_starts_the_state_afresh(name):
    model = MODELS[name]()
    model.update(DATA)
    assert b"updates" in model.__getstate__()
    model.train(DATA, fs.TrainingConfig(num_epochs=1))
    assert b"updates" not in model.__getstate__()


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-4, 0), (1e3, 0), (1, 20)])
def test_a_router_learns_from_a_stream_in_any_units(scale, shift, digits):
    train, test = digits.split(0.2)
    model = fs.Router()
    for row in fs.ExampleSet.from_arrays(train.embedding * scale + shift, route=train.route):
        model.update(row)
    assert np.mean(np.array(model.predict(test.embedding * scale + shift)) == test.route) > 0.92


def test_a_scorer_learns_from_a_stream_and_follows_a_change():
    model = fs.Scorer()
    for sign in (1, -1):
        for example in rewarded(1500, sign + 1, sign):
            model.update(example)
        assert model.evaluate(rewarded(2000, 7, sign)).mse < 1.15 * 0.5**2


def test_updates_leave_a_good_scorer_good():
    model, test = fs.Scorer(), rewarded(4000, 7, noise=2)
    model.train(rewarded(3000, 0, noise=2))
    before = model.evaluate(test).mse
    for example in rewarded(1000, 1, noise=2):
        model.update(example)
    assert model.evaluate(test).mse < 1.01 * before


def test_a_router_learns_a_new_route_and_keeps_the_old(digits):
    (train, test), model = digits.split(0.2), fs.Router()
    model.train(train.filter(route=list("012356789")))
    model.update(train[:600])
    assert model.routes == list("0123456789")
    assert model.evaluate(test.filter(route="4")).accuracy > 0.85
    assert model.evaluate(test).accuracy > 0.94


@pytest.mark.parametrize("learn", [fs.Router.update, fs.Router.train])
def test_a_new_route_can_come_with_only_its_own_examples(learn):
    data, test = (clustered(600, 40, "abcd", seed=seed) for seed in (0, 1))
    model = fs.Router()
    model.train(data.filter(route=list("abc")))
    learn(model, data.filter(route="d")[:60])
    assert model.evaluate(test).accuracy > 0.95


@each_rule
def test_a_scorers_new_route_leaves_the_others_alone(config):
    model = fs.Scorer()
    model.train(rewarded(500, 0, route="old"))
    before = model.predict(rewarded(50, 7), "old")
    model.update(rewarded(3000, 1, -1, route="new"), config)
    np.testing.assert_allclose(model.predict(rewarded(50, 7), "old"), before, rtol=1e-3, atol=1e-5)
    assert model.evaluate(rewarded(500, 7, -1, route="new")).r2 > 0.6


@each_rule
def test_weights_count_from_one_call_to_the_next(config):
    model = fs.Router()
    for route, weight in [("a", 3), ("b", 1)] * 1000:
        model.update(fs.TrainingExample([0], 1, route=route, weight=weight), config)
    assert model.predict_proba([0])[0] == pytest.approx(0.75, abs=0.05)


@each_rule
@pytest.mark.parametrize(
    ("name", "data", "failure"),
    [
        ("tokenizer", clustered(width=5), ValueError),
        ("router", clustered(width=5), ValueError),
        ("router", clustered(route=None), ValueError),
        ("scorer", clustered(route=None), ValueError),
        ("scorer", clustered(reward=np.resize([3e38, -3e38], 300)), FloatingPointError),
        ("scorer", normal(3, 12), TypeError),
        ("router", clustered(quality=0), None),
        ("scorer", clustered(weight=0), None),
        ("scorer", DATA[:0], None),
    ],
)
def test_an_update_that_fails_or_weighs_nothing_changes_nothing(name, data, failure, config):
    model = MODELS[name]()
    model.update(DATA, config)
    before = model.__getstate__()
    if failure is None:
        assert model.update(data, config) is None
    else:
        with pytest.raises(failure):
            model.update(data, config)
    assert model.__getstate__() == before


def test_other_threads_never_see_half_an_update():
    pieces = [clustered(300, 200, range(20 + day), seed=day) for day in range(12)]
    model, alone, x, done = fs.Router(), fs.Router(), normal(200), threading.Event()
    whole = set()
    for piece in pieces:
        alone.update(piece)
        whole |= {alone.predict_proba(x).tobytes(), alone.__getstate__()}

    def watch(look):
        seen = {look()}
        while not done.is_set():
            seen.add(look())
        return seen

    model.update(pieces[0])
    with ThreadPoolExecutor(2) as pool:
        looks = (lambda: model.predict_proba(x).tobytes(), model.__getstate__)
        watchers = [pool.submit(watch, look) for look in looks]
        for piece in pieces[1:]:
            model.update(piece)
        done.set()
    assert all(watcher.result() <= whole for watcher in watchers)


def test_updates_from_many_threads_all_count():
    shared, alone = MODELS["tokenizer"](400), MODELS["tokenizer"](400)
    rows = np.repeat(normal(1, 400), 8, axis=0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(shared.update, [rows] * 60))
    for _ in range(60):
        alone.update(rows)
    assert bits_of(shared) == bits_of(alone)


def test_no_update_during_training():
    model = fs.Router()
    with pytest.raises(RuntimeError, match="already being trained"):
        model.train(DATA, callback=lambda _: model.update(DATA[0]))
