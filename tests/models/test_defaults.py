"""With no settings, the router and the scorer decide how far to fit."""

import copy
import os
import signal
import subprocess
import time

import numpy as np
import pytest
from sklearn.linear_model import Ridge, RidgeCV

import ferrostep as fs

from support import ROOT, bits_of, clustered, normal, python, python_command

each_kind = pytest.mark.parametrize("kind", [fs.Router, fs.Scorer])
TEST = slice(3000, None)


def embeddings(rows, width, seed=0):
    """Unit length, with a shared offset and a falling spectrum, as sentence embeddings have."""
    x = (normal(rows, width, seed=seed) + 0.5) / np.sqrt(np.arange(3, width + 3, dtype=np.float32))
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def problem(name):
    """5,000 inputs, and two routes' rewards on each."""
    x, noise = embeddings(5000, 200), normal(5000, 2, seed=1)
    signal = x @ normal(200, 2, seed=2)
    wins = (signal + 2 * noise > -1.5).astype(np.float32)
    if name == "logged twice":
        rows = np.arange(5000) - (np.arange(5000) % 8 == 7)
        return x[rows], wins[rows]
    return {
        "wins": (x, wins),
        "clean": (x, signal + 0.1 * noise),
        "noise": (x, noise),
        "far from zero": (x + 30, 5000 + 300 * (signal + noise)),
        "independent": (normal(5000, 200), normal(5000, 200) @ normal(200, 2, seed=2) + 9 * noise),
        "narrow": (x[:, :5], signal + noise),
    }[name]


each_problem = pytest.mark.parametrize(
    "name", ["wins", "logged twice", "clean", "noise", "far from zero", "independent", "narrow"]
)


def logs(x, y, rows):
    return fs.ExampleSet.from_outcomes(x[rows], {"a": y[rows, 0], "b": y[rows, 1]})


def error(model, x, y):
    return ((model.predict(x[TEST]) - y[TEST]) ** 2).mean()


@each_problem
@pytest.mark.parametrize("rows", [150, 300, 2000])
def test_the_scorer_matches_tuned_ridge_regression(name, rows):
    (x, y), model = problem(name), fs.Scorer()
    history = model.train(logs(x, y, slice(rows)))
    ridge = RidgeCV(np.logspace(-2, 3, 6)).fit(x[:rows].astype(float), y[:rows])
    assert error(model, x, y) < (1.02 if rows >= 300 else 1.1) * error(ridge, x, y)
    assert history.chosen.method == "ridge"
    assert history.loss == pytest.approx([model.evaluate(logs(x, y, slice(rows))).mse], rel=1e-3)


@each_problem
@pytest.mark.parametrize("day", [1, 40, 400])
def test_a_further_day_does_no_harm(name, day):
    (x, y), model = problem(name), fs.Scorer()
    model.train(logs(x, y, slice(1500)))
    for start in range(1500, 1500 + 3 * day, day):
        before = error(model, x, y)
        model.train(logs(x, y, slice(start, start + day)))
        assert error(model, x, y) < 1.01 * before


@each_problem
def test_days_add_up_to_nearly_one_fit_on_them_all(name):
    (x, y), daily, whole = problem(name), fs.Scorer(), fs.Scorer()
    for start in range(0, 3000, 500):
        daily.train(logs(x, y, slice(start, start + 500)))
    whole.train(logs(x, y, slice(3000)))
    assert error(daily, x, y) < 1.08 * error(whole, x, y)


@pytest.mark.parametrize("change", [lambda y: -y, lambda y: y + 1])
def test_a_day_that_really_differs_is_believed(change):
    (x, y), model, fresh = problem("clean"), fs.Scorer(), fs.Scorer()
    model.train(logs(x, y, slice(2000)))
    for scorer in (model, fresh):
        scorer.train(logs(x, change(y), slice(2000, 3000)))
    assert error(model, x, change(y)) < 1.1 * error(fresh, x, change(y))


@pytest.mark.parametrize("rows", [100, 1500])
def test_weights_and_the_reported_penalty_are_scikit_learns(rows):
    (x, y), model = problem("clean"), fs.Scorer()
    weight = np.resize([0, 1, 1, 1.5], rows)
    history = model.train(fs.ExampleSet.from_arrays(x[:rows], weight=weight, reward=y[:rows, 0]))
    weight *= weight.sum() / (weight**2).sum()
    ridge = Ridge(history.chosen.penalty[0]).fit(x[:rows], y[:rows, 0], weight)
    assert abs(model.predict(x) - ridge.predict(x)).mean() < 0.05 * y.std()


def test_routes_that_share_inputs_are_fitted_as_each_is_alone():
    (x, y), together = problem("wins"), fs.Scorer()
    untried = np.where(np.arange(400) % 3, y[:400, 0], np.nan)
    outcomes = {"a": y[:400, 0], "b": y[:400, 1], "c": untried}
    together.train(fs.ExampleSet.from_outcomes(x[:400], outcomes))
    for route, rewards in outcomes.items():
        alone = fs.Scorer()
        alone.train(fs.ExampleSet.from_outcomes(x[:400], {route: rewards}))
        np.testing.assert_allclose(together.predict(x, route), alone.predict(x, route), atol=1e-5)


def test_an_exact_rule_is_found_among_repeated_and_constant_features():
    x = np.c_[normal(500, 6) * [1, 1, 1, 1, 1e-2, 1e2], np.ones(500)]
    x, model = np.c_[x, x[:, 0]], fs.Scorer()
    data = fs.ExampleSet.from_arrays(x, reward=x[:, :4].sum(axis=1))
    model.train(data)
    assert model.evaluate(data).r2 > 0.9999


@pytest.mark.parametrize(("rows", "draws", "flukes"), [(40, 50, 1), (400, 10, 0), (3000, 2, 0)])
@pytest.mark.parametrize("wrong", [1, 0.8, 0.3])
def test_the_router_is_no_worse_than_the_class_shares(rows, draws, flukes, wrong):
    """A few rows of noise can show a pattern by chance, and no method can know that."""
    x, excess = embeddings(5000, 100), []
    for draw in range(draws):
        random = np.random.default_rng([rows, draw])
        guesses = random.choice(3, 5000, p=[0.5, 0.3, 0.2])
        labels = np.where(random.random(5000) < wrong, guesses, x[:, :3].argmax(axis=1))
        model = fs.Router()
        model.train(fs.ExampleSet.from_arrays(x[:rows], route=labels[:rows]))
        ours = model.predict_proba(x[TEST])[np.arange(2000), labels[TEST]]
        shares = np.bincount(labels[:rows])[labels[TEST]] / rows
        excess.append(np.log(shares / ours).mean())
    assert sum(np.array(excess) > 1e-3) <= flukes
    assert wrong > 0.5 or rows < 400 or max(excess) < -0.1


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e5, 0), (1, 50)])
def test_the_router_does_not_mind_the_features_units(scale, shift, digits):
    train, test = digits.split(0.2)
    model = fs.Router()
    model.train(fs.ExampleSet.from_arrays(train.embedding * scale + shift, route=train.route))
    assert np.mean(np.array(model.predict(test.embedding * scale + shift)) == test.route) > 0.95


def test_a_small_further_day_leaves_a_good_router_good(digits):
    (train, test), model = digits.split(0.2), fs.Router()
    model.train(train)
    before = model.evaluate(test).accuracy
    model.train(fs.ExampleSet.from_arrays(train.embedding[:200], route=train.route[:200]))
    assert model.evaluate(test).accuracy > before - 0.01


def test_balanced_sampling_is_judged_on_balanced_rows():
    data = fs.ExampleSet.from_arrays(normal(1000, 4), route=["a"] * 900 + ["b"] * 100)
    model = fs.Router()
    model.train(data, sampling="balanced")
    assert model.predict_proba(data).mean(axis=0) == pytest.approx([0.5, 0.5], abs=0.05)


@each_kind
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 7, 11])
@pytest.mark.parametrize("width", [1, 50])
def test_a_handful_of_rows(kind, rows, width):
    side = np.arange(rows) % 2
    x = (2 * side[:, None] - 1) + 0.1 * normal(rows, width)
    data = fs.ExampleSet.from_arrays(x, route=side if kind is fs.Router else None, reward=side)
    model = kind()
    assert np.isfinite(model.train(data).loss[-1])
    if kind is fs.Router:
        assert model.evaluate(data).accuracy == 1
    else:
        assert model.evaluate(data).mse <= side.var() + 1e-6


@each_kind
def test_rows_that_are_all_alike(kind):
    data = fs.ExampleSet.from_arrays(np.full((40, 9), 0.3), route=list("aaab") * 10, reward=2)
    model = kind()
    model.train(data)
    outputs = (model.predict_proba if kind is fs.Router else model.predict)(data)[0]
    assert outputs == pytest.approx([0.75, 0.25] if kind is fs.Router else [2, 2], abs=1e-3)


def test_the_history_says_what_was_chosen_and_all_rows_are_used():
    data, seen = clustered(), []
    history = fs.Router().train(data, callback=seen.append, validation=data[:30])
    chosen = history.chosen
    assert len(seen) == len(history.loss) == len(history.validation_loss) == chosen.num_epochs
    assert (chosen.method, chosen.held_out_rows, chosen.batch_size) == ("held_out", 300, 32)
    assert chosen.held_out_loss[chosen.num_epochs] < 0.1 * chosen.held_out_loss[0]
    plain = fs.Router().train(data, fs.TrainingConfig())
    assert plain.chosen is None and len(plain.loss) == 100


@each_kind
@pytest.mark.parametrize("schedule", [None, fs.Schedule(5, "cosine")])
def test_epochs_alone_can_be_left_to_the_model(kind, schedule):
    data = clustered(reward=clustered().embedding[:, 0])
    config, chooser, told = fs.TrainingConfig(learning_rate=0.02, batch_size=50), kind(), kind()
    chosen = chooser.train(data, config, choose=["num_epochs"], schedule=schedule).chosen
    assert (chosen.learning_rate, chosen.batch_size) == (0.02, 50) and chosen.num_epochs > 1
    told.train(data, config.replace(num_epochs=chosen.num_epochs), schedule=schedule)
    np.testing.assert_allclose(chooser.weights, told.weights, atol=1e-6 + 0.1 * (kind is fs.Router))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (fs.ContinuousTokenizer(12, 3), {"choose": ["num_epochs"]}, "only a router"),
        (fs.Router(), {"choose": ["batch_size"]}, "must also choose num_epochs"),
        (fs.Router(), {"choose": ["epochs"]}, "takes num_epochs"),
        (
            fs.Router(),
            {"choose": ["num_epochs"], "batching": fs.BatchConfig(early_stopping_patience=2)},
            "early_stopping_patience",
        ),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.train(clustered(), **options)


@each_kind
@pytest.mark.parametrize("rows", [300, 1500])
def test_the_thread_count_does_not_change_the_bits(kind, rows):
    data, results = clustered(rows, 400, "abcdefghi", reward=normal(rows)), set()
    for threads in (1, 2, 5):
        fs.set_num_threads(threads)
        model = kind()
        results.add((repr(model.train(data)), bits_of(model)))
    assert len(results) == 1


@each_kind
@pytest.mark.parametrize("resumed_by", ["a new model", "the same model", "the loaded checkpoint"])
def test_an_interrupted_run_resumes_to_the_same_bits(kind, resumed_by, tmp_path):
    data, start, seen = clustered(reward=normal(300)), kind(), []
    start.train(data[:20])
    straight, model = copy.deepcopy(start), copy.deepcopy(start)
    expected = straight.train(data)
    with pytest.raises(ZeroDivisionError):
        model.train(data, checkpoint=tmp_path, callback=lambda _: 1 / 0)
    model = {"a new model": start, "the same model": model}.get(resumed_by) or fs.load(tmp_path)
    assert model.train(data, checkpoint=tmp_path, callback=seen.append) == expected
    assert model.__getstate__() == straight.__getstate__() and len(seen) == len(expected.loss) - 1


SEARCH = """
    import hashlib, sys, ferrostep as fs, support
    model = fs.Router()
    history = model.train(support.clustered(1500, 300, range(100)), checkpoint=sys.argv[1])
    print(hashlib.sha256(support.bits_of(model) + repr(history.chosen).encode()).hexdigest())
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return python(SEARCH, tmp_path_factory.mktemp("unbroken"))


@pytest.mark.skipif(os.name != "posix", reason="uses signals")
@pytest.mark.parametrize("sent", ["SIGTERM", "SIGKILL"])
def test_a_run_that_is_stopped_while_it_chooses_resumes_there(sent, unbroken, tmp_path):
    file = tmp_path / "broken" / "checkpoint.safetensors"
    with subprocess.Popen(python_command(SEARCH, file.parent), cwd=ROOT / "tests") as run:
        while not file.exists() and run.poll() is None:
            time.sleep(0.002)
        run.send_signal(getattr(signal, sent))
    assert b'chosen\\":null' in file.read_bytes()
    assert python(SEARCH, file.parent) == unbroken


def test_a_plain_runs_checkpoint_says_how_to_resume_it(tmp_path):
    fs.Router().train(clustered(), fs.TrainingConfig(num_epochs=2), checkpoint=tmp_path)
    with pytest.raises(ValueError, match=r"TrainingConfig\(\)"):
        fs.Router().train(clustered(), checkpoint=tmp_path)


@each_kind
def test_whole_numbers_are_in_numeric_order(kind):
    model, numbers = kind(), np.arange(240) % 12
    x = np.eye(12)[numbers]
    model.train(fs.ExampleSet.from_arrays(x, route=numbers, reward=numbers))
    assert model.routes == list(map(str, range(12)))
    if kind is fs.Router:
        assert model.predict_proba(x).argmax(axis=1).tolist() == numbers.tolist()
    model.train(fs.ExampleSet.from_arrays(x[:3], route=["other", "-1", "100"]))
    assert model.routes == ["-1", *map(str, range(12)), "100", "other"]
