"""`train`. Its options are the fields of `Recipe`."""

import argparse
import dataclasses
import typing
from typing import Any

from .._core import TrainingConfig
from .._files import check_output
from ..recipe import MODELS, Recipe
from .data import DATA_HELP, add_reading_options, read_examples
from .output import add_json_flag, show

_OPTIONS = [field for field in dataclasses.fields(Recipe) if field.name != "model"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("data", nargs="+", metavar="DATA", help=DATA_HELP)
    parser.add_argument("--out", required=True, metavar="MODEL", help="where to save the model")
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
    parser.add_argument("--plot", metavar="IMAGE", help="draw the loss curves")
    parser.add_argument("--tensorboard", metavar="FOLDER", help="write TensorBoard logs")
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a bar (default: in a terminal)",
    )
    parser.add_argument(
        "--sharded", action="store_true", help="under torchrun: DATA is this rank's own part"
    )
    add_reading_options(parser)
    add_json_flag(parser)
    group = parser.add_argument_group("training options")
    for field in _OPTIONS:
        kind: Any = (typing.get_args(field.type) or (field.type,))[0]
        text = field.metadata["help"] + (
            "" if field.default is None else f" (default: {field.default})"
        )
        how: dict[str, Any] = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "NAME")}
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        group.add_argument(f"--{field.name.replace('_', '-')}", help=text, **how)
    parser.set_defaults(run=_train)


def _train(arguments: argparse.Namespace) -> None:
    fields: dict[str, Any] = {}
    if arguments.config is not None:
        fields = TrainingConfig.read(arguments.config).to_dict()
        check_output(arguments.out, [arguments.config])
    given = {field.name: getattr(arguments, field.name) for field in _OPTIONS}
    fields.update({name: value for name, value in given.items() if value is not None})
    summary = Recipe(arguments.model, **fields).run(
        arguments.data,
        arguments.out,
        validation=arguments.validation,
        checkpoint=arguments.checkpoint,
        tensorboard=arguments.tensorboard,
        plot=arguments.plot,
        sharded=arguments.sharded,
        progress=arguments.progress,
        read=lambda paths: read_examples(paths, arguments),
        save_if_stopped=False,
    )
    if summary.pop("rank") == 0:
        show(summary, arguments.json)
