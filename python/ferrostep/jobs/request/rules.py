"""The rules that SageMaker documents in prose, which its service model does not carry."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

Members = Mapping[str, Any]
"""A request, or a part of one, in boto3's spelling."""

UNFINISHED = ("InProgress", "Stopping")
"""The values of ``TrainingJobStatus`` after which another follows."""

FILE_SCHEME = "file://"
S3_SCHEME = "s3://"
DEFAULT_RUNTIME_SECONDS = 24 * 3600
MAX_RUNTIME_SECONDS = 28 * DEFAULT_RUNTIME_SECONDS
_DATA_TYPE = "DataSource.S3DataSource.S3DataType"


def cross_field_faults(request: Members, spoilt: Collection[str]) -> Iterator[str]:
    """The faults of a request whose types are right but whose members may be missing.

    A rule says nothing if it rests on one of the `spoilt` paths, whose own fault is the true one.
    """

    def sound(*paths: str) -> bool:
        return not any(f"{path}.".startswith(f"{bad}.") for path in paths for bad in spoilt)

    algorithm = request.get("AlgorithmSpecification")
    choices = ("TrainingImage", "AlgorithmName")
    if (
        algorithm is not None
        and len(algorithm.keys() & choices) != 1
        and sound(*(f"AlgorithmSpecification.{name}" for name in choices))
    ):
        yield "AlgorithmSpecification: needs exactly one of TrainingImage and AlgorithmName"
    yield from _time_faults(request, sound)
    yield from _resource_faults(request)
    yield from repeats(request.get("Tags", []), "Tags", "Key")
    yield from repeats(request.get("InputDataConfig", []), "InputDataConfig", "ChannelName")
    for path, channel in channels_of(request):
        if channel.get("ChannelName") in (".", ".."):
            yield f"{path}.ChannelName: {channel['ChannelName']!r} cannot name a folder"
        has_bad_source = any(bad.startswith(f"{path}.DataSource") for bad in spoilt)
        if len(channel.get("DataSource", {})) != 1 and not has_bad_source:
            yield f"{path}.DataSource: needs exactly one source, such as S3DataSource"
        mode_paths = [f"{path}.InputMode", f"{path}.{_DATA_TYPE}"]
        if "InputMode" not in channel:
            mode_paths.append("AlgorithmSpecification.TrainingInputMode")
        if sound(*mode_paths):
            yield from _mode_faults(channel, input_mode(request, channel), path)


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


def _time_faults(request: Members, sound: Callable[..., bool]) -> Iterator[str]:
    runtime, runtime_path = runtime_limit(request), "StoppingCondition.MaxRuntimeInSeconds"
    if runtime > MAX_RUNTIME_SECONDS and sound(runtime_path):
        yield f"{runtime_path}: must be at most {MAX_RUNTIME_SECONDS}"
    path = "StoppingCondition.MaxWaitTimeInSeconds"
    if not sound(path, "EnableManagedSpotTraining", "RetryStrategy"):
        return
    wait = request.get("StoppingCondition", {}).get("MaxWaitTimeInSeconds")
    spot = request.get("EnableManagedSpotTraining")
    if wait is None:
        if spot:
            yield f"{path}: is required with EnableManagedSpotTraining"
    elif not spot and "RetryStrategy" not in request:
        yield f"{path}: needs EnableManagedSpotTraining or RetryStrategy"
    elif wait < runtime <= MAX_RUNTIME_SECONDS and sound(runtime_path):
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


def repeats(items: Sequence[Members], path: str, key: str) -> Iterator[str]:
    """A fault for each value of `key` that several items have."""
    for value, count in Counter(item[key] for item in items if key in item).items():
        if count > 1:
            yield f"{path}: {key} {value!r} appears {count} times"


def _mode_faults(channel: Members, mode: str, path: str) -> Iterator[str]:
    source = channel.get("DataSource", {})
    data_type = source.get("S3DataSource", {}).get("S3DataType", "S3Prefix")
    for name, value, piped_value in (
        ("CompressionType", channel.get("CompressionType"), "Gzip"),
        ("RecordWrapperType", channel.get("RecordWrapperType"), "RecordIO"),
        (_DATA_TYPE, data_type, "AugmentedManifestFile"),
    ):
        if value == piped_value and mode != "Pipe":
            yield f"{path}.{name}: {value} needs Pipe input mode"
    if mode == "FastFile" and data_type != "S3Prefix":
        yield f"{path}.{_DATA_TYPE}: FastFile input mode needs S3Prefix"
    if mode != "File" and "FileSystemDataSource" in source:
        yield f"{path}.DataSource.FileSystemDataSource: needs File input mode"
