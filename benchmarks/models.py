"""Training and inference, beside the same loops in JAX, PyTorch and scikit-learn."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from sklearn.linear_model import LogisticRegression, RidgeCV, SGDClassifier, SGDRegressor

import ferrostep as fs

from .harness import Bench, Call, measure
from .inputs import make_examples
from .routing import ALPHAS

# Input width, code width, batch size, and steps in an epoch.
SHAPES = [
    (64, 16, 32, 2000),
    (384, 64, 32, 600),
    (768, 128, 256, 60),
    (1536, 256, 1024, 10),
    (300, 50, 100, 200),
    (80, 16, 32, 2000),
    (400, 56, 32, 600),
    (100, 20, 32, 2000),
    (520, 72, 32, 400),
]


def _jax_tokenizer(x: Any, embed_dim: int, size: int, epochs: int) -> Call:
    """Whole batches only, so a little less work than ours if the last is short."""
    start = fs.ContinuousTokenizer(x.shape[1], embed_dim)
    optimizer, random = optax.adamw(1e-3, weight_decay=1e-4), np.random.default_rng(0)
    params, data = (jnp.array(start.encoder), jnp.array(start.decoder)), jnp.array(x)

    @jax.jit
    def run(params: Any, data: Any, order: Any) -> Any:
        def step(carry: Any, rows: Any) -> Any:
            (params, state), batch = carry, data[rows]
            loss, grads = jax.value_and_grad(
                lambda p: jnp.mean((batch @ p[0] @ p[1] - batch) ** 2)
            )(params)
            updates, state = optimizer.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), loss

        return jax.lax.scan(step, (params, optimizer.init(params)), order)

    def order() -> Any:
        rows = [random.permutation(len(x))[: len(x) // size * size] for _ in range(epochs)]
        return np.reshape(rows, (-1, size))

    return lambda: jax.block_until_ready(run(params, data, order()))


def _torch_run(params: list[Any], loss: Any, rows: int, size: int, epochs: int) -> None:
    optimizer = torch.optim.AdamW(params, weight_decay=1e-4, fused=True)
    for _ in range(epochs):
        for index in torch.randperm(rows).split(size):
            optimizer.zero_grad()
            loss(index).backward()
            optimizer.step()


def _torch_tokenizer(x: Any, embed_dim: int, size: int, epochs: int) -> Call:
    start, data = fs.ContinuousTokenizer(x.shape[1], embed_dim), torch.tensor(x)

    def run() -> None:
        encoder, decoder = (
            torch.tensor(w, requires_grad=True) for w in (start.encoder, start.decoder)
        )

        def loss(index: Any) -> Any:
            batch = data.index_select(0, index)
            return torch.nn.functional.mse_loss(batch @ encoder @ decoder, batch)

        _torch_run([encoder, decoder], loss, len(x), size, epochs)

    return run


def _tokenizer(bench: Bench, width: int, embed_dim: int, size: int, steps: int) -> None:
    if not bench.wants(f"{width}, {embed_dim}, {size}"):
        return
    data = make_examples(size * steps, width)
    model, config = (
        fs.ContinuousTokenizer(width, embed_dim),
        fs.TrainingConfig(num_epochs=1, batch_size=size),
    )
    peers = {
        "JAX": _jax_tokenizer(data.embedding, embed_dim, size, 1),
        "PyTorch": _torch_tokenizer(data.embedding, embed_dim, size, 1),
    }
    bench.compare(
        f"{width}, {embed_dim}, {size}",
        lambda: model.train(data, config, progress=False),
        peers,
        per=steps,
    )


def _banking77(bench: Bench, data: fs.ExampleSet) -> None:
    x = np.array(data.embedding)
    labels = np.unique(np.array(data.route), return_inverse=True)[1]

    def tokenizer() -> None:
        fs.ContinuousTokenizer(data.width, 64).train(data, progress=False)

    peers = {"JAX": _jax_tokenizer(x, 64, 32, 100), "PyTorch": _torch_tokenizer(x, 64, 32, 100)}
    bench.compare("Banking77 tokenizer", tokenizer, peers, rounds=1)
    # About as accurate on the test set as the router. The default, C=1, is far less so.
    peers = {"scikit-learn": lambda: LogisticRegression(C=15).fit(x, labels)}
    bench.compare(
        "Banking77 router", lambda: fs.Router().train(data, progress=False), peers, rounds=3
    )


def _learning(bench: Bench) -> None:
    for rows, width in [(300, 384), (3000, 384), (30_000, 384), (2000, 1536), (100_000, 64)]:
        if bench.wants(case := f"default scorer, {rows:,} x {width}"):
            x = np.array(make_examples(rows, width).embedding)
            y = (x[:, :2] * width**0.5 > np.random.default_rng(1).normal(size=(rows, 2))) * 1.0
            data = fs.ExampleSet.from_outcomes(x, {"weak": y[:, 0], "strong": y[:, 1]})
            ridge = functools.partial(RidgeCV(ALPHAS).fit, x, y.astype(np.float32))
            ours = functools.partial(lambda data: fs.Scorer().train(data, progress=False), data)
            bench.compare(case, ours, {"RidgeCV": ridge}, rounds=3)
    for routes in (2, 77):
        _one_update(bench, make_examples(2000, 384, routes))


def _one_update(bench: Bench, data: fs.ExampleSet) -> None:
    scorer, router, regressor, classifier = (
        fs.Scorer(),
        fs.Router(),
        SGDRegressor(),
        SGDClassifier(),
    )
    x, reward, route = np.array(data.embedding), np.array(data.reward), np.array(data.route)
    scorer.update(data)
    router.update(data)
    classifier.partial_fit(x, route, classes=router.routes)
    examples = itertools.cycle(list(data))
    rows = itertools.cycle([slice(at, at + 1) for at in range(len(x))])
    count = len(router.routes)
    bench.compare(
        f"scorer update, one example, {count} routes",
        lambda: scorer.update(next(examples)),
        {"SGDRegressor": lambda: regressor.partial_fit(x[row := next(rows)], reward[row])},
        rounds=3,
    )
    bench.compare(
        f"router update, one example, {count} routes",
        lambda: router.update(next(examples)),
        {"SGDClassifier": lambda: classifier.partial_fit(x[row := next(rows)], route[row])},
        rounds=3,
    )


def _inference(bench: Bench, rows: int) -> None:
    data, once = make_examples(max(rows, 2000), 384), fs.TrainingConfig(num_epochs=1)
    tokenizer, router, scorer = fs.ContinuousTokenizer(384, 64), fs.Router(), fs.Scorer()
    router.train(data, once, progress=False)
    scorer.train(data, once, progress=False)
    x = np.array(data.embedding[:rows] if rows > 1 else data.embedding[0])
    codes, names = tokenizer.encode(x), np.array(router.routes, dtype=object)
    encoder, decoder, weights, bias = (
        tokenizer.encoder,
        tokenizer.decoder,
        router.weights,
        router.bias,
    )

    def softmax() -> Any:
        logits = x @ weights + bias
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    for name, ours, theirs in [
        ("encode", lambda: tokenizer.encode(x), lambda: x @ encoder),
        ("decode", lambda: tokenizer.decode(codes), lambda: codes @ decoder),
        (
            "router predict",
            lambda: router.predict(x),
            lambda: names[(x @ weights + bias).argmax(-1)],
        ),
        ("predict_proba", lambda: router.predict_proba(x), softmax),
        ("scorer predict", lambda: scorer.predict(x), lambda: x @ weights + bias),
    ]:
        bench.compare(f"{name}, {rows:,} row{'s' * (rows > 1)}", ours, {"NumPy": theirs}, rounds=5)


def run(bench: Bench) -> None:
    bench.heading("Tokenizer step (input, embed, batch)")
    for shape in SHAPES:
        _tokenizer(bench, *shape)
    if bench.wants("GEMM"):
        square = np.ones((3000, 3000), np.float32)
        seconds = measure({"GEMM": lambda: square @ square})["GEMM"]
        print(f"\nNumPy's large GEMM: {2 * 3000**3 / seconds / 1e9:.0f} GFLOP/s")
    if bench.banking77:
        bench.heading("Whole runs, default settings")
        _banking77(bench, fs.ExampleSet.read(bench.banking77))
    bench.heading("Fitting and updating, default settings")
    _learning(bench)
    bench.heading("Inference, 384 wide")
    for rows in (1, 100, 20_000):
        _inference(bench, rows)
