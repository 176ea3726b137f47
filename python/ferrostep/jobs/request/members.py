"""SageMaker's CreateTrainingJob request as a validated Python object."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

from .rules import Members, cross_field_faults
from .schema import RequestError, normalize, snake_case

MAX_REQUEST_BYTES = 4 << 20
REDACTED = "<redacted>"


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class CreateTrainingJobRequest:
    """One training job, described in SageMaker's own format.

    Members may be spelt in PascalCase or snake_case at any depth. Attributes hold them as boto3
    spells them, and are None when not set. Keys of your own maps, such as hyperparameters, are
    never recased. ``file://`` URIs are accepted wherever S3 ones are, for local runs.

    Raises:
        RequestError: a ValueError that lists every fault, each with its path.

    Examples:
        >>> from ferrostep.jobs import CreateTrainingJobRequest
        >>> request = CreateTrainingJobRequest(
        ...     training_job_name="first",
        ...     role_arn="arn:aws:iam::123456789012:role/training",
        ...     output_data_config={"s3_output_path": "s3://bucket/models"},
        ... )
        >>> request.replace(training_job_name="second").to_boto3()["TrainingJobName"]
        'second'
        >>> request.output_data_config
        {'S3OutputPath': 's3://bucket/models'}
    """

    training_job_name: str
    role_arn: str
    output_data_config: dict[str, Any]
    algorithm_specification: dict[str, Any] | None = None
    checkpoint_config: dict[str, Any] | None = None
    debug_hook_config: dict[str, Any] | None = None
    debug_rule_configurations: list[dict[str, Any]] | None = None
    enable_inter_container_traffic_encryption: bool | None = None
    enable_managed_spot_training: bool | None = None
    enable_network_isolation: bool | None = None
    environment: dict[str, str] | None = None
    experiment_config: dict[str, Any] | None = None
    hyper_parameters: dict[str, str] | None = None
    infra_check_config: dict[str, Any] | None = None
    input_data_config: list[dict[str, Any]] | None = None
    mlflow_config: dict[str, Any] | None = None
    model_package_config: dict[str, Any] | None = None
    profiler_config: dict[str, Any] | None = None
    profiler_rule_configurations: list[dict[str, Any]] | None = None
    remote_debug_config: dict[str, Any] | None = None
    resource_config: dict[str, Any] | None = None
    retry_strategy: dict[str, Any] | None = None
    serverless_job_config: dict[str, Any] | None = None
    session_chaining_config: dict[str, Any] | None = None
    stopping_condition: dict[str, Any] | None = None
    tags: list[dict[str, Any]] | None = None
    tensor_board_output_config: dict[str, Any] | None = None
    vpc_config: dict[str, Any] | None = None

    def __init__(self, /, **members: Any) -> None:
        # Members that only a newer botocore knows become attributes like the rest.
        vars(self).update({snake_case(name): value for name, value in _checked(members).items()})

    @classmethod
    def from_dict(cls, members: Mapping[str, Any]) -> Self:
        """Build a request from a mapping in either spelling."""
        return cls(**members)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what ``aws sagemaker create-training-job --cli-input-json`` reads, up to 4 MiB."""
        if len(text) > MAX_REQUEST_BYTES:
            raise ValueError(f"a request may be at most {MAX_REQUEST_BYTES >> 20} MiB")
        if isinstance(text, str):
            text = text.removeprefix("\ufeff")
        try:
            members = json.loads(text, object_pairs_hook=_without_repeats)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"the request is not valid JSON: {error}") from None
        except RecursionError:
            raise ValueError("the request is nested far deeper than any field allows") from None
        if not isinstance(members, dict):
            raise ValueError("the request must be a JSON object")
        return cls(**members)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Read a JSON file. Errors name the file."""
        with open(path, "rb") as file:
            text = file.read(MAX_REQUEST_BYTES + 1)
        try:
            return cls.from_json(text)
        except RequestError as error:
            raise RequestError(error.faults, f"{path}: {error.summary}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def to_boto3(self) -> dict[str, Any]:
        """A fresh copy of the keyword arguments for boto3's ``create_training_job``."""
        return _checked(vars(self))  # Checked again, because the nested dicts can be edited.

    def to_dict(self) -> dict[str, Any]:
        """The same as `to_boto3`."""
        return self.to_boto3()

    def to_json(self) -> str:
        """The AWS CLI's JSON for this request, environment values included."""
        return json.dumps(self.to_boto3(), indent=2)

    def replace(self, /, **members: Any) -> Self:
        """A copy with some top-level members replaced; None removes one."""
        changes = {snake_case(name): value for name, value in members.items()}
        return type(self)(**vars(self) | changes)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CreateTrainingJobRequest):
            return NotImplemented
        return vars(self) == vars(other)

    def __repr__(self) -> str:
        shown = redacted(vars(self), "environment")
        arguments = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        return f"{type(self).__name__}({arguments})"


def members_of(request: CreateTrainingJobRequest) -> dict[str, Any]:
    """`request.to_boto3()`, with a clear error for an argument that is not a request."""
    if not isinstance(request, CreateTrainingJobRequest):
        raise TypeError(f"expected a CreateTrainingJobRequest, not {type(request).__name__}")
    return request.to_boto3()


def redacted(members: Members, key: str = "Environment") -> dict[str, Any]:
    """A shallow copy of a request or description, without its environment's values."""
    hidden = {key: dict.fromkeys(members[key], REDACTED)} if key in members else {}
    return {**members, **hidden}


def without_values(text: str, values: Iterable[str]) -> str:
    """`text`, with each of an environment's `values` hidden."""
    for value in sorted(filter(None, values), key=len, reverse=True):
        text = text.replace(value, REDACTED)
    return text


def _checked(members: Members) -> dict[str, Any]:
    request, faults, spoilt = normalize(members)
    faults.extend(cross_field_faults(request, spoilt))
    if faults:
        raise RequestError(faults)
    return request


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} appears twice in one object")
        members[key] = value
    return members
