"""Memory and Ctrl-C, each in a process of its own."""

import sys

import pytest

from support import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets limits")

CAPPED = """
    import contextlib, re, resource, numpy as np, ferrostep as fs, support

    @contextlib.contextmanager
    def room(megabytes):
        used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + (megabytes << 20), -1))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))

    fs.set_num_threads(2)
    once = fs.TrainingConfig(num_epochs=1)
"""


def test_inference_needs_memory_for_the_answer_and_a_block():
    code = """
    many = fs.ExampleSet.from_arrays(support.normal(10_000, 8), route=np.arange(10_000))
    router, scorer, x = fs.Router(), fs.Scorer(), support.normal(10_000, 8)
    for model in (router, scorer):
        model.train(many, fs.TrainingConfig(num_epochs=1, batch_size=2000))
    wide, tokenizer = support.normal(30_000, 1000), fs.ContinuousTokenizer(1000, 8)
    stored = fs.ExampleSet.from_arrays(wide, storage="disk")
    inputs = [stored, stored[::-1], wide[::-1], wide.astype(float), np.asfortranarray(wide)]
    expected, costs = tokenizer.encode(wide), dict.fromkeys(scorer.routes, 1)
    with room(50):
        answers = [router.predict(x), scorer.best_route(x, costs), scorer.predict(x, "7")]
        codes = [tokenizer.encode(rows) for rows in inputs]
    for found, step in zip(codes, [1, -1, -1, 1, 1]):
        np.testing.assert_array_equal(found[::step], expected)
    print(*map(len, answers))
    """
    assert python(CAPPED + code) == "10000 10000 10000"


def test_a_copy_that_does_not_fit_is_a_memory_error(tmp_path):
    code = """
    import pickle, sys
    data = fs.ExampleSet.from_arrays(support.normal(3000, 4000), route=np.arange(3000))
    tokenizer, router = fs.ContinuousTokenizer(4000, 2200), fs.Router()
    router.train(data, fs.TrainingConfig(num_epochs=1, batch_size=3000))
    stops = fs.BatchConfig(epochs=1, early_stopping_patience=1)
    for model in (tokenizer, router):
        model.save(sys.argv[1])
        before = support.bits_of(model)
        calls = [
            (20, lambda: model.update(data[:2])),
            (20, lambda: pickle.dumps(model)),
            (20, lambda: fs.load(sys.argv[1])),
            (20, lambda: support.bits_of(model)),
            *((size, lambda: model.train(data[:2], batching=stops)) for size in range(20, 200, 45)),
        ]
        for megabytes, call in calls:
            with contextlib.suppress(MemoryError), room(megabytes):
                call()
                print("it fitted in", megabytes)
        assert support.bits_of(model) == before
    """
    assert python(CAPPED + code, tmp_path / "model") == ""


def test_ctrl_c_interrupts_long_calls_and_leaves_the_model_as_it_was():
    """Unbroken, each call would keep two cores busy for a minute or so."""
    code = """
    import os, signal, threading, numpy as np, ferrostep as fs, support
    few = fs.ExampleSet.from_arrays(support.normal(3000, 3000), route=np.arange(3000))
    many, repeated = few[np.arange(1_500_000) % 3000], np.broadcast_to(np.float32(1), (10**6, 3000))
    tokenizer, router = fs.ContinuousTokenizer(3000, 100), fs.Router()
    router.train(few, fs.TrainingConfig(num_epochs=1, batch_size=3000))
    before = router.__getstate__()
    one_route = fs.ExampleSet.from_arrays(few.embedding)[np.arange(400_000) % 3000]
    for call in [
        lambda: tokenizer.encode(repeated),
        lambda: router.predict(many),
        lambda: router.update(many[:20_000]),
        lambda: fs.Scorer().train(one_route),
    ]:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            call()
        except KeyboardInterrupt:
            print(end="!")
    assert router.__getstate__() == before
    """
    assert python(code) == "!!!!"
