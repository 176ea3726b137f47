"""Results on standard output, for people or for programs."""

import argparse
from collections.abc import Iterator, Mapping
from typing import Any

from .._json import result_to_json


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def printable(text: str) -> str:
    """Escape control characters, so that users' text cannot break lines or drive a terminal."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list) and value and all(isinstance(item, float) for item in value):
        return " ".join(map(_text, value))
    return "none" if value in (None, {}) else str(value)


def _lines(result: Mapping[str, Any], indent: str) -> Iterator[str]:
    width = min(max(map(len, result), default=0), 40)
    for key, value in result.items():
        if isinstance(value, Mapping) and value:
            yield indent + printable(key)
            yield from _lines(value, indent + "  ")
        else:
            yield f"{indent}{printable(key):<{width}}  {printable(_text(value))}"


def show(result: Mapping[str, Any], as_json: bool) -> None:
    print(result_to_json(result) if as_json else "\n".join(_lines(result, "")))
