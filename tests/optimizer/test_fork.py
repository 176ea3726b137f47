"""A fork while another thread is inside ferrostep."""

import sys

import pytest

from support import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork")

FORKS = """
    import os, signal, sys, threading, time, warnings, numpy as np, ferrostep as fs, support
    warnings.simplefilter("ignore", DeprecationWarning)
    path = sys.argv[1] + "/saved"

    def outcome(action):
        if os.fork() == 0:
            signal.alarm(20)
            try:
                action()
            except RuntimeError as error:
                os._exit(1 if "forked" in str(error) else 2)
            os._exit(0)
        return {0: "works", 256: "raises"}.get(os.wait()[1], "fails")

    def report(work, *actions, attempts=200):
        is_done = False

        def loop():
            while not is_done:
                work()

        thread = threading.Thread(target=loop)
        thread.start()
        seen = [set() for _ in actions]
        for attempt in range(attempts):
            for action, outcomes in zip(actions, seen):
                time.sleep(0.002)
                outcomes.add(outcome(action))
            if attempt > 2 and seen[0] != {"works"}:
                break
        is_done = True
        thread.join()
        print(*(max(outcomes, key=["works", "raises", "fails"].index) for outcomes in seen))
        print(*map(outcome, actions))
"""


def forks(code, folder):
    during, after = python(FORKS + code, folder, FERROSTEP_NUM_THREADS="1").splitlines()
    assert set(after.split()) == {"works"} and "fails" not in during
    return during.split()


def test_the_numpy_class(tmp_path):
    code = """
    grad = np.ones(1 << 21, np.float32)
    optimizer, other = fs.AdamW(grad.copy()), fs.AdamW(grad.copy())
    step = lambda: optimizer.step(grad)
    report(step, step, lambda: optimizer.save(path), optimizer.state_dict, lambda: other.step(grad))
    """
    first, *_, last = forks(code, tmp_path)
    assert (first, last) == ("raises", "works")


@pytest.mark.parametrize("work", ["model.update(data)", "model.train(data)"])
def test_a_model(work, tmp_path):
    code = f"""
    data, model = support.clustered(2000, 64), fs.Router()
    model.update(data)
    update, predict = lambda: model.update(data[0]), lambda: model.predict(np.ones(64))
    report(lambda: {work}, update, lambda: model.save(path), lambda: model.update(data), predict)
    """
    first, *_, last = forks(code, tmp_path)
    assert (first, last) == ("raises", "works")


def test_the_torch_class(tmp_path):
    code = """
    import torch, ferrostep.torch
    torch.set_num_threads(1)
    param = torch.ones(1 << 18)
    param.grad = torch.ones(1 << 18)
    optimizer = ferrostep.torch.AdamW([param])
    optimizer.step()
    report(optimizer.step, optimizer.step, attempts=5)
    """
    assert forks(code, tmp_path) == ["works"]
