"""Converts between the trainer's typed options and SageMaker's string hyperparameters."""

import ast
import contextlib
import json
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..recipe import Recipe, parse_columns, parse_widths
from .request import RequestError, suggestion

# Added by the SageMaker SDK and by tuning jobs, for their own use.
_RESERVED_PREFIXES = ("sagemaker_", "_tuning_")
_BOOLEANS = {"true": True, "false": False}
_EXPECTED = {int: "an integer", float: "a number", bool: "true or false"}


def to_hyperparameters(options: Mapping[str, Any]) -> dict[str, str]:
    """Write options as text that `recipe_from_hyperparameters` reads back exactly."""
    return {
        name: json.dumps(value) if isinstance(value, dict | list | tuple) else str(value)
        for name, value in options.items()
    }


def recipe_from_hyperparameters(
    hyperparameters: Mapping[str, str], has_model: bool = False
) -> Recipe:
    """Convert each hyperparameter to the declared type of the option that it names.

    Values may be plain (``router``, ``False``, ``None``) or JSON (``"router"``, ``false``,
    ``null``), which covers every way in which the SageMaker SDKs write them.
    ``columns`` may also be ``embedding=vector,quality=``. `has_model` says that the job starts
    from a saved model.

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
        recipe = Recipe(**options)
        recipe.check_start(has_model)
    except ValueError as error:
        raise RequestError([f"HyperParameters: {error}"]) from None
    return recipe


def _convert(text: str, declared: Any) -> Any:
    is_choice = typing.get_origin(declared) is Literal
    types = (str,) if is_choice else typing.get_args(declared) or (declared,)
    text = text.strip()
    if text.startswith('"'):
        with contextlib.suppress(ValueError):
            text = json.loads(text)
    if type(None) in types and text in ("None", "null"):
        return None
    kind = next(kind for kind in types if kind is not type(None))
    if kind == Sequence[int]:
        return parse_widths(text)
    if typing.get_origin(kind) in (Mapping, Sequence):
        return _collection(text, dict if typing.get_origin(kind) is Mapping else list)
    try:
        return _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        raise ValueError(f"must be {_EXPECTED[kind]}, not {text!r}") from None


def _collection(text: str, kind: type) -> Any:
    """Names as JSON, as Python prints them, or with commas between."""
    if not text.startswith(("{", "[", "(")):
        items = [item.strip() for item in text.split(",") if item.strip()]
        return parse_columns(items) if kind is dict else items
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            value = parse(text)
            names = value.values() if isinstance(value, dict) else value
            is_text = all(
                isinstance(name, str) or (name is None and kind is dict) for name in names
            )
            if is_text and isinstance(value, dict) == (kind is dict):
                return kind(value)
    raise ValueError(
        f"must be a JSON {'object' if kind is dict else 'list'} of names, not {text!r}"
    )
