"""Each model learns what it should, and as torch would."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import ferrostep as fs

from support import MODELS, bits_of, clustered, normal, weights_of


def torch_problem(name, model, data):
    """Starting weights, and each row's weight and loss."""
    x, weight, reward = (
        torch.tensor(column, dtype=torch.float64)
        for column in (data.embedding, data.weight, data.reward)
    )
    routes, labels = np.unique(data.route, return_inverse=True)
    labels = torch.tensor(labels)
    if name == "tokenizer":
        start = [torch.tensor(array, dtype=torch.float64) for array in weights_of(model)]
        return start, weight**0, lambda rows, e, d: (x[rows] @ e @ d - x[rows]).square().mean(1), 0
    start = [
        torch.zeros(data.width, len(routes), dtype=torch.float64),
        torch.zeros(len(routes), dtype=torch.float64),
    ]
    if name == "router":
        return (
            start,
            weight * torch.tensor(data.quality),
            lambda rows, w, b: cross_entropy(x[rows] @ w + b, labels[rows], reduction="none"),
            0,
        )
    means = (weight * reward).new_zeros(len(routes)).index_add(
        0, labels, weight * reward
    ) / labels.bincount(weight)

    def squared_error(rows, w, b):
        return (
            (x[rows] @ w + b + means).gather(1, labels[rows, None])[:, 0] - reward[rows]
        ).square()

    return start, weight, squared_error, means


def uneven(rows, width):
    random = np.random.default_rng(1)
    return clustered(
        rows, width, "abcdefg", quality=random.random(rows), weight=3 * random.random(rows)
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("rows", "width"), [(50, 12), (700, 403)])
def test_the_gradient_is_autograds(name, rows, width):
    """With no momentum and a huge eps, AdamW's step is minus the gradient."""
    data, model = uneven(rows, width), MODELS[name](width)
    start, weight, losses, offset = torch_problem(name, model, data)
    for param in start:
        param.requires_grad_()
    loss = (weight * losses(slice(None), *start)).sum() / weight.sum()
    config = fs.TrainingConfig(learning_rate=1e12, eps=1e12, beta1=0, weight_decay=0)
    history = model.train(data, config, batching=fs.BatchConfig.single_pass())
    assert history.loss == pytest.approx([loss.item()], rel=1e-5)
    for before, after, grad, shift in zip(
        start, weights_of(model), torch.autograd.grad(loss, start), (0, offset), strict=True
    ):
        torch.testing.assert_close(before + shift - torch.tensor(after), grad, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "options", [{}, {"max_grad_norm": 0.05, "schedule": fs.Schedule(3, "cosine")}]
)
def test_a_short_run_is_torchs(name, options):
    data, model = uneven(100, 20), MODELS[name](20, seed=3)
    params, weight, losses, offset = torch_problem(name, model, data)
    optimizer = torch.optim.AdamW(
        [param.requires_grad_() for param in params], weight_decay=0.1, eps=1e-4
    )
    batches, schedule = (
        data.batches(seed=3),
        fs.Schedule(3, "cosine", 12) if options else fs.Schedule(),
    )
    for step, rows in enumerate(torch.tensor(batch.index) for _ in range(3) for batch in batches):
        optimizer.param_groups[0]["lr"] = 0.01 * schedule.factor(step)
        optimizer.zero_grad()
        ((weight[rows] * losses(rows, *params)).mean() / weight.mean()).backward()
        torch.nn.utils.clip_grad_norm_(params, options.get("max_grad_norm", np.inf))
        optimizer.step()
    model.train(
        data,
        fs.TrainingConfig(learning_rate=0.01, weight_decay=0.1, eps=1e-4, num_epochs=3),
        **options,
    )
    for ours, theirs, shift in zip(weights_of(model), params, (0, offset), strict=True):
        np.testing.assert_allclose(ours, (theirs + shift).detach(), atol=2e-6)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("size", [32, 300])
def test_the_thread_count_does_not_change_the_bits(name, size):
    data, results = uneven(700, 800), set()
    for threads in (1, 2, 5):
        fs.set_num_threads(threads)
        model = MODELS[name](800)
        history = model.train(
            data, fs.TrainingConfig(num_epochs=2, batch_size=size), validation=data, max_grad_norm=1
        )
        outputs = model.encode(data) if name == "tokenizer" else model.predict(data)
        results.add(
            (bits_of(model), repr(history), model.evaluate(data), np.array(outputs).tobytes())
        )
    assert len(results) == 1


def test_the_tokenizer_reaches_the_svd_optimum(digits):
    model = fs.ContinuousTokenizer(64, 16)
    history = model.train(digits.embedding)
    optimum = (
        np.linalg.svd(digits.embedding, compute_uv=False)[16:] ** 2
    ).sum() / digits.embedding.size
    assert len(history.loss) == 100 and optimum < model.evaluate(digits).mse < 1.02 * optimum


def test_the_router_learns_the_digits(digits):
    train, test = digits.split(0.2)
    model = fs.Router()
    model.train(train)
    assert model.evaluate(test).accuracy > 0.94


def test_the_router_learns_from_good_outcomes():
    good = clustered()
    wrong = [{"a": "b", "b": "c", "c": "a"}[route] for route in good.route]
    bad = fs.ExampleSet.from_arrays(good.embedding, 0.05, wrong)
    model = fs.Router()
    history = model.train(fs.ExampleSet.concat([bad, bad, good, clustered(7, route=None)]))
    assert model.evaluate(good).accuracy > 0.98 and history.skipped == 7


@pytest.mark.parametrize(("scale", "shift"), [(0.2, 0), (300, 5000), (1e-5, 0)])
def test_the_scorer_recovers_the_best_route_from_a_random_log(scale, shift):
    x, chosen = normal(4000, 8), np.random.default_rng(0).integers(3, size=4000)
    rewards = x @ normal(8, 3, seed=1) / 3
    observed = shift + scale * (rewards[np.arange(4000), chosen] + 0.1 * normal(4000, seed=2))
    data = fs.ExampleSet.from_arrays(x, route=np.array(list("abc"))[chosen], reward=observed)
    model = fs.Scorer()
    model.train(data)
    earned = rewards[np.arange(4000), list(map("abc".index, model.best_route(x)))].mean()
    best, logged = rewards.max(1).mean(), rewards.mean()
    assert earned - logged > 0.99 * (best - logged)
    assert model.evaluate(data).mse < 1.2 * (0.1 * scale) ** 2


@pytest.mark.parametrize("kind", [fs.Router, fs.Scorer])
def test_activations_as_features(kind):
    plain = uneven(60, 5)
    data = fs.ExampleSet.from_arrays(
        normal(60, 2), plain.quality, plain.route, plain.weight, activations=plain.embedding
    )
    ours, expected = kind(features="activations"), kind()
    assert ours.train(data) == expected.train(plain)
    assert np.array_equal(ours.predict(data), expected.predict(plain.embedding))


@pytest.mark.parametrize("kind", [fs.Router, fs.Scorer])
def test_a_batch_that_weighs_nothing_changes_nothing(kind):
    data = uneven(8, 5)
    # Doubling the rows halves the mean weight exactly, and with no eps AdamW does not see scale.
    nothing = fs.ExampleSet.from_arrays(normal(8, 5), route=data.route[0], weight=0)
    options = {
        "config": fs.TrainingConfig(eps=0),
        "batching": fs.BatchConfig(batch_size=4, shuffle=False, epochs=3),
    }
    padded, plain = kind(), kind()
    assert padded.train(fs.ExampleSet.concat([data, nothing]), **options) == plain.train(
        data, **options
    )
    assert bits_of(padded) == bits_of(plain)


@pytest.mark.parametrize("sampling", ["uniform", "weighted"])
def test_a_weight_is_applied_once(sampling):
    data = fs.ExampleSet.from_arrays(
        np.zeros((1000, 1)), route=["a", "b"] * 500, weight=[3, 1] * 500
    )
    model = fs.Router()
    model.train(
        data, fs.TrainingConfig(batch_size=1, num_epochs=20, learning_rate=2e-4), sampling=sampling
    )
    assert model.predict_proba([0])[0] == pytest.approx(0.75, abs=0.02)
