"""The reference, and its diagnosis of other people's mistakes."""

import numpy as np
import pytest
import torch

import ferrostep as fs
import ferrostep.torch
from ferrostep import reference
from ferrostep.parity.adamw import path


def users_adamw(mistake=None):
    """Written apart from the reference, in the parameter's own type and in place."""

    def run(param, grads, config):
        rate, decay, eps = config.learning_rate, config.weight_decay, config.eps
        m, v = np.zeros_like(param), np.zeros_like(param)
        for t, grad in enumerate(grads, {"from 0": 0, "from 2": 2}.get(mistake, 1)):
            if mistake == "coupled":
                grad = grad + decay * param
            elif mistake != "no decay":
                param -= (decay if mistake == "unscaled" else rate * decay) * param
            m += (1 - config.beta1) * (grad - m)
            v += (1 - config.beta2) * (grad * grad - v)
            c1, c2 = (1, 1) if mistake == "biased" else (1 - config.beta1**t, 1 - config.beta2**t)
            with np.errstate(all="ignore"):
                root = {
                    "inside": np.sqrt(v / c2 + eps),
                    "early eps": (np.sqrt(v) + eps) / c2**0.5,
                }.get(mistake, np.sqrt(v / c2) + eps)
                param -= rate * (m / c1) / root
            yield param

    return run


@pytest.mark.parametrize(
    ("start", "grad", "fields", "expected"),
    [
        (1.0, 1.0, {"learning_rate": 0.1, "weight_decay": 0.5}, 0.85),
        (0.0, 1e-8, {"learning_rate": 1.0}, -0.5),
    ],
)
def test_first_steps_that_can_be_worked_out_on_paper(start, grad, fields, expected):
    found = reference.trajectory([start], [[grad]], fs.TrainingConfig(**fields))
    assert found.item() == pytest.approx(expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("implementation", [users_adamw(), path])
def test_a_right_implementation_passes(implementation, dtype):
    comparison = reference.check(implementation, dtype=dtype)
    assert comparison.mismatch is None
    assert 0 < comparison.largest_error <= comparison.tolerance


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("coupled", "coupled decay"),
        ("no decay", "no weight decay"),
        ("unscaled", "not multiplied by the learning rate"),
        ("inside", "eps inside the root"),
        ("early eps", "eps added before"),
        ("biased", "no bias correction"),
        ("from 0", "off by one: it starts at 0"),
        ("from 2", "off by one: it starts at 2"),
    ],
)
def test_a_usual_mistake_is_named(mistake, cause, dtype):
    with pytest.raises(AssertionError, match=rf"step 1, element \[\d+\].*{cause}"):
        reference.check(users_adamw(mistake), dtype=dtype)


@pytest.mark.parametrize("wrong", [123.0, np.nan, np.inf])
def test_the_first_difference_is_located_and_no_cause_is_invented(wrong):
    start, grads = reference.probe(size=12, steps=20)
    start, grads = start.reshape(3, 4), grads.reshape(-1, 3, 4)
    found = path(start, grads, fs.TrainingConfig())
    right = found[6, 2, 1]
    found[6, 2, 1] = found[6, 2, 3] = found[9, 0, 0] = wrong
    mismatch = reference.compare(found, start, grads).mismatch
    assert (mismatch.step, mismatch.element, mismatch.cause) == (7, (2, 1), None)
    np.testing.assert_allclose([mismatch.expected, mismatch.found], [right, wrong], rtol=1e-5)


def test_a_scalar_parameter_with_no_learning_rate():
    still = fs.TrainingConfig(learning_rate=0)
    assert reference.compare([0.0, 0.0], 0.0, [1.0, 2.0], still).largest_error == 0
    assert reference.compare([0.0, 1.0], 0.0, [1.0, 2.0], still).mismatch.step == 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: reference.check(lambda param, *_: [param]), ValueError, "after each step"),
        (lambda: reference.check(path, dtype="float16"), TypeError, "give `tolerance`"),
        (lambda: reference.check(path, tolerance=np.nan), ValueError, "tolerance"),
        (lambda: reference.check(path, rule="sgd"), ValueError, "rule"),
        (lambda: reference.check(path, {"lr": 1}), TypeError, "TrainingConfig"),
        (lambda: reference.trajectory([1.0, 2.0], [1.0, 2.0]), ValueError, "shape"),
        (lambda: reference.trajectory([1.0], np.empty((0, 1))), ValueError, "one or more"),
    ],
)
def test_misuse_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("setting", ["learning_rate", "weight_decay", "beta1", "beta2", "eps"])
def test_a_setting_that_is_ignored_is_named(setting):
    def deaf(param, grads, config):
        return path(
            param, grads, config.replace(**{setting: getattr(fs.TrainingConfig(), setting)})
        )

    with pytest.raises(AssertionError, match=rf"It ignores {setting}\.$"):
        reference.check(deaf)


def torchs(kind, sparse=False):
    def run(start, grads, config):
        param = torch.tensor(start)
        decay = {} if sparse else {"weight_decay": config.weight_decay}
        betas = (config.beta1, config.beta2)
        optimizer = kind([param], config.learning_rate, betas, config.eps, **decay)
        for grad in map(torch.tensor, grads):
            every = torch.arange(len(grad))[None]
            param.grad = (
                torch.sparse_coo_tensor(every, grad, check_invariants=True) if sparse else grad
            )
            optimizer.step()
            yield param.numpy()

    return run


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("library", [torch.optim, ferrostep.torch], ids=["torch", "ours"])
@pytest.mark.parametrize(
    ("kind", "rule"), [("AdamW", "adamw"), ("Adam", "adam"), ("SparseAdam", "sparse_adam")]
)
def test_each_rule_is_that_of_its_torch_class(kind, rule, library, dtype):
    implementation = torchs(getattr(library, kind), rule == "sparse_adam")
    assert reference.check(implementation, rule=rule, dtype=dtype).largest_error > 0


def test_adamw_is_told_from_adam():
    with pytest.raises(AssertionError, match=r"differs from Adam at.*decoupled decay"):
        reference.check(path, rule="adam")
