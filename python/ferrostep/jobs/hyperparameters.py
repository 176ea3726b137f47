"""Converts between the trainer's typed options and SageMaker's string hyperparameters."""

import contextlib
import json
import typing
from collections.abc import Mapping
from typing import Any

from ..recipe import Recipe
from .schema import RequestError, suggestion

# Added by the SageMaker SDK and by tuning jobs, for their own use.
_RESERVED_PREFIXES = ("sagemaker_", "_tuning_")
_BOOLEANS = {"true": True, "false": False}
_EXPECTED = {int: "an integer", float: "a number", bool: "true or false"}


def to_hyperparameters(options: Mapping[str, Any]) -> dict[str, str]:
    """Write options as text that `recipe_from_hyperparameters` reads back exactly."""
    return {name: str(value) for name, value in options.items()}


def recipe_from_hyperparameters(hyperparameters: Mapping[str, str]) -> Recipe:
    """Convert each hyperparameter to the declared type of the option that it names.

    Values may be plain (``router``, ``False``, ``None``) or JSON (``"router"``, ``false``,
    ``null``), which covers every way in which the SageMaker SDKs write them.

    Raises:
        RequestError: a name is unknown, a value is unusable, or ``model`` is missing.
    """
    declared = typing.get_type_hints(Recipe)
    options, faults = {}, []
    for name, text in hyperparameters.items():
        if name in declared:
            try:
                options[name] = _convert(text, declared[name])
            except ValueError as error:
                faults.append(f"HyperParameters.{name}: {error}")
        elif not name.startswith(_RESERVED_PREFIXES):
            hint = suggestion(name, declared) or f"; the options are {', '.join(declared)}"
            faults.append(f"HyperParameters.{name}: unknown option{hint}")
    if "model" not in hyperparameters:
        faults.append("HyperParameters.model: is required (tokenizer, router or scorer)")
    if faults:
        raise RequestError(faults)
    try:
        return Recipe(**options)
    except ValueError as error:
        raise RequestError([f"HyperParameters: {error}"]) from None


def _convert(text: str, declared: Any) -> Any:
    types = typing.get_args(declared) or (declared,)
    text = text.strip()
    if text.startswith('"'):
        with contextlib.suppress(ValueError):
            text = json.loads(text)
    if type(None) in types and text in ("None", "null"):
        return None
    kind = next(kind for kind in types if kind is not type(None))
    try:
        return _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        raise ValueError(f"must be {_EXPECTED[kind]}, not {text!r}") from None
