"""Recognizes requests for ferrostep's own image, and checks what they ask of its trainer."""

from collections.abc import Iterator

from .hyperparameters import recipe_from_hyperparameters
from .request.rules import Members, channels_of, input_mode, is_sharded
from .request.schema import RequestError
from .request.script import PROGRAM, program_of

REPOSITORY = "ferrostep"


def uses_trainer(request: Members) -> bool:
    """Whether the job runs ferrostep's trainer: our image, with its own entry point."""
    algorithm = request.get("AlgorithmSpecification", {})
    last_part = algorithm.get("TrainingImage", "").partition("@")[0].rpartition("/")[2]
    return last_part.partition(":")[0] == REPOSITORY and "ContainerEntrypoint" not in algorithm


def trainer_faults(request: Members) -> Iterator[str]:
    """What the trainer would reject, found before any host starts. Nothing for other programs."""
    if not uses_trainer(request):
        return
    if program_of(request) is not None:
        yield (
            f"HyperParameters.{PROGRAM}: ferrostep's image runs only its trainer; to run a script,"
            " name a framework's image"
        )
        return
    sharded = {item["ChannelName"]: is_sharded(item) for _, item in channels_of(request)}
    try:
        recipe_from_hyperparameters(request.get("HyperParameters", {}), "model" in sharded)
    except RequestError as error:
        yield from error.faults
    if request["AlgorithmSpecification"].get("ContainerArguments", ["train"]) != ["train"]:
        yield "AlgorithmSpecification.ContainerArguments: the trainer takes only HyperParameters"
    if "train" not in sharded:
        yield "InputDataConfig: the trainer needs a channel named train"
    elif sharded.get("validation") and not sharded["train"]:
        yield "InputDataConfig: validation can be ShardedByS3Key only if train is too"
    if sharded.get("model"):
        yield "InputDataConfig: every host needs the whole model, so it cannot be ShardedByS3Key"
    for path, channel in channels_of(request):
        if channel["ChannelName"] not in ("train", "validation", "model"):
            yield f"{path}.ChannelName: the trainer reads only train and validation, and a model"
        if input_mode(request, channel) == "Pipe":
            yield f"{path}: the trainer reads files; use File or FastFile input mode, not Pipe"
