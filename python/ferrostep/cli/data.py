"""`inspect` and `convert`, and the options of every command that reads examples."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from .._files import StrPath, check_output
from ..examples import ExampleSet
from ..examples.formats import find_files, format_to_write
from ..examples.loading import Storage
from ..examples.selection import FIELDS, VECTOR_FIELDS
from ..models import load
from .output import add_json_flag, show

DATA_HELP = (
    ".jsonl or .json (either gzipped), .parquet or .arrow files, or folders or patterns of them"
)
_MOST_SHOWN = 20


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--on-error",
        choices=["raise", "skip"],
        default="raise",
        help="skip leaves bad examples out and reports them",
    )
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="FIELD=NAME",
        help="the column or key that holds a field; with no NAME, its default",
    )
    parser.add_argument(
        "--extra",
        action="append",
        default=[],
        metavar="NAME",
        help="a further column or key to keep; NEW=NAME renames it",
    )
    parser.add_argument(
        "--storage",
        choices=get_args(Storage),
        default="auto",
        help="where the examples are kept; auto is memory while they fit, and otherwise disk",
    )


def read_examples(
    paths: Sequence[StrPath], arguments: argparse.Namespace, *, inputs_only: bool = False
) -> ExampleSet:
    """With `inputs_only`, only the vectors are read, and whatever the options name."""
    if malformed := [pair for pair in arguments.column if "=" not in pair]:
        raise ValueError(f"--column takes FIELD=NAME, got {malformed[0]!r}")
    columns = {
        field: name or None for field, name in (pair.split("=", 1) for pair in arguments.column)
    }
    if inputs_only:
        columns = {field: None for field in FIELDS if field not in VECTOR_FIELDS} | columns
    extras = {pair.partition("=")[0]: pair.partition("=")[2] or pair for pair in arguments.extra}
    return ExampleSet.read(
        paths,
        columns=columns,
        extras=extras,
        storage=arguments.storage,
        on_error=arguments.on_error,
    )


def add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help=f"{DATA_HELP}; or a .safetensors model"
    )
    add_reading_options(parser)
    add_json_flag(parser)
    parser.set_defaults(run=_inspect)


def _commonest(counts: dict[str, int]) -> dict[str, Any]:
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    rest = ranked[_MOST_SHOWN:]
    others = (
        {f"({len(rest)} more of {len(ranked)})": sum(count for _, count in rest)} if rest else {}
    )
    return {**dict(ranked[:_MOST_SHOWN]), **others}


def _inspect(arguments: argparse.Namespace) -> None:
    if len(arguments.files) == 1 and Path(arguments.files[0]).suffix == ".safetensors":
        model = load(arguments.files[0])
        names = ("input_dim", "embed_dim", "features", "routes", "seed")
        summary: dict[str, Any] = {
            "model": type(model).__name__,
            **{name: getattr(model, name) for name in names if hasattr(model, name)},
        }
    else:
        summary = dict(read_examples(arguments.files, arguments).summary())
        if not arguments.json:
            summary.update(routes=_commonest(summary["routes"]), tags=_commonest(summary["tags"]))
    show(summary, arguments.json)


def add_convert_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="IN", help=DATA_HELP)
    parser.add_argument("out", metavar="OUT", help="the file to write; its name gives the format")
    add_reading_options(parser)
    add_json_flag(parser)
    parser.set_defaults(run=_convert)


def _convert(arguments: argparse.Namespace) -> None:
    format_to_write(arguments.out)
    files = find_files(arguments.inputs)
    # In place, skipped rows and columns that are not an example's would be lost for good.
    check_output(arguments.out, [*files])
    examples = read_examples(files, arguments)
    examples.write(arguments.out)
    show(
        {"out": arguments.out, "rows": len(examples), "skipped": examples.skipped.count},
        arguments.json,
    )
