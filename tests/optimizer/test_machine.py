"""Instruction sets, threads and processes."""

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ferrostep as fs

from support import normal, python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork or /proc")


@functools.cache
def digest(level, threads):
    script = Path(__file__).with_name("kernel_digest.py").read_text()
    return python(script, FERROSTEP_SIMD=level, FERROSTEP_NUM_THREADS=threads).split()


@pytest.mark.parametrize(("level", "threads"), [("neon", "2"), ("avx2", "3"), ("avx512", "7")])
def test_every_instruction_set_and_thread_count_gives_the_scalar_bits(level, threads):
    if python("import ferrostep as fs; print(fs.simd_level())", FERROSTEP_SIMD=level) != level:
        pytest.skip(f"this CPU has no {level}")
    assert digest("scalar", "1")[0] == "scalar"
    assert digest(level, threads) == [level, digest("scalar", "1")[1]]


@pytest.mark.parametrize("name", ["FERROSTEP_SIMD", "FERROSTEP_NUM_THREADS"])
def test_a_nonsense_variable_is_an_error(name):
    code = """
        import numpy as np, ferrostep as fs
        try:
            fs.AdamW(np.ones(1))
        except ValueError as error:
            print(error)
    """
    assert name in python(code, **{name: "many"})


@pytest.mark.parametrize("count", [0, -1, 10**6])
def test_a_nonsense_thread_count_is_an_error(count):
    with pytest.raises(ValueError, match="threads"):
        fs.set_num_threads(count)


@linux_only
@pytest.mark.parametrize("interface", ["numpy", "torch"])
def test_a_forked_child_gets_the_same_result(interface):
    code = """
        import os, signal, sys, numpy as np, ferrostep as fs
        def step():
            param, grad = np.ones(1 << 20, np.float32), np.ones(1 << 20, np.float32)
            if sys.argv[1] == "torch":
                import torch, ferrostep.torch
                tensor = torch.from_numpy(param)
                tensor.grad = torch.from_numpy(grad)
                ferrostep.torch.AdamW([tensor]).step()
            else:
                fs.AdamW(param).step(grad)
            return param.tobytes()
        expected = step()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(step() != expected)
        print(os.wait()[1])
    """
    assert python(code, interface, FERROSTEP_NUM_THREADS="2") == "0"


@linux_only
def test_the_default_respects_affinity():
    code = "import os, ferrostep as fs; os.sched_setaffinity(0, {%d}); print(fs.get_num_threads())"
    assert python(code % min(os.sched_getaffinity(0)), FERROSTEP_NUM_THREADS="") == "1"


@linux_only
def test_idle_workers_go_to_sleep():
    code = """
        import pathlib, time, numpy as np, ferrostep as fs
        fs.AdamW(np.ones(1 << 20)).step(np.ones(1 << 20))
        time.sleep(0.5)
        files = pathlib.Path("/proc/self/task").glob("*/stat")
        tasks = [path.read_text().split() for path in files]
        print(*(task[2] for task in tasks if "ferrostep" in task[1]))
    """
    assert python(code, FERROSTEP_NUM_THREADS="3") == "S S"


def test_threads_take_turns_on_one_optimizer():
    shared, alone, grad = normal(200_000), normal(200_000), np.ones(200_000, np.float32)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fs.AdamW(shared).step, [grad] * 100))
    list(map(fs.AdamW(alone).step, [grad] * 100))
    assert (shared == alone).all()
