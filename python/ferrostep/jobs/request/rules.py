"""The rules that SageMaker documents in prose, which its service model does not carry."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Members = Mapping[str, Any]
"""A request, or a part of one, in boto3's spelling."""

UNFINISHED = ("InProgress", "Stopping")
"""The values of ``TrainingJobStatus`` after which another follows."""

FILE_SCHEME = "file://"
S3_SCHEME = "s3://"
DEFAULT_RUNTIME_SECONDS = 24 * 3600
MAX_RUNTIME_SECONDS = 28 * DEFAULT_RUNTIME_SECONDS


def cross_field_faults(request: Members) -> Iterator[str]:
    """The faults of a request whose types are right but whose members may be missing."""
    algorithm = request.get("AlgorithmSpecification")
    if algorithm is not None and ("TrainingImage" in algorithm) == ("AlgorithmName" in algorithm):
        yield "AlgorithmSpecification: needs exactly one of TrainingImage and AlgorithmName"
    yield from _time_faults(request)
    yield from _resource_faults(request)
    yield from _repeats(request.get("Tags", []), "Tags", "Key")
    yield from _repeats(request.get("InputDataConfig", []), "InputDataConfig", "ChannelName")
    for path, channel in channels_of(request):
        yield from _channel_faults(channel, input_mode(request, channel), path)


def channels_of(request: Members) -> Iterator[tuple[str, Members]]:
    """Each input channel, with its path in the request."""
    for index, channel in enumerate(request.get("InputDataConfig", [])):
        yield f"InputDataConfig[{index}]", channel


def input_mode(request: Members, channel: Members) -> str:
    """A channel's own input mode, or else the job's."""
    default = request.get("AlgorithmSpecification", {}).get("TrainingInputMode", "File")
    return str(channel.get("InputMode", default))


def is_sharded(channel: Members) -> bool:
    """Whether each host gets only a part of the channel's files."""
    source = channel["DataSource"].get("S3DataSource", {})
    return bool(source.get("S3DataDistributionType") == "ShardedByS3Key")


def runtime_limit(request: Members) -> int:
    """The seconds for which the job may run."""
    stopping = request.get("StoppingCondition", {})
    return int(stopping.get("MaxRuntimeInSeconds", DEFAULT_RUNTIME_SECONDS))


def uris_in(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """The path and URI of every storage location in a request."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from uris_in(item, f"{path}[{index}]")
    elif isinstance(value, Mapping):
        for name, member in value.items():
            where = f"{path}.{name}" if path else name
            if name in ("S3Uri", "S3OutputPath"):
                yield where, member
            elif name != "Environment" and not name.endswith("Parameters"):  # The user's maps.
                yield from uris_in(member, where)


def _time_faults(request: Members) -> Iterator[str]:
    runtime = runtime_limit(request)
    if runtime > MAX_RUNTIME_SECONDS:
        yield f"StoppingCondition.MaxRuntimeInSeconds: must be at most {MAX_RUNTIME_SECONDS}"
    path = "StoppingCondition.MaxWaitTimeInSeconds"
    wait = request.get("StoppingCondition", {}).get("MaxWaitTimeInSeconds")
    spot = request.get("EnableManagedSpotTraining")
    if wait is None:
        if spot:
            yield f"{path}: is required with EnableManagedSpotTraining"
    elif not spot and "RetryStrategy" not in request:
        yield f"{path}: needs EnableManagedSpotTraining or RetryStrategy"
    elif wait < runtime:
        yield f"{path}: must be at least MaxRuntimeInSeconds ({runtime}), not {wait}"


def _resource_faults(request: Members) -> Iterator[str]:
    resources = request.get("ResourceConfig", {})
    spot = "EnableManagedSpotTraining"
    in_use = {name for name, value in {**request, **resources}.items() if value}
    exclusions = {
        "KeepAlivePeriodInSeconds": (spot, "InstanceGroups"),
        "InstancePreferences": (spot, "InstanceType", "InstanceGroups", "InstancePlacementConfig"),
    }
    for name, rivals in exclusions.items():
        for rival in rivals:
            if {name, rival} <= in_use:
                yield f"ResourceConfig.{name}: cannot be combined with {rival}"
    for name in ("SelectedInstanceType", "SelectedInstanceCount"):
        if name in resources:
            yield f"ResourceConfig.{name}: appears only in replies"


def _repeats(items: Sequence[Members], path: str, key: str) -> Iterator[str]:
    for value, count in Counter(item[key] for item in items if key in item).items():
        if count > 1:
            yield f"{path}: {key} {value!r} appears {count} times"


def _channel_faults(channel: Members, mode: str, path: str) -> Iterator[str]:
    if channel.get("ChannelName") in (".", ".."):
        yield f"{path}.ChannelName: {channel['ChannelName']!r} cannot name a folder"
    source = channel.get("DataSource", {})
    if "DataSource" in channel and len(source) != 1:
        yield f"{path}.DataSource: needs exactly one source, such as S3DataSource"
    data_type = source.get("S3DataSource", {}).get("S3DataType", "S3Prefix")
    type_path = "DataSource.S3DataSource.S3DataType"
    for name, value, piped_value in (
        ("CompressionType", channel.get("CompressionType"), "Gzip"),
        ("RecordWrapperType", channel.get("RecordWrapperType"), "RecordIO"),
        (type_path, data_type, "AugmentedManifestFile"),
    ):
        if value == piped_value and mode != "Pipe":
            yield f"{path}.{name}: {value} needs Pipe input mode"
    if mode == "FastFile" and data_type != "S3Prefix":
        yield f"{path}.{type_path}: FastFile input mode needs S3Prefix"
    if mode != "File" and "FileSystemDataSource" in source:
        yield f"{path}.DataSource.FileSystemDataSource: needs File input mode"
