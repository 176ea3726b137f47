"""Recognizes requests in script mode, where the image runs a program from the user's source.

There are two forms. The SageMaker SDK's estimators name the program and its source among the
hyperparameters, for the ``sagemaker-training`` toolkit in the image. Its ``ModelTrainer`` sends
drivers of its own in a channel, and makes them the entry point.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from .rules import Members, channels_of

PROGRAM = "sagemaker_program"
SOURCE = "sagemaker_submit_directory"
DRIVERS_CHANNEL = "sm_drivers"
DRIVERS_SCRIPT = "sm_train.sh"

_PROGRAM_NAME = re.compile(r"(?![-+])[\w.+-]+(/[\w.+-]+)*", re.ASCII)


def decoded(hyperparameters: Members) -> dict[str, Any]:
    """Hyperparameters as a script's image reads them: as JSON, or else as they are."""
    return {name: json_or_text(text) for name, text in hyperparameters.items()}


def json_or_text(text: str) -> Any:
    """The value that `text` spells in JSON, or else `text` itself."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def setting(request: Members, name: str) -> Any:
    """One decoded hyperparameter, or None."""
    return json_or_text(request.get("HyperParameters", {}).get(name, "null"))


def program_of(request: Members) -> Any:
    """The program that the toolkit would run, or None."""
    return request.get("Environment", {}).get(PROGRAM.upper()) or setting(request, PROGRAM)


def uses_toolkit(request: Members) -> bool:
    """Whether the toolkit runs the user's program. An entry point would bypass it."""
    algorithm = request.get("AlgorithmSpecification", {})
    is_script = program_of(request) is not None or setting(request, SOURCE) is not None
    return is_script and "TrainingImage" in algorithm and "ContainerEntrypoint" not in algorithm


def uses_drivers(request: Members) -> bool:
    """Whether ``ModelTrainer``'s drivers run the user's program."""
    arguments = request.get("AlgorithmSpecification", {}).get("ContainerArguments", ())
    starts_them = any(f"/{DRIVERS_CHANNEL}/{DRIVERS_SCRIPT}" in word for word in arguments)
    return starts_them and channel_named(request, DRIVERS_CHANNEL) is not None


def channel_named(request: Members, name: str) -> Members | None:
    """The input channel of that name, if there is one."""
    return next((item for _, item in channels_of(request) if item["ChannelName"] == name), None)


def toolkit_faults(request: Members) -> Iterator[str]:
    """What the toolkit would reject wherever the job ran. Nothing for other requests."""
    if not uses_toolkit(request):
        return
    program, source = program_of(request), setting(request, SOURCE)
    if program is not None and not is_program_name(program):
        yield (
            f"HyperParameters.{PROGRAM}: {program!r} must be a path inside the source, such as"
            " train.py, made of letters, digits and . _ + - /"
        )
    if source is not None and not isinstance(source, str):
        yield f"HyperParameters.{SOURCE}: must be a URI, not {source!r}"


def is_program_name(name: object) -> bool:
    """Whether `name` is a relative path that the toolkit accepts."""
    return (
        isinstance(name, str)
        and _PROGRAM_NAME.fullmatch(name) is not None
        and {".", ".."}.isdisjoint(name.split("/"))
    )


def entry_point_warning(request: Members) -> str | None:
    """What to tell a user whose program may count on variables that only a local run sets."""
    if "ContainerEntrypoint" not in request.get("AlgorithmSpecification", {}) or uses_drivers(
        request
    ):
        return None
    return (
        "On SageMaker, a ContainerEntrypoint bypasses the toolkit that sets the SM_* variables."
        f" If the program reads them, name it in the hyperparameter {PROGRAM} instead"
    )
