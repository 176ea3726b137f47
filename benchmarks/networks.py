"""Whole fits beside scikit-learn's and JAX's, and whole iterations beside torch's."""

import csv
import functools
import itertools
import json
import subprocess
import sys
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import optax
import pandas as pd
import torch
from sklearn import datasets, neural_network
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import scale

import ferrostep as fs
import ferrostep.sklearn
import ferrostep.torch

from .harness import Bench, Call

MODULES = (ferrostep.sklearn, neural_network)
# Widths and batch size.
STEPS = [
    ((8, 100, 2), 200),
    ((64, 100, 10), 200),
    ((54, 256, 128, 7), 200),
    ((54, 256, 128, 7), 32),
    ((784, 100, 100, 10), 200),
    ((784, 100, 100, 10), 32),
    ((384, 256, 77), 200),
    ((384, 256, 77), 32),
]
ITERATIONS = [
    ((64, 100, 10), 200),
    ((30, 64, 64, 2), 32),
    ((384, 256, 77), 32),
    ((384, 256, 77), 200),
    ((512, 512, 512, 10), 256),
    ((1024, 3072, 3072, 3072, 1024), 16),
    ((123, 345, 67, 5), 77),
    ((1000, 3000, 3000, 10), 64),
]
PEAK = """
import json, sys, warnings, numpy as np, scipy.sparse, sklearn.neural_network, ferrostep.sklearn
warnings.simplefilter("ignore")
module, rows, width, density = json.loads(sys.argv[1])
sparse = lambda: scipy.sparse.random(rows, width, density, "csr", rng=0)
x = np.ones((rows, width)) if density == 1 else sparse()
def kilobytes(name):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if name in line)
open("/proc/self/clear_refs", "w").write("5")
before = kilobytes("VmRSS")
sys.modules[module].MLPClassifier(max_iter=1).fit(x, np.arange(rows) % 10)
print(kilobytes("VmHWM") - before)
"""


def _label(widths: tuple[int, ...]) -> str:
    return "-".join(map(str, widths))


def _table(rows: int, width: int, classes: int) -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, width))
    return x, (x @ random.normal(size=(width, classes))).argmax(axis=1)


def _both(
    bench: Bench, case: str, program: Any, kind: str = "MLPClassifier", **settings: Any
) -> None:
    """`program(model)` gives the call to time."""
    if bench.wants(case):
        ours, theirs = (program(getattr(it, kind)(random_state=0, **settings)) for it in MODULES)
        bench.compare(case, ours, {"scikit-learn": theirs}, rounds=3)


def _fit(bench: Bench, case: str, x: Any, y: Any, **settings: Any) -> None:
    _both(bench, f"fit, {case}", lambda model: functools.partial(model.fit, x, y), **settings)


def _fits(bench: Bench) -> None:
    x, y = datasets.load_digits(return_X_y=True)
    _fit(bench, "digits", scale(x), y)
    _fit(bench, "digits, early stopping", scale(x), y, early_stopping=True)
    _fit(bench, "100 rows of the digits", scale(x)[:100], y[:100])
    for name in ("breast_cancer", "wine", "diabetes"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        kind = "MLPRegressor" if name == "diabetes" else "MLPClassifier"
        _fit(bench, name, scale(x), y, kind=kind)
    # Long fits are cut short alike on both sides.
    tables = {
        _label(w): (*_table(12_000, w[0], w[-1]), w[1:-1]) for w in [STEPS[2][0], STEPS[4][0]]
    }
    if bench.banking77:
        data = fs.ExampleSet.read(bench.banking77)
        tables["Banking77"] = np.float64(data.embedding), np.array(data.route), (256,)
    for name, (x, y, hidden) in tables.items():
        for dtype in ("float64", "float32"):
            _fit(
                bench,
                f"{name}, {dtype}",
                x.astype(dtype),
                y,
                hidden_layer_sizes=hidden,
                max_iter=15,
            )
    if bench.csv:
        with open(bench.csv, newline="", encoding="utf-8") as file:
            texts, names = zip(
                *((r["text"], r["category"]) for r in csv.DictReader(file)), strict=True
            )
        words = TfidfVectorizer(ngram_range=(1, 2)).fit_transform(texts)
        _fit(bench, "TF-IDF of Banking77", words, names, max_iter=3)
    for widths, size, activation in [
        ((37, 300, 3), 77, "tanh"),
        ((200, 50, 50, 50, 20), 16, "logistic"),
        ((100, 700, 400, 5), 2000, "relu"),
        ((5, 10, 2), 200, "relu"),
    ]:
        settings = {
            "hidden_layer_sizes": widths[1:-1],
            "batch_size": size,
            "activation": activation,
        }
        case = f"{_label(widths)}, batch {size}, {activation}"
        _fit(bench, case, *_table(8000, widths[0], widths[-1]), max_iter=8, **settings)
    x, y = _table(200_000, 54, 7)
    _fit(bench, "a frame of 200,000 x 54", pd.DataFrame(np.asfortranarray(x)), y, max_iter=3)


def _other_calls(bench: Bench) -> None:
    for widths, rows in itertools.product([(64, 100, 10), (784, 512, 10)], [1, 100, 20_000]):
        x, y = _table(20_000, widths[0], widths[-1])

        def started(model: Any, x: Any = x, y: Any = y) -> Any:
            return model.partial_fit(x[:99], y[:99], classes=range(10))

        for name, arguments in [("partial_fit", (x[:rows], y[:rows])), ("predict", (x[:rows],))]:
            _both(
                bench,
                f"{name}, {_label(widths)}, {rows:,} rows",
                lambda model, n=name, a=arguments: functools.partial(
                    getattr(started(model), n), *a
                ),
                hidden_layer_sizes=widths[1:-1],
            )


def _searches(bench: Bench) -> None:
    x, y = _table(5000, 64, 10)
    model, grid = ferrostep.sklearn.MLPClassifier(max_iter=100, tol=0), {"alpha": [0, 1e-3, 0.1, 1]}

    def search(backend: str, jobs: int) -> None:
        with joblib.parallel_config(backend):
            GridSearchCV(model, grid, cv=3, n_jobs=jobs).fit(x, y)

    for backend in ("threading", "loky"):
        two, one = (functools.partial(search, backend, jobs) for jobs in (2, 1))
        bench.compare(f"grid search, two jobs, {backend}", two, {"one job": one}, rounds=3)


def _peaks(bench: Bench) -> None:
    for shape in [(200_000, 100, 1), (2000, 5000, 1), (10_000, 30_000, 0.001)]:
        if bench.wants("peak memory"):
            commands = [
                [sys.executable, "-c", PEAK, json.dumps([it.__name__, *shape])] for it in MODULES
            ]
            ours, theirs = (int(subprocess.check_output(command)) / 1000 for command in commands)
            print(
                f"| peak memory over x, {shape} | {ours:.0f} MB | {theirs:.0f} MB | |", flush=True
            )


def _jax_epochs(x: Any, y: Any, widths: tuple[int, ...], size: int, epochs: int) -> Call:
    random, optimizer = np.random.default_rng(0), optax.adam(1e-3)
    params = [
        (jnp.array(random.normal(size=pair) / pair[0] ** 0.5), jnp.zeros(pair[1]))
        for pair in itertools.pairwise(widths)
    ]

    def loss(params: Any, x: Any, y: Any) -> Any:
        for at, (weights, bias) in enumerate(params):
            x = (jax.nn.relu(x) if at else x) @ weights + bias
        return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()

    @jax.jit
    def run(params: Any, x: Any, y: Any, order: Any) -> Any:
        def step(carry: Any, rows: Any) -> Any:
            value, grads = jax.value_and_grad(loss)(carry[0], x[rows], y[rows])
            updates, state = optimizer.update(grads, carry[1])
            return (optax.apply_updates(carry[0], updates), state), value

        return jax.lax.scan(step, (params, optimizer.init(params)), order)

    def order() -> Any:
        return np.reshape([random.permutation(len(x)) for _ in range(epochs)], (-1, size))

    data = jnp.array(x, jnp.float32), jnp.array(y)
    return lambda: jax.block_until_ready(run(params, *data, order()))


def _step(bench: Bench, widths: tuple[int, ...], size: int) -> None:
    if bench.wants(case := f"step, {_label(widths)}, batch {size}"):
        (x, y), epochs = (
            _table(6400, widths[0], widths[-1]),
            30 if len(widths) == 3 and widths[0] < 99 else 8,
        )
        model = ferrostep.sklearn.MLPClassifier(
            widths[1:-1], batch_size=size, max_iter=epochs, tol=0
        )
        peers = {"JAX": _jax_epochs(x, y, widths, size, epochs)}
        bench.compare(case, lambda: model.fit(x, y), peers, per=epochs * len(x) // size, rounds=3)


def _iteration(bench: Bench, widths: tuple[int, ...], size: int) -> None:
    if not bench.wants(case := f"iteration, {_label(widths)}, batch {size}"):
        return
    x, y = torch.randn(8, size, widths[0]), torch.randint(widths[-1], (8, size))
    criterion = torch.nn.CrossEntropyLoss()

    def program(name: str) -> Call:
        torch.manual_seed(0)
        layers = ([torch.nn.Linear(*pair), torch.nn.ReLU()] for pair in itertools.pairwise(widths))
        model = torch.nn.Sequential(*itertools.chain(*layers))[:-1]
        batches = itertools.cycle(zip(x, y, strict=True))
        # At this rate no gradient fades into subnormal numbers, which would slow torch.
        if name == "ferrostep":
            optimizer = ferrostep.torch.AdamW(model.parameters(), lr=1e-7)
            backward = ferrostep.torch.Backprop(model, criterion)
        else:
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-7, fused=True)

            def loss(x: Any, y: Any) -> Any:
                return criterion(model(x), y)

            forward = torch.compile(loss, dynamic=False) if name == "compiled torch" else loss

            def backward(x: Any, y: Any) -> None:
                forward(x, y).backward()

        def iterate() -> None:
            optimizer.zero_grad()
            backward(*next(batches))
            optimizer.step()

        return iterate

    torch.compiler.reset()
    peers = {name: program(name) for name in ("eager torch", "compiled torch")}
    bench.compare(case, program("ferrostep"), peers, rounds=5)


def run(bench: Bench) -> None:
    warnings.simplefilter("ignore")
    bench.heading("scikit-learn's MLP")
    for cases in (_fits, _other_calls, _searches, _peaks):
        cases(bench)
    bench.heading("A fit's time for each step")
    for shape in STEPS:
        _step(bench, *shape)
    bench.heading("A whole iteration in torch")
    for shape in ITERATIONS:
        _iteration(bench, *shape)
