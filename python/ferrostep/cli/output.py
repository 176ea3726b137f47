"""Results on standard output, for people or for programs."""

import argparse
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def printable(text: str) -> str:
    """Escape control characters, so that users' text cannot break lines or drive a terminal."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def _finite(value: Any) -> Any:
    """JSON has no infinity; like serde, we write null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _lines(result: Mapping[str, Any], indent: str) -> Iterator[str]:
    width = min(max(map(len, result), default=0), 40)
    for key, value in result.items():
        if isinstance(value, Mapping) and value:
            yield indent + printable(key)
            yield from _lines(value, indent + "  ")
        else:
            text = (
                f"{value:.6g}"
                if isinstance(value, float)
                else "none"
                if value in (None, {})
                else str(value)
            )
            yield f"{indent}{printable(key):<{width}}  {printable(text)}"


def show(result: Mapping[str, Any], as_json: bool) -> None:
    print(json.dumps(_finite(result)) if as_json else "\n".join(_lines(result, "")))
