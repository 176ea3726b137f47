"""`train`. Its options are the fields of `Recipe`."""

import argparse
import dataclasses
import json
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from .._core import Model, TrainingConfig
from .._files import check_output
from ..recipe import MODELS, Recipe, parse_columns, parse_widths
from .data import DATA_HELP
from .output import add_json_flag, show

_OPTIONS = [field for field in dataclasses.fields(Recipe) if field.name != "model"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar=f"{{{','.join(MODELS)}}}", help="the kind of model; optional with --from"
    )
    parser.add_argument("data", nargs="*", metavar="DATA", help=DATA_HELP)
    parser.add_argument("--out", required=True, metavar="MODEL", help="where to save the model")
    parser.add_argument(
        "--from", dest="start_from", metavar="MODEL", help="a saved model to train further"
    )
    parser.add_argument(
        "--config", metavar="FILE", help="a TrainingConfig as JSON; options override it"
    )
    parser.add_argument(
        "--validation",
        action="append",
        default=[],
        metavar="DATA",
        help="examples to measure after each epoch",
    )
    parser.add_argument(
        "--checkpoint", metavar="FOLDER", help="save here as it goes, and resume from here"
    )
    parser.add_argument("--tensorboard", metavar="FOLDER", help="write TensorBoard logs")
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a bar (default: in a terminal)",
    )
    parser.add_argument(
        "--sharded", action="store_true", help="under torchrun: DATA is this rank's own part"
    )
    add_json_flag(parser)
    group = parser.add_argument_group("training options")
    for field in _OPTIONS:
        flag = field.metadata.get("flag", f"--{field.name.replace('_', '-')}")
        text = field.metadata["help"] + (
            "" if field.default is None else f" (default: {field.default})"
        )
        group.add_argument(flag, dest=field.name, help=text, **_parsing(field))
    parser.set_defaults(run=_train)


def _parsing(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """How argparse reads a field. The recipe judges the value."""
    kinds = typing.get_args(field.type) or (field.type,)
    if typing.get_origin(field.type) is Literal:
        return {"metavar": f"{{{','.join(kinds)}}}"}
    if kinds[0] is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kinds[0] == Sequence[int]:
        return {"type": _widths, "metavar": field.metadata["metavar"]}
    if typing.get_origin(kinds[0]) is not None:
        return {"action": "append", "metavar": field.metadata["metavar"]}
    metavar = field.metadata.get("metavar", "N" if kinds[0] is int else "X")
    return {"type": kinds[0], "metavar": metavar}


def _widths(text: str) -> list[int]:
    try:
        return parse_widths(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _configured(path: str) -> dict[str, Any]:
    """The settings that a file gives. Those that it leaves out are still the model's to choose."""
    text = Path(path).read_bytes()
    try:
        config = TrainingConfig.from_json(text)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return {name: value for name, value in config.to_dict().items() if name in json.loads(text)}


def _train(arguments: argparse.Namespace) -> None:
    kind, data = arguments.model, arguments.data
    if kind not in MODELS and arguments.start_from is not None:
        kind, data = Model.load(arguments.start_from).kind(), [kind, *data]
    if not data:
        raise ValueError(f"name a kind of model ({', '.join(MODELS)}) and then the data")
    fields: dict[str, Any] = {}
    if arguments.config is not None:
        fields = _configured(arguments.config)
        check_output(arguments.out, [arguments.config])
    arguments.columns = arguments.columns and parse_columns(arguments.columns)
    given = {field.name: getattr(arguments, field.name) for field in _OPTIONS}
    fields.update({name: value for name, value in given.items() if value is not None})
    summary = Recipe(kind, **fields).run(
        data,
        arguments.out,
        start_from=arguments.start_from,
        validation=arguments.validation,
        checkpoint=arguments.checkpoint,
        tensorboard=arguments.tensorboard,
        sharded=arguments.sharded,
        progress=arguments.progress,
        save_if_stopped=False,
    )
    if not arguments.json:
        summary.get("chosen", {}).pop("held_out_loss", None)
    if summary["rank"] == 0:
        show({name: value for name, value in summary.items() if name != "rank"}, arguments.json)
