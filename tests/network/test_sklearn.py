"""One program, with scikit-learn's classes and with ours."""

import inspect
import itertools
import os
import pickle
import signal
import threading
import tracemalloc
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
import threadpoolctl
from sklearn import datasets, neural_network
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import scale
from sklearn.utils.class_weight import compute_sample_weight

import ferrostep as fs
import ferrostep.sklearn
from ferrostep.sklearn import MLPClassifier, MLPRegressor, engine

from support import normal, python

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, DIGIT = datasets.load_digits(return_X_y=True)
X, DIGIT = scale(X)[:601], DIGIT[:601]
VALUE = scale(X[:, 20] * X[:, 30] + X[:, 43])
WEIGHTS = np.random.default_rng(0).exponential(size=len(X))
TARGETS = {
    "classes": ("MLPClassifier", DIGIT, {}),
    "names": ("MLPClassifier", np.array(list("abc"), object)[DIGIT % 3], {}),
    "binary": ("MLPClassifier", DIGIT > 4, {}),
    "one class": ("MLPClassifier", DIGIT * 0, {}),
    "labels": ("MLPClassifier", np.c_[DIGIT > 4, DIGIT % 2, DIGIT % 3 == 0], {}),
    "value": ("MLPRegressor", VALUE, {}),
    "values": ("MLPRegressor", np.c_[VALUE, DIGIT / 4, X[:, 5:44]], {}),
    "counts": ("MLPRegressor", DIGIT, {"loss": "poisson"}),
}


def assert_same(ours, theirs):
    if isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif np.asarray(theirs).dtype.kind == "f":
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)
    else:
        assert type(ours) is type(theirs) and np.array_equal(ours, theirs)


def compare(program, target="classes", x=X, **settings):
    """`program(model, x, y)` leaves the same attributes, predictions and warnings with both."""
    name, y, needed = TARGETS[target]
    settings = {"hidden_layer_sizes": (21,), "max_iter": 6, "random_state": 0, **needed, **settings}
    results = []
    for module in (ferrostep.sklearn, neural_network):
        model = getattr(module, name)(**settings)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            program(model, x, y)
        found = {key: value for key, value in vars(model).items() if key.endswith("_")}
        predict = getattr(model, "predict_proba", model.predict)
        found["predictions"] = [predict(x), predict(x[:3]), model.predict(x[:50])]
        found["warnings"] = [f"{one.category}: {one.message}" for one in caught]
        results.append(found)
    assert results[0].keys() == results[1].keys()
    for key, theirs in results[1].items():
        assert_same(results[0][key], theirs)


def fit(model, x, y):
    model.fit(x, y)


def test_the_arguments_are_scikit_learns_and_a_few_more():
    for ours, added in [(MLPClassifier, 3), (MLPRegressor, 2)]:
        listed = [
            [
                (one.name, one.kind, one.default)
                for one in inspect.signature(kind).parameters.values()
            ]
            for kind in (ours, getattr(neural_network, ours.__name__))
        ]
        assert listed[0][:-added] == listed[1]


def test_a_default_fit_on_the_digits_is_the_same_to_its_last_epoch():
    x, y = datasets.load_digits(return_X_y=True)
    ours, theirs = (
        kind(random_state=1).fit(scale(x), y)
        for kind in (MLPClassifier, neural_network.MLPClassifier)
    )
    assert ours.n_iter_ == theirs.n_iter_ < 200
    np.testing.assert_allclose(ours.loss_curve_, theirs.loss_curve_, rtol=1e-3)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_each_kind_of_target(target, early_stopping, weights):
    if target == "names" and early_stopping and sklearn.__version__.startswith(("1.7.", "1.8.")):
        pytest.skip("before 1.9, scikit-learn's own class cannot stop early on text labels")
    compare(lambda model, x, y: model.fit(x, y, weights), target, early_stopping=early_stopping)


@pytest.mark.parametrize("target", ["classes", "values"])
@pytest.mark.parametrize(
    "settings",
    [
        {"activation": "tanh", "hidden_layer_sizes": (131, 70, 33)},
        {"activation": "logistic", "hidden_layer_sizes": 300, "batch_size": 32},
        {"activation": "identity", "hidden_layer_sizes": (1, 1100), "batch_size": 500},
        {"hidden_layer_sizes": ()},
        {"batch_size": 1, "max_iter": 1, "activation": "tanh"},
        {"batch_size": 10_000, "shuffle": False},
        {"alpha": 3.0, "beta_1": 0.5, "beta_2": 0.9, "epsilon": 1e-2, "learning_rate_init": 0.01},
        {"alpha": 0.0, "tol": 0.5, "n_iter_no_change": 2, "max_iter": 50},
        {"early_stopping": True, "validation_fraction": 0.3, "tol": 0.5, "max_iter": 50},
        {"solver": "sgd"},
        {"solver": "lbfgs"},
    ],
    ids=str,
)
def test_each_setting(target, settings):
    compare(fit, target, **settings)


def with_wide_indices(x):
    x = scipy.sparse.csr_array(x)
    x.indices, x.indptr = x.indices.astype(np.int64), x.indptr.astype(np.int64)
    return x


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize("target", ["classes", "value"])
@pytest.mark.parametrize(
    "convert",
    [
        np.float32,
        np.int64,
        np.ndarray.tolist,
        np.asfortranarray,
        read_only,
        lambda x: x[:, ::3],
        lambda x: x[::-1, ::-1],
        lambda x: x[:, 10:11],
        lambda x: pd.DataFrame(x).add_prefix("pixel "),
        lambda x: scipy.sparse.csr_matrix(np.float32(x)),
        scipy.sparse.csc_array,
        with_wide_indices,
    ],
)
def test_each_kind_of_input(target, convert):
    compare(fit, target, convert(X * (X > 0.5)), early_stopping=target == "value")


def test_sparse_batches_in_parts_and_wide_layers():
    x = scipy.sparse.csr_array(X * (X > 1))
    compare(fit, x=x, hidden_layer_sizes=(300, 300), batch_size=550, activation="tanh")


def in_pieces(model, x, y):
    extra = {"classes": np.arange(10)} if hasattr(model, "predict_proba") else {}
    for rows in (slice(0, 1), slice(1, 300), slice(300, None)):
        model.partial_fit(x[rows], y[rows], WEIGHTS[rows], **extra)
        vars(model).update(vars(pickle.loads(pickle.dumps(model))))


def warm(model, x, y):
    model.set_params(warm_start=True).fit(x, y).set_params(max_iter=3).fit(x[::2], y[::2])


def fit_then_more(model, x, y):
    model.fit(x, y).set_params(learning_rate_init=1.0, solver="sgd").partial_fit(x, y)


@pytest.mark.parametrize("target", ["classes", "value"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("program", [in_pieces, warm, fit_then_more])
def test_going_on_from_a_fit(target, dtype, program):
    compare(program, target, X.astype(dtype))


def test_a_warm_start_with_early_stopping():
    compare(warm, early_stopping=True)


def test_raw_units_have_the_same_clipped_loss():
    compare(fit, x=X * 100, max_iter=1)


def test_it_prints_what_scikit_learn_does(capsys):
    texts = []
    for kind in (MLPClassifier, neural_network.MLPClassifier):
        for early in (False, True):
            kind(4, verbose=True, tol=9, early_stopping=early, random_state=0).fit(X, DIGIT)
        texts.append([line.partition("=")[0] for line in capsys.readouterr().out.splitlines()])
    assert texts[0] == texts[1] != []


@pytest.mark.parametrize(
    "program",
    [
        lambda model: model.fit(np.where(X > 3, np.nan, X), DIGIT),
        lambda model: model.fit(X, DIGIT[1:]),
        lambda model: model.fit(X, VALUE),
        lambda model: model.fit(X, DIGIT, WEIGHTS[1:]),
        lambda model: model.fit(X, DIGIT).predict(X[:, 1:]),
        lambda model: model.fit(X, DIGIT).predict(X[:2] + np.inf),
        lambda model: model.fit(X, DIGIT).predict(X[:0]),
        lambda model: model.predict(X),
        lambda model: model.partial_fit(X, DIGIT),
        lambda model: model.set_params(hidden_layer_sizes=(0,)).fit(X, DIGIT),
        lambda model: model.set_params(beta_1=1).fit(X, DIGIT),
        lambda model: model.set_params(early_stopping=True).fit(X[:9], DIGIT[:9]),
    ],
)
def test_bad_input_gets_scikit_learns_error(program):
    errors = []
    for kind in (MLPClassifier, neural_network.MLPClassifier):
        with pytest.raises(ValueError) as caught:
            program(kind(max_iter=1))
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_a_sparse_matrix_with_a_damaged_index_is_refused():
    x = scipy.sparse.csr_array(X)
    x.indices[7] = 64
    with pytest.raises(ValueError, match="row 0 of the sparse matrix"):
        MLPClassifier().fit(x, DIGIT)


def test_a_diverged_fit_says_so():
    for x, y, rate in [(X, VALUE, 1e10), (X * 1e30, VALUE, 1e-3), (X, VALUE * 1e25, 1e-3)]:
        with pytest.raises(ValueError, match=r"non-finite parameter weights.*diverged"):
            MLPRegressor(learning_rate_init=rate).fit(x, y)
    with pytest.raises(ValueError, match="diverged"):
        MLPClassifier(max_iter=2).fit(X * 1e30, DIGIT)
    with pytest.warns(ConvergenceWarning, match="diverged: its loss rose"):
        MLPRegressor(learning_rate_init=100, random_state=0, max_iter=5).fit(X, VALUE)
    with pytest.raises(ValueError, match="at least 0"):
        MLPRegressor("poisson").fit(X, VALUE)


def trained(kind=MLPClassifier, y=DIGIT, weights=None, **settings):
    return kind(**{"max_iter": 8, "random_state": 0, **settings}).fit(X, y, weights)


def bits(model):
    return b"".join(array.tobytes() for array in [*model.coefs_, *model.intercepts_])


@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
@pytest.mark.parametrize("y", [DIGIT.clip(0, 3), DIGIT == 3])
@pytest.mark.parametrize("factors", ["balanced", {1: 5.0}])
def test_class_weights_are_factors_on_the_sample_weights(solver, y, factors):
    ours = trained(y=y, weights=WEIGHTS, solver=solver, class_weight=factors)
    same = trained(y=y, weights=WEIGHTS * compute_sample_weight(factors, y), solver=solver)
    assert bits(ours) == bits(same) != bits(trained(y=y, weights=WEIGHTS, solver=solver))


def test_class_weights_in_pieces_that_lack_a_class():
    ours = MLPClassifier(class_weight={"a": 2, "c": 9}, random_state=0)
    ours.partial_fit(X[:2], ["a", "b"], classes=list("abc"))
    same = MLPClassifier(random_state=0).partial_fit(X[:2], ["a", "b"], [2, 1], list("abc"))
    assert bits(ours) == bits(same)
    with pytest.raises(ValueError, match="balanced"):
        MLPClassifier(class_weight="balanced").partial_fit(X, DIGIT, classes=range(10))
    with pytest.raises(ValueError, match="one label for each row"):
        trained(y=TARGETS["labels"][1], class_weight="balanced")


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_in_one_batch_a_weight_is_exactly_that_many_copies(convert):
    copies, model = np.arange(60) % 4, MLPClassifier(max_iter=30, random_state=0)
    weighted = clone(model).fit(convert(X[:60]), DIGIT[:60] > 4, copies)
    rows = np.repeat(np.arange(60), copies)[::-1]
    assert bits(weighted) == bits(model.fit(convert(X[rows]), DIGIT[rows] > 4))
    compare(lambda model, x, y: model.fit(x[rows], y[rows], WEIGHTS[rows]), x=convert(X))


def test_batches_that_weigh_nothing_are_passed_over():
    weights = np.arange(len(X)) < 200
    ours = trained(weights=weights, shuffle=False, batch_size=100)
    assert bits(ours) == bits(clone(ours).fit(X[:200], DIGIT[:200]))


def test_weight_decay_shrinks_the_weights_apart_from_their_gradient():
    plain, decayed = (trained(max_iter=1, batch_size=len(X), weight_decay=d) for d in (0, 50))
    start = trained(max_iter=1, learning_rate_init=1e-30)
    for before, ours, theirs in zip(start.coefs_, decayed.coefs_, plain.coefs_, strict=True):
        np.testing.assert_allclose(ours, theirs - 0.05 * before, atol=1e-7)
    assert all(map(np.array_equal, plain.intercepts_, decayed.intercepts_))


def test_dropout_slows_memorizing_repeats_and_is_off_in_predictions():
    noise = np.random.default_rng(0).integers(2, size=len(X))
    plain, dropped = (trained(y=noise, max_iter=150, batch_size=61, dropout=p) for p in (0, 0.5))
    assert dropped.loss_ > 2 * plain.loss_ and dropped.score(X, noise) < plain.score(X, noise)
    assert bits(dropped) == bits(clone(dropped).fit(X, noise))
    np.testing.assert_allclose(
        dropped.predict_proba(X), dropped.to_sklearn().predict_proba(X), atol=1e-5
    )


@pytest.mark.parametrize("target", ["names", "binary", "labels", "values", "counts"])
@pytest.mark.parametrize("early_stopping", [False, True])
def test_validation_rows_of_ones_own(target, early_stopping):
    name, y, needed = TARGETS[target]
    model = getattr(ferrostep.sklearn, name)(
        early_stopping=early_stopping, random_state=0, **needed
    )
    model.fit(X[:400], y[:400], X_val=X[400:], y_val=y[400:], sample_weight_val=WEIGHTS[400:])
    assert model.t_ == 400 * model.n_iter_ == 400 * len(model.validation_scores_)
    assert model.best_validation_score_ == max(model.validation_scores_)
    assert model.score(X[400:], y[400:], WEIGHTS[400:]) == pytest.approx(
        model.best_validation_score_
    )
    assert "_held_out" not in vars(model)


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({}, {"X_val": X}, "both X_val and y_val"),
        ({}, {"X_val": X[:, 1:], "y_val": DIGIT}, "63 features"),
        ({}, {"X_val": X, "y_val": DIGIT[1:]}, "inconsistent numbers"),
        ({}, {"X_val": X, "y_val": DIGIT + 1}, r"classes that y lacks: \[10\]"),
        ({"solver": "lbfgs"}, {"X_val": X, "y_val": DIGIT}, "X_val needs solver='adam'"),
        ({"solver": "sgd", "dropout": 0.1}, {}, "dropout needs solver='adam'"),
        ({"dropout": 1.0}, {}, "'dropout' parameter"),
        ({"weight_decay": -1}, {}, "'weight_decay' parameter"),
        ({"class_weight": {0: -1}}, {}, "at least 0"),
    ],
)
def test_misuse_of_the_additions_is_named(settings, given, message):
    with pytest.raises(ValueError, match=message):
        MLPClassifier(**settings).fit(X, DIGIT, **given)


def test_to_sklearn_needs_no_ferrostep_and_goes_on_learning():
    ours = trained(early_stopping=True).set_params(early_stopping=False)
    plain = ours.to_sklearn()
    assert type(plain) is neural_network.MLPClassifier and b"ferrostep" not in pickle.dumps(plain)
    ours = trained()
    plain, before = ours.to_sklearn(), bits(ours)
    plain.partial_fit(X, DIGIT)
    assert bits(ours) == before
    assert_same(ours.partial_fit(X, DIGIT).coefs_, plain.coefs_)


def test_a_stored_model_opens_and_a_newer_one_is_refused():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Trying to unpickle")
        model, x, predicted, loss = pickle.loads(
            (Path(__file__).parent / "samples/v1/regressor.pickle").read_bytes()
        )
    assert_same(model.predict(x), predicted)
    assert model.partial_fit(x, x[:, 0]).loss_ == pytest.approx(loss, rel=1e-4)
    with pytest.raises(ValueError, match="newer ferrostep"):
        MLPRegressor().__setstate__({**model.__getstate__(), "_ferrostep_format": 2})


@pytest.mark.parametrize("x", [X, scipy.sparse.csr_array(X)], ids=["dense", "sparse"])
@pytest.mark.parametrize(("widths", "size"), [(100, 200), ((256, 128), 32), ((70, 400, 70), 601)])
def test_bits_do_not_depend_on_the_threads(x, widths, size, monkeypatch):
    results = set()
    for threads in (1, 2, 3, 7):
        fs.set_num_threads(threads), monkeypatch.setattr(engine, "threads", fs.get_num_threads)
        model = MLPClassifier(widths, batch_size=size, max_iter=2, dropout=0.1, random_state=0)
        results.add((bits(model.fit(x, DIGIT)), model.loss_, model.predict_proba(x).tobytes()))
    assert len(results) == 1


def test_threads_keep_to_every_limit():
    code = """
        import psutil, numpy as np
        from ferrostep.sklearn import MLPRegressor
        before = psutil.Process().num_threads()
        MLPRegressor(max_iter=2).fit(np.ones((400, 99)), np.ones(400)).predict(np.ones((400, 99)))
        print(psutil.Process().num_threads() - before)
    """
    assert python(code, OMP_NUM_THREADS="1", FERROSTEP_NUM_THREADS="2") == "0"
    assert python(code, OMP_NUM_THREADS="2", FERROSTEP_NUM_THREADS="2") == "1"
    with threadpoolctl.threadpool_limits(1):
        assert engine.threads() == 1
    fs.set_num_threads(2)
    with engine.sharing_threads(), engine.sharing_threads():
        assert engine.threads() == 1


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_a_grid_search_in_parallel_finds_the_same(backend):
    model, grid = MLPClassifier(max_iter=5, random_state=0), {"dropout": [0, 0.3], "alpha": [0, 1]}
    with joblib.parallel_config(backend):
        found = [GridSearchCV(model, grid, cv=2, n_jobs=n).fit(X, DIGIT) for n in (1, 2)]
    assert np.array_equal(*(search.cv_results_["mean_test_score"] for search in found))


def test_ctrl_c_from_another_thread_ends_a_long_epoch_and_leaves_a_model():
    """The other thread can only run if the GIL is free."""
    model = MLPRegressor(hidden_layer_sizes=(999, 999), batch_size=1)
    x, waiting = normal(500_000, 2), threading.Event()

    def interrupt():
        while not hasattr(model, "_optimizer"):
            waiting.wait(0.01)
        waiting.wait(0.3)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.warns(UserWarning, match="Training interrupted by user"):
        model.fit(x, np.float64(x[:, 0]))
    assert model.n_iter_ == 0 < model._optimizer.t and np.isfinite(model.predict(x[:5])).all()


@pytest.mark.parametrize(
    "x",
    [normal(20_000, 100, dtype="d"), scipy.sparse.random(2000, 20_000, 1e-3, "csr", rng=0)],
    ids=["tall", "sparse"],
)
def test_arrays_take_no_more_memory_than_scikit_learns(x):
    peaks, y = [], np.arange(x.shape[0]) % 5
    for kind, _ in itertools.product((MLPClassifier, neural_network.MLPClassifier), range(2)):
        tracemalloc.start()
        kind(20, max_iter=1).fit(x, y)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] <= 1.01 * peaks[3]
