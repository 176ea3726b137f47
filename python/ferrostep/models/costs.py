"""What routing by predicted reward minus cost earns, and what it costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arrays import Floats, as_float32
from .._files import StrPath
from .plots import saved_axes

Doubles: TypeAlias = NDArray[np.float64]
Costs: TypeAlias = Mapping[str, float] | Mapping[int, float]
Outcomes: TypeAlias = Mapping[str, ArrayLike] | Mapping[int, ArrayLike]

_POINTS = 100


@dataclass(frozen=True, eq=False)
class CostCurve:
    """The mean cost and mean real reward of `Scorer.best_route`, as a factor on the costs grows.

    Attributes:
        factor: Rising from 0, where cost is ignored, to where only the cheapest routes are used.
            It includes 1.
        cost: The mean cost of the chosen routes at each factor, in the costs' own units.
        reward: Their mean real reward.
        costs: Each route's cost.
        oracle: The `(cost, reward)` curve of a router that knew every outcome beforehand.
        random: That of the best routing that ignores the input, and picks routes at random.
        skipped: How many rows were left out because a route was not tried on them.
    """

    factor: Doubles
    cost: Doubles
    reward: Doubles
    costs: dict[str, float]
    oracle: tuple[Doubles, Doubles] = field(repr=False)
    random: tuple[Doubles, Doubles] = field(repr=False)
    skipped: int

    def costs_for(self, budget: float) -> dict[str, float]:
        """The costs to give `best_route` so that its mean cost is at most `budget`.

        They are the real costs times the lowest factor that keeps within it.
        """
        # A mean of equal costs can round to just above that cost.
        (within,) = np.nonzero(self.cost <= budget + 1e-12 * abs(budget))
        if not within.size:
            raise ValueError(f"the budget is {budget}, but the lowest cost is {self.cost[-1]:g}")
        factor = float(self.factor[within[0]])
        return {route: factor * cost for route, cost in self.costs.items()}

    def plot(self, path: StrPath) -> None:
        """Draw reward against cost, beside random routing and the oracle. Needs `plot`."""
        with saved_axes(path) as axes:
            axes.plot(self.cost, self.reward, label="scorer")
            axes.plot(*self.random, "o--", color="grey", label="random routing")
            axes.plot(*self.oracle, ":", color="green", label="oracle")
            axes.set(xlabel="mean cost", ylabel="mean reward")


def named(name: str, by_route: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    """The items, with routes that are whole numbers spelt as examples spell them."""
    if not hasattr(by_route, "items"):
        raise TypeError(f"{name} must be a dict by route, not {type(by_route).__name__}")
    return [(str(route), value) for route, value in by_route.items()]


def sweep(
    routes: Sequence[str], predicted: Floats, outcomes: Outcomes, costs: Sequence[float]
) -> CostCurve:
    """The curve of a scorer that has made these predictions, a column for each route."""
    prices = np.array(costs)
    if not np.isfinite(prices).all():
        raise ValueError("a cost curve needs every cost to be finite")
    real = _outcome_matrix(routes, outcomes, len(predicted))
    is_whole = ~np.isnan(real).any(axis=1)
    if not is_whole.any():
        raise ValueError("a cost curve needs rows on which every route was tried, and none is")
    real, expected = real[is_whole], predicted[is_whole].astype(np.float64)
    means = real.mean(axis=0, keepdims=True)
    factor = np.union1d(_factors(expected, prices), [1.0])
    return CostCurve(
        factor,
        *_means(expected, real, prices, factor),
        costs=dict(zip(routes, costs, strict=True)),
        oracle=_means(real, real, prices, _factors(real, prices)),
        random=_means(means, means, prices, _factors(means, prices)),
        skipped=len(predicted) - len(real),
    )


def _outcome_matrix(routes: Sequence[str], outcomes: Outcomes, rows: int) -> Doubles:
    given = dict(named("outcomes", outcomes))
    matrix = np.empty((rows, len(routes)))
    for at, route in enumerate(routes):
        if route not in given:
            raise ValueError(f"outcomes has no rewards for route {route!r}")
        name = f"outcomes[{route!r}]"
        rewards = as_float32(name, given[route])
        if rewards.shape != (rows,):
            raise ValueError(f"{name} has shape {rewards.shape}, but x has {rows} rows")
        if np.isinf(rewards).any():
            raise ValueError(f"{name} holds an infinite reward")
        matrix[:, at] = rewards
    return matrix


def _factors(expected: Doubles, prices: Doubles) -> Doubles:
    """Factors between those at which rows change route, with equally many changes between each."""
    chosen, changes = expected.argmax(axis=1), []
    while len(expected):
        saving = prices[chosen, None] - prices
        loss = np.take_along_axis(expected, chosen[:, None], axis=1) - expected
        worth = np.divide(loss, saving, out=np.full_like(loss, np.inf), where=saving > 0)
        goes_on = np.isfinite(worth).any(axis=1)
        changes.append(worth[goes_on].min(axis=1))
        expected, chosen = expected[goes_on], worth[goes_on].argmin(axis=1)
    points = np.unique(np.concatenate([[0.0], *changes]))
    between = np.append((points[:-1] + points[1:]) / 2, 2 * points[-1] or 1.0)
    picks = np.linspace(0, len(between) - 1, _POINTS).round().astype(int)
    return np.union1d([0.0], between[picks])


def _means(
    expected: Doubles, real: Doubles, prices: Doubles, factors: Doubles
) -> tuple[Doubles, Doubles]:
    """The mean price and real reward at each factor, of routes chosen as `best_route` does."""
    cost, reward, rows = np.empty_like(factors), np.empty_like(factors), np.arange(len(real))
    for at, factor in enumerate(factors):
        chosen = (expected - factor * prices).argmax(axis=1)
        cost[at], reward[at] = prices[chosen].mean(), real[rows, chosen].mean()
    return cost, reward
