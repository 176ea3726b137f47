"""Builds the request for a job that runs ferrostep's trainer."""

import os
from pathlib import Path
from typing import Any, Literal, TypeAlias

from .._core import TrainingConfig
from .aws.policy import PLACEHOLDER_ROLE
from .hyperparameters import recipe_from_hyperparameters, to_hyperparameters
from .image import REPOSITORY
from .request.members import CreateTrainingJobRequest
from .request.rules import DEFAULT_RUNTIME_SECONDS

Place: TypeAlias = str | os.PathLike[str]

_METRICS = {"train:loss": "loss", "validation:loss": "validation_loss"}


def build_request(
    name: str,
    model: Literal["tokenizer", "router", "scorer"],
    config: TrainingConfig | None = None,
    *,
    train: Place,
    output: Place,
    validation: Place | None = None,
    start_from: Place | None = None,
    checkpoint: Place | None = None,
    image: str = REPOSITORY,
    role_arn: str = PLACEHOLDER_ROLE,
    instance_type: str = "ml.c5.xlarge",
    instance_count: int = 1,
    volume_gb: int = 30,
    sharded: bool = False,
    max_runtime_seconds: int = DEFAULT_RUNTIME_SECONDS,
    **options: Any,
) -> CreateTrainingJobRequest:
    """Describe a job that trains a ``tokenizer``, ``router`` or ``scorer``.

    Locations are paths or ``s3://`` URIs. Set any other field with the result's `replace`.

    Args:
        start_from: a saved model, or an earlier job's ``model.tar.gz``, to train further.
        checkpoint: where the job keeps its progress, and resumes from.
        image: the default serves only for local runs, as does that of `role_arn`.
        sharded: give each host its own part of the training files.
        options: further hyperparameters, such as ``embed_dim``. They win over `config`.

    Examples:
        >>> from ferrostep import jobs
        >>> request = jobs.build_request(
        ...     "router-1", "router", train="s3://bucket/train/", output="out", num_epochs=20
        ... )
        >>> request.hyper_parameters
        {'model': 'router', 'num_epochs': '20'}
    """
    settings = {"model": model, **(config.to_dict() if config else {}), **options}
    hyperparameters = to_hyperparameters(settings)
    # Fail here, not on a rented machine.
    recipe_from_hyperparameters(hyperparameters, has_model=start_from is not None)
    channels = [_channel("train", train, sharded=sharded)]
    if validation is not None:
        channels.append(_channel("validation", validation, sharded=False))
    if start_from is not None:
        channels.append(_channel("model", start_from, sharded=False))
    return CreateTrainingJobRequest(
        training_job_name=name,
        role_arn=role_arn,
        hyper_parameters=hyperparameters,
        algorithm_specification={
            "TrainingImage": image,
            "TrainingInputMode": "File",
            "MetricDefinitions": [
                {"Name": metric, "Regex": rf" {word}=(\S+)"} for metric, word in _METRICS.items()
            ],
        },
        input_data_config=channels,
        output_data_config={"S3OutputPath": _uri(output)},
        checkpoint_config=None if checkpoint is None else {"S3Uri": _uri(checkpoint)},
        resource_config={
            "InstanceType": instance_type,
            "InstanceCount": instance_count,
            "VolumeSizeInGB": volume_gb,
        },
        stopping_condition={"MaxRuntimeInSeconds": max_runtime_seconds},
    )


def _channel(name: str, place: Place, *, sharded: bool) -> dict[str, Any]:
    source = {
        "S3DataType": "S3Prefix",
        "S3Uri": _uri(place),
        "S3DataDistributionType": "ShardedByS3Key" if sharded else "FullyReplicated",
    }
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}


def _uri(place: Place) -> str:
    return place if isinstance(place, str) and "://" in place else Path(place).absolute().as_uri()
