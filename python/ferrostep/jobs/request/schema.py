"""Checks a request against botocore's description of the SageMaker API.

boto3's own validator skips maximums, patterns and enums, and quotes the values it rejects, so
this module walks the shapes itself.
"""

import difflib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from ..._extras import require

MAX_FAULTS = 100
_MAX_QUOTED = 80
_INTEGER_BITS = {"integer": 32, "long": 64}
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "structure": ((Mapping,), "an object"),
    "map": ((Mapping,), "an object"),
    "list": ((list, tuple), "a list"),
    "string": ((str,), "a string"),
    "boolean": ((bool,), "true or false"),
    "integer": ((int,), "an integer"),
    "long": ((int,), "an integer"),
    "float": ((int, float), "a number"),
    "double": ((int, float), "a number"),
}


class RequestError(ValueError):
    """A request that cannot be used. `faults` holds one ``path: problem`` line for each reason."""

    def __init__(self, faults: Iterable[str], summary: str = "invalid request") -> None:
        self.faults = tuple(faults)
        self.summary = summary
        super().__init__(self.faults, summary)

    def __str__(self) -> str:
        return "\n  ".join([f"{self.summary}:", *self.faults])


@functools.cache
def operation(name: str) -> Any:
    """The installed botocore's model of one SageMaker operation."""
    return _service().operation_model(name)


@functools.cache
def _service() -> Any:
    # The bare loader needs no credentials, region or configuration file.
    loader = require("botocore.loaders", "aws").Loader()
    description = loader.load_service_model("sagemaker", "service-2")
    return require("botocore.model", "aws").ServiceModel(description)


def snake_case(member: str) -> str:
    """The snake_case spelling of an API member's name."""
    return str(require("botocore", "aws").xform_name(member))


def suggestion(word: str, choices: Iterable[str]) -> str:
    """``; did you mean X?`` for the choice nearest to `word`, or nothing if none is near."""
    nearest = _nearest(word, choices)
    return f"; did you mean {nearest}?" if nearest else ""


def _nearest(word: str, choices: Iterable[str]) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word[:_MAX_QUOTED].lower(), by_lower_case, n=1)
    return by_lower_case[nearest[0]] if nearest else None


def normalize(members: Mapping[str, Any]) -> tuple[dict[str, Any], list[str], set[str]]:
    """Copy a request into boto3's spelling, and list its faults and the paths that they spoil.

    Values of the wrong type are left out of the copy, so that later checks can trust its types.
    """
    walk = _Walk()
    request = walk.structure(members, operation("CreateTrainingJob").input_shape, "")
    return request, walk.faults, walk.spoilt


def _quoted(text: str) -> str:
    return repr(text if len(text) <= _MAX_QUOTED else text[:_MAX_QUOTED] + "...")


def _path_to(path: str, key: object) -> str:
    name = str(key)
    if not name.isidentifier() or len(name) > _MAX_QUOTED:
        return f"{path}[{_quoted(name)}]"
    return f"{path}.{name}" if path else name


class _Walk:
    def __init__(self) -> None:
        self.faults: list[str] = []
        self.spoilt: set[str] = set()

    def fault(self, path: str, problem: str) -> None:
        if len(self.faults) == MAX_FAULTS:
            raise RequestError(self.faults, f"invalid request (first {MAX_FAULTS} faults)")
        self.faults.append(f"{path}: {problem}")
        self.spoilt.add(path)

    def value(self, value: Any, shape: Any, path: str, *, private: bool = False) -> Any:
        """The checked copy of `value`, or None. A `private` value is never quoted."""
        kind = shape.type_name
        if kind not in _TYPES or getattr(shape, "is_document_type", False):
            return value  # A kind of member that only a newer API has: boto3 checks it.
        types, expected = _TYPES[kind]
        if not isinstance(value, types) or (isinstance(value, bool) and kind != "boolean"):
            found = "null" if value is None else type(value).__name__
            self.fault(path, f"must be {expected}, not {found}")
            return None
        checked: Any = value
        if kind == "structure":
            return self.structure(checked, shape, path)
        if kind == "map":
            return self.map(checked, shape, path)
        if kind == "list":
            return self.list(checked, shape, path)
        if kind == "string":
            self.string(checked, shape, path, private)
        elif kind != "boolean":
            self.number(checked, shape, path)
        return value

    def structure(self, given: Mapping[str, Any], shape: Any, path: str) -> dict[str, Any]:
        spellings = {key: name for name in shape.members for key in (name, snake_case(name))}
        members: dict[str, Any] = {}
        for key, value in given.items():
            name = spellings.get(key)
            if name is None:
                self.fault(_path_to(path, key), "unknown field" + suggestion(str(key), spellings))
                meant = spellings.get(_nearest(str(key), spellings) or "")
                if meant and given.keys().isdisjoint((meant, snake_case(meant))):
                    self.spoilt.add(_path_to(path, meant))
            elif name in members:
                self.fault(_path_to(path, name), "is given in both spellings")
            elif value is not None or path:  # At the top, None is an attribute that is not set.
                members[name] = self.value(value, shape.members[name], _path_to(path, name))
        for name in shape.required_members:
            if name not in members and _path_to(path, name) not in self.spoilt:
                self.fault(_path_to(path, name), "is required")
        return {name: value for name, value in members.items() if value is not None}

    def map(self, given: Mapping[Any, Any], shape: Any, path: str) -> dict[str, Any]:
        self.within(len(given), shape.metadata, path, "number of entries ")
        entries = {}
        for key, value in given.items():
            where = _path_to(path, key)
            checked_key = self.value(key, shape.key, f"{where} (the key)", private=True)
            checked = self.value(value, shape.value, where, private=True)
            if checked_key is not None and checked is not None:
                entries[key] = checked
        return entries

    def list(self, given: Any, shape: Any, path: str) -> Any:
        self.within(len(given), shape.metadata, path, "number of items ")
        items = [self.value(item, shape.member, f"{path}[{i}]") for i, item in enumerate(given)]
        return None if None in items else items

    def string(self, text: str, shape: Any, path: str, private: bool) -> None:
        if not self.within(len(text), shape.metadata, path, "length "):
            return
        subject = "the text" if private else _quoted(text)
        if shape.enum and text not in shape.enum:
            few = f"; use one of {', '.join(shape.enum)}" if len(shape.enum) <= 8 else ""
            self.fault(path, f"{subject} is not allowed{few or suggestion(text, shape.enum)}")
        pattern = shape.metadata.get("pattern")
        if pattern and shape.name == "S3Uri":
            pattern += "|file://.+"
        # The standard `re` cannot compile the \p{...} classes that these patterns use.
        if pattern and not require("regex", "aws").fullmatch(pattern, text):
            self.fault(path, f"{subject} does not match {pattern}")

    def number(self, number: float, shape: Any, path: str) -> None:
        limits = dict(shape.metadata)
        if bits := _INTEGER_BITS.get(shape.type_name):
            limits = {"min": -(2 ** (bits - 1)), "max": 2 ** (bits - 1) - 1} | limits
        self.within(number, limits, path, "")

    def within(self, amount: float, limits: Mapping[str, Any], path: str, what: str) -> bool:
        if amount < limits.get("min", amount):
            self.fault(path, f"{what}must be at least {limits['min']}, not {amount}")
        elif amount > limits.get("max", amount):
            self.fault(path, f"{what}must be at most {limits['max']}, not {amount}")
        else:
            return True
        return False
