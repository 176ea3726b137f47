"""Routing between a weak and a strong model, beside scikit-learn: how well, and how fast.

python -m benchmarks.routing OUTCOMES.npz

The file holds `embedding` (rows, width) and `reward` (rows, 2), of 0 or 1, for the weak model and
then the strong one. The last 30% of its rows are the test set.
"""

import argparse
import functools
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegressionCV, RidgeCV

import ferrostep as fs

from .harness import Bench

ALPHAS = np.logspace(-2, 3, 6)
BUDGETS = (0.25, 0.5, 0.75)


def _logs(x: Any, y: Any) -> fs.ExampleSet:
    return fs.ExampleSet.from_outcomes(x, {"weak": y[:, 0], "strong": y[:, 1]})


def _scorer(*days: fs.ExampleSet) -> fs.Scorer:
    model = fs.Scorer()
    for day in days:
        model.train(day, progress=False)
    return model


def _logistic(x: Any, y: Any) -> list[Any]:
    options = {"l1_ratios": (0,), "scoring": "neg_log_loss", "use_legacy_attributes": False}
    return [LogisticRegressionCV(Cs=1 / ALPHAS, **options).fit(x, wins) for wins in y.T]


def _print_row(name: str, predicted: Any, real: Any) -> None:
    """The error, and the mean reward when the strong model gets the prompts where it gains most."""
    order = np.argsort(predicted[:, 0] - predicted[:, 1], kind="stable")
    gains = np.cumsum((real[:, 1] - real[:, 0])[order]) / len(real) + real[:, 0].mean()
    rewards = " | ".join(f"{gains[int(share * len(real)) - 1]:.3f}" for share in BUDGETS)
    print(f"| {name} | {((predicted - real) ** 2).mean():.4f} | {rewards} |")


def _quality(x: Any, y: Any, test_x: Any, test_y: Any) -> None:
    def ours(model: fs.Scorer) -> Any:
        return np.c_[model.predict(test_x, "weak"), model.predict(test_x, "strong")]

    shares = " | ".join(f"Reward, {share:.0%} strong" for share in BUDGETS)
    print(f"\n### Quality\n\n| Model | Squared error | {shares} |\n|---|---|---|---|---|")
    for rows in (300, 500, 3000):
        predictions = {
            "ferrostep": ours(_scorer(_logs(x[:rows], y[:rows]))),
            "RidgeCV": RidgeCV(ALPHAS).fit(x[:rows], y[:rows]).predict(test_x),
            "logistic regression": np.transpose(
                [model.predict_proba(test_x)[:, 1] for model in _logistic(x[:rows], y[:rows])]
            ),
        }
        for name, predicted in predictions.items():
            _print_row(f"{name}, {rows:,} prompts", predicted, test_y)
    first, rest = _logs(x[:3000], y[:3000]), _logs(x[3000:], y[3000:])
    _print_row("ferrostep, then `train` on the rest", ours(_scorer(first, rest)), test_y)
    model = _scorer(first)
    for example in rest:
        model.update(example)
    _print_row("ferrostep, then `update` on each of the rest", ours(model), test_y)
    _print_row("each route's mean, routing at random", np.resize(y.mean(0), test_y.shape), test_y)
    _print_row("the oracle", test_y, test_y)


def _speed(bench: Bench, x: Any, y: Any) -> None:
    bench.heading("Fitting")
    for rows in (300, 500, 3000):
        peers = {
            "RidgeCV": functools.partial(RidgeCV(ALPHAS).fit, x[:rows], y[:rows]),
            "logistic regression": functools.partial(_logistic, x[:rows], y[:rows]),
        }
        ours = functools.partial(_scorer, _logs(x[:rows], y[:rows]))
        bench.compare(f"default scorer, {rows:,} prompts", ours, peers, rounds=3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outcomes")
    with np.load(parser.parse_args().outcomes) as saved:
        embedding, reward = saved["embedding"], saved["reward"]
    split = len(embedding) * 7 // 10
    _quality(embedding[:split], reward[:split], embedding[split:], reward[split:])
    _speed(Bench(), embedding[:split], reward[:split])
