"""Runs the installed build on emulated older x86-64 CPUs, and the core's tests on aarch64."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

KERNELS = Path(__file__).parents[1] / "optimizer" / "kernel_digest.py"
ARM = "aarch64-unknown-linux-gnu"
# NumPy 2.4 itself needs x86-64-v2. The core's own tests also run on the original x86-64.
CPUS = {"Nehalem": "scalar", "SandyBridge": "scalar", "Haswell": "avx2"}


def output(*command):
    return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).split()


def core_tests(target, runner, **variables):
    prefix = f"CARGO_TARGET_{target.upper().replace('-', '_')}_"
    variables = {prefix + name: value for name, value in {"RUNNER": runner, **variables}.items()}
    command = ["cargo", "test", "--release", "-p", "ferrostep-core", "--test", "engine"]
    subprocess.run(
        [*command, *(["--target", ARM] if target == ARM else [])],
        env=os.environ | variables,
        check=True,
    )


# It would make NumPy use instructions that the emulated CPUs lack.
os.environ.pop("OPENBLAS_CORETYPE", None)
native = output(sys.executable, KERNELS)[1]
for cpu, level in CPUS.items():
    emulated = ["qemu-x86_64", "-cpu", cpu, sys.executable]
    assert output(*emulated, KERNELS) == [level, native], cpu
    output(*emulated, "-m", "ferrostep", "parity")
    print(f"{cpu}: {level}, the same bits, and parity passes", flush=True)
core_tests("x86_64-unknown-linux-gnu", "qemu-x86_64 -cpu Opteron_G1")

libraries = Path(*output("rustc", "--print", "target-libdir", "--target", ARM))
if libraries.is_dir() and shutil.which("aarch64-linux-gnu-gcc"):
    core_tests(ARM, "qemu-aarch64 -L /usr/aarch64-linux-gnu", LINKER="aarch64-linux-gnu-gcc")
else:
    print(f"aarch64 skipped: it needs aarch64-linux-gnu-gcc and Rust's {ARM} target")
