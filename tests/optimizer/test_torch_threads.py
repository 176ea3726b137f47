"""The torch classes beside other threads and signals. Each test has a process of its own."""

import sys

import pytest

from support import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, signals or /proc")

SETUP = """
        import os, pathlib, signal, sys, threading, time, torch
        from ferrostep.torch import AdamW
        def optimizer_of(*sizes):
            params = [torch.nn.Parameter(torch.ones(size)) for size in sizes]
            for param in params:
                param.grad = torch.ones_like(param)
            return AdamW(params), params
        def thread_names():
            return [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
"""


def test_torchs_threads_are_borrowed_and_its_limit_holds():
    code = """
        torch.set_num_threads(2)
        optimizer, _ = optimizer_of(1 << 23)
        optimizer.step()
        own, every = time.thread_time(), time.process_time()
        for _ in range(30):
            optimizer.step()
        share = (time.thread_time() - own) / (time.process_time() - every)
        print(share < 0.9, any("ferrostep" in name for name in thread_names()))

        def count_new_threads():
            before = len(thread_names())
            optimizer.step()
            print(len(thread_names()) - before, flush=True)

        torch.set_num_threads(1)
        thread = threading.Thread(target=count_new_threads)
        thread.start()
        thread.join()
        torch.set_num_threads(2)
        if os.fork() == 0:
            torch.set_num_threads(1)
            count_new_threads()
            os._exit(0)
        os.wait()
    """
    assert python(SETUP + code, FERROSTEP_NUM_THREADS="4").split() == ["True", "False", "0", "0"]


def test_another_thread_may_take_the_memory_away():
    code = """
        optimizer, (param,) = optimizer_of(1 << 22)
        optimizer.step()

        def meddle():
            for _ in range(4):
                for tensor in (param, param.grad, optimizer.state[param]["exp_avg"]):
                    tensor.data = torch.ones(1 << 22)
                    time.sleep(0.002)
                    tensor.share_memory_()
                    with torch.no_grad():
                        tensor.set_(torch.ones(1 << 22))

        sys.setswitchinterval(1e-4)
        thread = threading.Thread(target=meddle)
        thread.start()
        while thread.is_alive():
            optimizer.step()
        print(optimizer.state[param]["step"].item() > 10, param.isfinite().all().item())
    """
    assert python(SETUP + code) == "True True"


def test_no_interrupt_is_lost_while_torch_runs_python_for_each_call():
    code = """
        torch.set_default_device("cpu")
        optimizer, _ = optimizer_of(*[3] * 20)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        heard = 0
        for attempt in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + attempt * 1e-5)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    optimizer.step()
                time.sleep(0.1)
            except KeyboardInterrupt:
                heard += 1
        print(heard)
    """
    assert python(SETUP + code) == "200"
