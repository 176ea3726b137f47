"""Routing by predicted reward minus cost."""

import numpy as np
import pytest

import ferrostep as fs

from support import normal

X = normal(600, 5)
COSTS = {"large": 0.4, "medium": 0.1, "small": 0.0}
OUTCOMES = {
    route: (X @ normal(5, seed=at) + normal(600, seed=9 + at) > at - 1.5).astype(float)
    for at, route in enumerate(COSTS)
}


@pytest.fixture(scope="module")
def scorer():
    model = fs.Scorer()
    model.train(fs.ExampleSet.from_outcomes(X, OUTCOMES))
    return model


def test_the_best_route_pays_its_cost(scorer):
    expected = np.array(scorer.routes)[(scorer.predict(X) - list(COSTS.values())).argmax(1)]
    assert scorer.best_route(X, costs=COSTS) == expected.tolist() != scorer.best_route(X)
    assert scorer.best_route(X[0], dict(reversed(COSTS.items()))) == expected[0]
    assert scorer.best_route(X, dict.fromkeys(COSTS, 1e8)) == scorer.best_route(X)
    assert "large" not in scorer.best_route(X, COSTS | {"large": np.inf})


@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
def test_each_point_is_what_best_route_would_have_done(scorer, unit):
    costs = {route: unit * cost for route, cost in COSTS.items()}
    curve = scorer.cost_curve(X, OUTCOMES, costs)
    for factor, cost, reward in zip(curve.factor, curve.cost, curve.reward, strict=True):
        chosen = scorer.best_route(X, {route: factor * cost for route, cost in costs.items()})
        assert cost == pytest.approx(np.mean([costs[route] for route in chosen]))
        assert reward == pytest.approx(np.mean([OUTCOMES[r][at] for at, r in enumerate(chosen)]))
    assert curve.factor[0] == 0 and 1 in curve.factor and (np.diff(curve.factor) > 0).all()
    assert curve.cost[-1] == 0 and -0.03 * curve.cost[0] < np.diff(curve.cost).min()
    assert (np.diff(curve.cost) <= 0).all()


def test_the_scorer_lies_between_random_routing_and_the_oracle(scorer, tmp_path):
    curve = scorer.cost_curve(X, OUTCOMES, COSTS)
    low, high = (
        np.interp(curve.cost, cost[::-1], reward[::-1])
        for cost, reward in (curve.random, curve.oracle)
    )
    assert (low - 1e-9 <= curve.reward).all() and (curve.reward <= high + 1e-9).all()
    assert high[0] == pytest.approx(np.max(list(OUTCOMES.values()), axis=0).mean())
    assert low[-1] == pytest.approx(OUTCOMES["small"].mean())
    curve.plot(tmp_path / "curve.svg")
    drawn = (tmp_path / "curve.svg").read_text()
    assert all(label in drawn for label in ("scorer", "random routing", "oracle"))


@pytest.mark.parametrize("budget", [0, 0.05, 0.1])
def test_a_budget_is_kept_and_used(scorer, budget):
    costs = scorer.cost_curve(X, OUTCOMES, COSTS).costs_for(budget)
    spent = np.mean([COSTS[route] for route in scorer.best_route(X, costs)])
    assert budget - 0.01 < spent <= budget


def test_rows_with_an_untried_route_are_left_out(scorer):
    gaps = OUTCOMES | {"small": np.r_[np.full(100, np.nan), OUTCOMES["small"][100:]]}
    curve = scorer.cost_curve(fs.ExampleSet.from_arrays(X), gaps, COSTS)
    rest = scorer.cost_curve(X[100:], {route: y[100:] for route, y in OUTCOMES.items()}, COSTS)
    assert curve.skipped == 100 and curve.reward.tolist() == rest.reward.tolist()


def test_routes_that_are_numbers_and_costs_that_are_equal():
    outcomes, model = dict(enumerate(OUTCOMES.values())), fs.Scorer()
    model.train(fs.ExampleSet.from_outcomes(X, outcomes))
    curve = model.cost_curve(X, outcomes, dict.fromkeys(outcomes, np.float32(2)))
    assert set(curve.cost) == {2} and len(set(curve.reward)) == 1
    assert set(model.best_route(X, {0: 9, 1: 0, 2: 9})) == {"1"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.best_route(X, {"large": 1}), 'no cost for route "medium"'),
        (lambda model: model.best_route(X, COSTS | {"huge": 1}), '"huge"'),
        (lambda model: model.best_route(X, COSTS | {"large": np.nan}), "NaN"),
        (lambda model: model.best_route(X, COSTS | {"large": "1"}), "must be a number"),
        (lambda model: model.best_route(X, dict.fromkeys(COSTS, np.inf)), "every route"),
        (lambda model: model.best_route(X, [0, 1, 2]), "dict by route"),
        (lambda model: model.cost_curve(X, {"large": X[:, 0]}, COSTS), "no rewards for.*medium"),
        (lambda model: model.cost_curve(X[1:], OUTCOMES, COSTS), "599 rows"),
        (lambda model: model.cost_curve(X, OUTCOMES, COSTS | {"large": np.inf}), "finite"),
        (lambda model: model.cost_curve(X, OUTCOMES | {"large": [np.nan] * 600}, COSTS), "tried"),
        (lambda model: model.cost_curve(X, OUTCOMES, COSTS).costs_for(-1), "lowest cost is 0"),
    ],
)
def test_refusals(scorer, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(scorer)
