"""Installs ferrostep in a new environment outside the checkout, and runs the main job there.

Arguments go to `pip install`: a wheel, an sdist or a git+file:// URL, and any pins. A wheel is
installed and run with nothing, so no Rust, on the PATH. If scikit-learn is pinned, its estimators'
tests are run too.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).parents[1]
DIGITS = TESTS.parent / "examples" / "digits.jsonl"
LIBRARY_USE = """
import pickle, sys, sysconfig, numpy as np, ferrostep as fs
model, data = fs.load("model"), pickle.loads(pickle.dumps(fs.ExampleSet.read("digits.jsonl")))
assert sum(len(model.encode(batch.embedding)) for batch in data.batches()) == 1797
param = np.ones(3, np.float32)
fs.AdamW(param).step(param.copy())
assert abs(param[0] - 0.999) < 1e-6
assert not (sysconfig.get_config_var("Py_GIL_DISABLED") and sys._is_gil_enabled())
print(f"Python {sys.version.split()[0]}, NumPy {np.__version__}, {fs.simd_level()}: ok")
"""
ONE_LINE_CHANGE = """
from sklearn.datasets import load_digits
from ferrostep.sklearn import MLPClassifier
x, y = load_digits(return_X_y=True)
assert MLPClassifier(random_state=0).fit(x[::2] / 16, y[::2]).score(x[1::2] / 16, y[1::2]) > 0.94
"""


def check(source, pins, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if source.endswith(".whl"):
        assert os.path.getsize(source) < 5_000_000, "the wheel is over 5 MB"
        environment["PATH"] = str(folder)
    scripts = folder / "env" / ("Scripts" if os.name == "nt" else "bin")

    def run(*command):
        return subprocess.check_output(command, cwd=folder, env=environment, text=True)

    run(sys.executable, "-m", "venv", "env")
    pip = scripts / "python", "-m", "pip", "install", "--quiet"
    sklearn_pins = [pin for pin in pins if pin.startswith("scikit-learn")]
    run(*pip, source, *(pin for pin in pins if pin not in sklearn_pins))
    shutil.copy(DIGITS, folder)
    job = ["train", "tokenizer", "digits.jsonl", "--embed-dim", "16", "--out", "model", "--json"]
    assert json.loads(run(scripts / "ferrostep", *job))["metrics"]["mse"] < 0.0115
    assert json.loads(run(scripts / "ferrostep", "parity", "--json"))["passed"]
    print(run(scripts / "python", "-c", LIBRARY_USE), end="")
    run(*pip, "scikit-learn", *pins)
    run(scripts / "python", "-W", "ignore", "-c", ONE_LINE_CHANGE)
    if sklearn_pins:
        run(*pip, "pandas", "psutil", "pytest", *pins)
        pytest = scripts / "python", "-m", "pytest", "-q", "--noconftest", "-pno:cacheprovider"
        tests = sorted((TESTS / "network").glob("test_sklearn*.py"))
        subprocess.run([*pytest, *tests], cwd=folder, env=environment, check=True)


if __name__ == "__main__":
    given = sys.argv[1]
    with tempfile.TemporaryDirectory() as scratch:
        check(
            os.path.abspath(given) if os.path.exists(given) else given, sys.argv[2:], Path(scratch)
        )
