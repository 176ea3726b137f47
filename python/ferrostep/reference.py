"""AdamW in plain float64 NumPy: the specification, and a check for any other implementation.

`step` is the rule; `adam_step`, `sparse_adam_step` and `lazy_step` are its relatives. `check` runs
your optimizer beside a rule, and `compare` judges a run that you already have.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ._config import resolve
from ._core import TrainingConfig

__all__ = [
    "Comparison",
    "Mismatch",
    "adam_step",
    "check",
    "compare",
    "default_tolerance",
    "errors",
    "lazy_step",
    "probe",
    "sparse_adam_step",
    "step",
    "trajectory",
]

Array: TypeAlias = NDArray[Any]
State: TypeAlias = tuple[Array, Array, Array]
Rule: TypeAlias = Callable[[State, Array, float, TrainingConfig], State]
RuleName: TypeAlias = Literal["adamw", "adam", "sparse_adam"]
Implementation: TypeAlias = Callable[[Array, Array, TrainingConfig], Iterable[ArrayLike]]

_PROBE_STEPS = 200
# With TrainingConfig's defaults, the decay of one step would be lost in float32's rounding.
_REVEALING = TrainingConfig(learning_rate=0.01, weight_decay=0.1)
# Each differs from the value above, and from every library's default.
_UNUSUAL: dict[str, Any] = {
    "learning_rate": 0.004,
    "weight_decay": 0.3,
    "beta1": 0.75,
    "beta2": 0.98,
    "eps": 1e-4,
}


def step(state: State, grad: Array, t: float, config: TrainingConfig) -> State:
    """The parameter and its two moments after update number `t`, counted from 1.

    Example:
        >>> import numpy as np, ferrostep as fs
        >>> from ferrostep import reference
        >>> state, config = (np.ones(1), np.zeros(1), np.zeros(1)), fs.TrainingConfig()
        >>> param, m, v = reference.step(state, np.ones(1), 1, config)
        >>> param.round(6).tolist()
        [0.999]
    """
    param, m, v = state
    m = config.beta1 * m + (1 - config.beta1) * grad
    v = config.beta2 * v + (1 - config.beta2) * grad**2
    m_hat = m / (1 - config.beta1**t)
    v_hat = v / (1 - config.beta2**t)
    param = param * (1 - config.learning_rate * config.weight_decay)
    return param - config.learning_rate * m_hat / (np.sqrt(v_hat) + config.eps), m, v


def adam_step(state: State, grad: Array, t: float, config: TrainingConfig) -> State:
    """Adam with L2 decay, as in `torch.optim.Adam`: the decay is added to the gradient."""
    return step(state, grad + config.weight_decay * state[0], t, config.replace(weight_decay=0))


def sparse_adam_step(state: State, grad: Array, t: float, config: TrainingConfig) -> State:
    """`torch.optim.SparseAdam` on a named row: no decay, and eps before the bias correction."""
    return _eps_before_correction(state, grad, t, config.replace(weight_decay=0))


def lazy_step(
    state: State,
    index: ArrayLike,
    values: ArrayLike,
    t: float,
    config: TrainingConfig,
    rule: Rule = step,
) -> State:
    """`rule` on the rows that `index` names, with their `values` added up. Other rows stay."""
    grad, rows = np.zeros_like(state[0]), np.unique(np.asarray(index, np.int64))
    np.add.at(grad, np.asarray(index, np.int64), values)
    param, m, v = (part.copy() for part in state)
    param[rows], m[rows], v[rows] = rule((param[rows], m[rows], v[rows]), grad[rows], t, config)
    return param, m, v


_RULES: dict[str, tuple[str, Rule]] = {
    "adamw": ("AdamW", step),
    "adam": ("Adam", adam_step),
    "sparse_adam": ("SparseAdam", sparse_adam_step),
}


def _named(rule: RuleName) -> tuple[str, Rule]:
    if rule not in _RULES:
        raise ValueError(f"rule must be one of {list(_RULES)}, got {rule!r}")
    return _RULES[rule]


def _follow(rule: Rule, start: ArrayLike, grads: Array, config: TrainingConfig) -> Iterator[Array]:
    param = np.asarray(start, np.float64)
    state = (param, np.zeros_like(param), np.zeros_like(param))
    for t, grad in enumerate(grads, 1):
        state = rule(state, grad, t, config)
        yield state[0]


def trajectory(
    start: ArrayLike,
    grads: ArrayLike,
    config: TrainingConfig | None = None,
    *,
    rule: RuleName = "adamw",
) -> Array:
    """The parameter after each step, in float64. `grads[i]` is the gradient of step i + 1."""
    grads = np.asarray(grads, np.float64)
    if grads.ndim == 0 or grads.shape[1:] != np.shape(start) or grads.size == 0:
        raise ValueError(
            f"grads must hold one or more gradients of start's shape, {np.shape(start)}, "
            f"and not be empty, but its shape is {grads.shape}"
        )
    config = resolve(TrainingConfig, "config", config)
    return np.array(list(_follow(_named(rule)[1], start, grads, config)))


def _eps_inside_root(state: State, grad: Array, t: float, config: TrainingConfig) -> State:
    right, m, v = step(state, grad, t, config)
    v_hat = v / (1 - config.beta2**t)
    excess = 1 / np.sqrt(v_hat + config.eps) - 1 / (np.sqrt(v_hat) + config.eps)
    return right - config.learning_rate * m / (1 - config.beta1**t) * excess, m, v


def _eps_before_correction(state: State, grad: Array, t: float, config: TrainingConfig) -> State:
    return step(state, grad, t, config.replace(eps=config.eps / math.sqrt(1 - config.beta2**t)))


def _unscaled_decay(state: State, grad: Array, t: float, config: TrainingConfig) -> State:
    param, m, v = step(state, grad, t, config.replace(weight_decay=0))
    return param - config.weight_decay * state[0], m, v


def _counting(count: Callable[[float], float]) -> Rule:
    return lambda state, grad, t, config: step(state, grad, count(t), config)


_USUAL_CAUSES: dict[str, Rule] = {
    "no weight decay": lambda s, g, t, config: step(s, g, t, config.replace(weight_decay=0)),
    "coupled decay: it is added to the gradient, as in Adam with L2": adam_step,
    "decoupled decay, as in AdamW": step,
    "decay that is not multiplied by the learning rate": _unscaled_decay,
    "eps inside the root": _eps_inside_root,
    "eps added before the second moment's bias correction": _eps_before_correction,
    "no bias correction": _counting(lambda t: math.inf),
    "a step count off by one: it starts at 2": _counting(lambda t: t + 1),
    "a step count off by one: it starts at 0": _counting(lambda t: t - 1),
}


@dataclass(frozen=True)
class Mismatch:
    """The first value out of tolerance. `step` counts from 1; `cause` is a usual one that fits."""

    step: int
    element: tuple[int, ...]
    expected: float
    found: float
    cause: str | None

    def __str__(self) -> str:
        cause = f"The whole run fits {self.cause}" if self.cause else "No usual cause fits"
        return (
            f"step {self.step}, element {list(self.element)}: "
            f"expected {self.expected!r}, found {self.found!r}. {cause}."
        )


@dataclass(frozen=True)
class Comparison:
    """A run's largest error, as `errors` measures it, and its first mismatch if it has one."""

    largest_error: float
    tolerance: float
    mismatch: Mismatch | None


def errors(found: Array, expected: Array, steps: ArrayLike, learning_rate: float) -> Array:
    """`|found - expected| / (|expected| + step * learning_rate)`, where row i is after `steps[i]`.

    The second term is about how far a value can have moved, so that one passing through zero is
    not held to more digits than it had. NaN on one side only is an infinite error.
    """
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    reach = np.reshape(steps, (-1,) + (1,) * (expected.ndim - 1)) * learning_rate
    with np.errstate(all="ignore"):
        relative = np.abs(found - expected) / (np.abs(expected) + reach)
    is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    return np.where(is_same, 0.0, np.where(np.isnan(relative), np.inf, relative))


def default_tolerance(dtype: DTypeLike, steps: int = _PROBE_STEPS) -> float:
    """One machine epsilon for each step, and at least 200 of them.

    A short run needs the floor because 1 - beta2**t cancels most of its digits at first.
    """
    kind = np.dtype(dtype)
    if kind not in (np.float32, np.float64):
        raise TypeError(f"there is no default tolerance for {kind}; give `tolerance`")
    return max(steps, _PROBE_STEPS) * float(np.finfo(kind.name).eps)


def compare(
    found: ArrayLike,
    start: ArrayLike,
    grads: ArrayLike,
    config: TrainingConfig | None = None,
    *,
    rule: RuleName = "adamw",
    tolerance: float | None = None,
) -> Comparison:
    """Judge `found`, a parameter's values after each step, against `trajectory`.

    The default tolerance follows `found`'s dtype and the number of steps.
    """
    config = resolve(TrainingConfig, "config", config)
    path, expected = np.asarray(found), trajectory(start, grads, config, rule=rule)
    if path.shape != expected.shape:
        raise ValueError(
            f"expected the parameter after each step, shape {expected.shape}, not {path.shape}"
        )
    limit = default_tolerance(path.dtype, len(path)) if tolerance is None else tolerance
    if not limit >= 0:
        raise ValueError(f"tolerance must be at least 0, got {limit}")
    steps = np.arange(1, len(path) + 1)
    error = errors(path, expected, steps, config.learning_rate)
    if error.max() <= limit:
        return Comparison(float(error.max()), limit, None)

    def fits(flaw: Rule) -> bool:
        with np.errstate(all="ignore"):
            flawed = np.array(list(_follow(flaw, start, np.asarray(grads, np.float64), config)))
        return bool(errors(path, flawed, steps, config.learning_rate).max() <= limit)

    first = tuple(map(int, np.unravel_index(np.argmax(error > limit), error.shape)))
    cause = next((name for name, flaw in _USUAL_CAUSES.items() if fits(flaw)), None)
    mismatch = Mismatch(first[0] + 1, first[1:], float(expected[first]), float(path[first]), cause)
    return Comparison(float(error.max()), limit, mismatch)


def probe(
    dtype: DTypeLike = np.float32, *, size: int = 83, steps: int = _PROBE_STEPS, seed: int = 0
) -> tuple[Array, Array]:
    """A start and gradients that tell AdamW from its near relatives.

    The gradients' scales run from below the usual eps up to 1,000, and a tenth of them are zero.
    Every value is exact in float32.
    """
    random = np.random.default_rng(seed)
    start = random.standard_normal(size) * random.choice([0, 0.01, 1, 30], size)
    drift = random.choice([-1, 0, 1], size)
    grads = (random.standard_normal((steps, size)) + drift) * np.logspace(-10, 3, size)
    grads[random.random(grads.shape) < 0.1] = 0
    return start.astype(np.float32).astype(dtype), grads.astype(np.float32).astype(dtype)


def check(
    implementation: Implementation,
    config: TrainingConfig | None = None,
    *,
    rule: RuleName = "adamw",
    dtype: DTypeLike = np.float32,
    tolerance: float | None = None,
) -> Comparison:
    """Run an optimizer on `probe(dtype)`, and raise `AssertionError` if it strays from the rule.

    The error names the first value that differs, a usual cause if one fits, and any setting that
    the implementation ignores.

    Args:
        implementation: Called as `implementation(param, grads, config)`. It yields the parameter
            after each of `grads`, and may update `param` in place.
        config: The one choice of settings to try. By default there are two runs, which differ in
            every setting.
        rule: "adamw", "adam" for Adam with L2 decay, or "sparse_adam".
        dtype: The type of `param` and `grads`.
        tolerance: The largest allowed of `errors`; by default, `default_tolerance(dtype)`.

    Example:
        >>> import ferrostep as fs
        >>> from ferrostep import reference
        >>> def mine(param, grads, config):
        ...     optimizer = fs.AdamW(param, config)
        ...     for grad in grads:
        ...         optimizer.step(grad)
        ...         yield param
        >>> reference.check(mine).mismatch is None
        True
    """
    configs = [_REVEALING, _REVEALING.replace(**_UNUSUAL)]
    configs = configs if config is None else [resolve(TrainingConfig, "config", config)]
    tolerance = default_tolerance(dtype) if tolerance is None else tolerance
    start, grads = probe(dtype)

    def run(config: TrainingConfig) -> Array:
        path = implementation(start.copy(), grads.copy(), config)
        return np.array([np.asarray(now).copy() for now in path])

    def is_ignored(name: str, config: TrainingConfig, found: Array) -> bool:
        is_unusual = getattr(config, name) == _UNUSUAL[name]
        other = config.replace(
            **{name: getattr(_REVEALING, name) if is_unusual else _UNUSUAL[name]}
        )
        one, two = (trajectory(start, grads, each, rule=rule) for each in (config, other))
        return not np.array_equal(one, two) and np.array_equal(run(other), found, equal_nan=True)

    comparisons = []
    for each in configs:
        found = run(each)
        comparisons.append(compare(found, start, grads, each, rule=rule, tolerance=tolerance))
        if mismatch := comparisons[-1].mismatch:
            ignored = [name for name in _UNUSUAL if is_ignored(name, each, found)]
            hint = f" It ignores {' and '.join(ignored)}." if ignored else ""
            raise AssertionError(f"this differs from {_named(rule)[0]} at {mismatch}{hint}")
    return max(comparisons, key=lambda comparison: comparison.largest_error)
