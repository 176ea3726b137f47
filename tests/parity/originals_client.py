"""Builds and talks to the Rust program in `originals/`, which calls the published crates."""

import atexit
import functools
import json
import os
import subprocess
import tomllib
from pathlib import Path

import numpy as np

PROJECT = Path(__file__).with_name("originals")


def version(crate):
    packages = tomllib.loads((PROJECT / "Cargo.lock").read_text())["package"]
    return next(f"{crate} {entry['version']}" for entry in packages if entry["name"] == crate)


def to_bits(value):
    """Every float in `value` as the bits of a float64, which is how the program takes them."""
    if isinstance(value, dict):
        return {key: to_bits(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_bits(item) for item in value]
    if isinstance(value, float | np.floating | np.ndarray):
        return np.asarray(value, np.float64).view(np.uint64).tolist()
    return str(value) if isinstance(value, Path) else value


def from_bits(bits):
    return np.array(bits, np.uint64).view(np.float64)


@functools.cache
def _executable():
    command = [
        "cargo",
        "build",
        "--release",
        "--locked",
        "--message-format=json-render-diagnostics",
    ]
    built = subprocess.run(command, cwd=PROJECT, stdout=subprocess.PIPE, check=True)
    messages = map(json.loads, built.stdout.splitlines())
    return next(message["executable"] for message in messages if message.get("executable"))


class Refused(Exception):
    """The original returned an error."""


class Originals:
    def __init__(self, **environment):
        self._process = subprocess.Popen(
            [_executable()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **environment},
        )

    def ask(self, request, **arguments):
        self._process.stdin.write(json.dumps({request: to_bits(arguments)}).encode() + b"\n")
        self._process.stdin.flush()
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"the program exited with {self._process.wait()} during {request}")
        reply = json.loads(line)
        if "Err" in reply:
            raise Refused(reply["Err"])
        return reply["Ok"]

    def close(self):
        self._process.communicate()


@functools.cache
def _shared():
    originals = Originals()
    atexit.register(originals.close)
    return originals


def ask(request, **arguments):
    return _shared().ask(request, **arguments)


def training_arguments(checkpoint, rows, config):
    """Puts the rows in a file beside the checkpoint, for the program to read."""
    rows_file = checkpoint.with_suffix(".rows")
    rows.astype("<f4").tofile(rows_file)
    return {"checkpoint": checkpoint, "rows": rows_file, "config": config.to_dict()}


def ask_for_arrays(request, **arguments):
    """For the tokenizer's requests, whose replies are all flat float32 arrays."""
    reply = ask(request, **arguments)
    return {name: from_bits(bits).astype(np.float32) for name, bits in reply.items()}
