"""The `ferrostep` command."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from .._core import __version__
from .output import printable

_USER_ERRORS = (
    ValueError,
    TypeError,
    OSError,
    ImportError,
    FloatingPointError,
    RuntimeError,
    MemoryError,
)
# Each command's module, the function there that adds its arguments, and its purpose.
_COMMANDS = {
    "train": ("train", "add_arguments", "train a model and save it"),
    "evaluate": ("model", "add_evaluate_arguments", "measure a model on examples"),
    "predict": ("model", "add_predict_arguments", "print a model's result for each example"),
    "inspect": ("data", "add_inspect_arguments", "describe examples or a model"),
    "convert": ("data", "add_convert_arguments", "write examples in another format"),
    "job": ("job", "add_arguments", "run training jobs here or on SageMaker"),
    "parity": ("parity", "add_arguments", "check this machine against the reference and originals"),
}


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="ferrostep", description="Train small models on embeddings, on a CPU."
    )
    parser.add_argument("--version", action="version", version=f"ferrostep {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    chosen = next((word for word in argv if word in _COMMANDS), None)
    for name, (module, function, text) in _COMMANDS.items():
        command = commands.add_parser(name, help=text, description=text)
        # Loading the other commands would take longer than a small job does.
        if name == chosen:
            getattr(importlib.import_module(f".{module}", __name__), function)(command)
            if name == "train" and argv[0] == name:
                # Its kind of model is optional, which alone would tie the data to come next.
                return command.parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def _complain(kind: str, message: object) -> None:
    if isinstance(message, OSError) and message.filename is not None:
        message = f"{message.filename}: {message.strerror}"
    lines = "\n".join(map(printable, str(message).split("\n")))
    print(f"ferrostep: {kind}: {lines}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            code: int = arguments.run(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python's last flush must not complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("ferrostep: interrupted", file=sys.stderr)
        return 130
    except _USER_ERRORS as error:
        _complain("error", error)
        return 1
    return code
