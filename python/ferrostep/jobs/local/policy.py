"""Decides what a local run does with each field: honour it, report it as not applied, or refuse.

Whatever is not listed as honoured is reported, so a member that a newer botocore adds cannot be
ignored silently.
"""

import dataclasses
import importlib.util
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from typing import Literal, get_args

from ..image import REPOSITORY, trainer_faults, uses_trainer
from ..request.rules import FILE_SCHEME, Members, channels_of, input_mode, uris_in
from ..request.schema import RequestError
from ..request.script import PROGRAM, SOURCE, toolkit_faults, uses_drivers, uses_toolkit
from ..storage.locations import local_path
from .hosts import instance_count
from .logs import compile_metric
from .processes import isolation_fault
from .scripts import REFUSAL, script_faults

MAX_LOCAL_HOSTS = 64

_HONOURED = {
    "TrainingJobName",
    "HyperParameters",
    "Environment",
    "InputDataConfig",
    "CheckpointConfig",
    "TensorBoardOutputConfig",
    "EnableNetworkIsolation",
    "EnableManagedSpotTraining",
    "RetryStrategy",
}
_PARTLY_HONOURED = {
    "AlgorithmSpecification": {
        "TrainingInputMode",
        "ContainerEntrypoint",
        "ContainerArguments",
        "MetricDefinitions",
    },
    "OutputDataConfig": {"S3OutputPath", "CompressionType"},
    "ResourceConfig": {"InstanceCount"},
    "StoppingCondition": {"MaxRuntimeInSeconds"},
}
_CONSEQUENCES = {
    "RoleArn": "your own permissions apply",
    "VpcConfig": "traffic is not restricted",
    "AlgorithmSpecification.TrainingImage": "not pulled: this machine's programs run",
}
_HONOURED_IN_SOURCE = {"S3DataType", "S3Uri", "S3DataDistributionType"}
_KMS_KEYS = (("OutputDataConfig", "KmsKeyId"), ("ResourceConfig", "VolumeKmsKeyId"))
_TRAFFIC_ENCRYPTION = "EnableInterContainerTrafficEncryption"
Waivable = Literal[
    "OutputDataConfig.KmsKeyId",
    "ResourceConfig.VolumeKmsKeyId",
    "EnableInterContainerTrafficEncryption",
]
WAIVABLE = get_args(Waivable)


@dataclasses.dataclass(frozen=True)
class LocalPlan:
    """The command that each host runs, unless a script's, and the fields that have no effect."""

    command: tuple[str, ...]
    not_applied: tuple[str, ...]


def plan_local(request: Members, waive: Collection[str] = ()) -> LocalPlan:
    """Plan a local run, or raise RequestError with every reason to refuse it."""
    if os.name != "posix":
        raise OSError("local jobs need Linux or macOS; on Windows, use WSL")
    if isinstance(waive, str):
        raise TypeError("waive must be a list of field names, not a string")
    if unknown := sorted(set(waive) - set(WAIVABLE)):
        raise ValueError(f"cannot waive {', '.join(unknown)}; only {', '.join(WAIVABLE)}")
    faults = [
        *_program_faults(request),
        *(trainer_faults(request) if uses_trainer(request) else _script_faults(request)),
        *_metric_faults(request),
        *_storage_faults(request),
        *_host_faults(request),
        *_security_faults(request, waive),
    ]
    if faults:
        raise RequestError(faults, REFUSAL)
    return LocalPlan(_command(request), tuple(_not_applied(request)))


def _command(request: Members) -> tuple[str, ...]:
    algorithm = request["AlgorithmSpecification"]
    if uses_trainer(request):
        # -P keeps files in the working directory from shadowing modules.
        return (sys.executable, "-P", "-m", "ferrostep.jobs.trainer", "train")
    return (*algorithm.get("ContainerEntrypoint", ()), *algorithm.get("ContainerArguments", ()))


def _not_applied(request: Members) -> Iterator[str]:
    for name, value in request.items():
        if name in _PARTLY_HONOURED:
            paths = [f"{name}.{part}" for part in value if part not in _PARTLY_HONOURED[name]]
        else:
            paths = [] if name in _HONOURED else [name]
        for path in paths:
            yield f"{path} ({_CONSEQUENCES[path]})" if path in _CONSEQUENCES else path


def _program_faults(request: Members) -> Iterator[str]:
    if "ServerlessJobConfig" in request:
        yield "ServerlessJobConfig: needs models that only AWS hosts"
    environment = request.get("Environment", {})
    for key in (key for key, value in environment.items() if "\0" in value):
        yield f"Environment.{key}: a variable cannot hold a NUL character"
    algorithm = request.get("AlgorithmSpecification")
    if algorithm is None:
        yield "AlgorithmSpecification: is required, to say what to run"
    elif "AlgorithmName" in algorithm:
        yield "AlgorithmSpecification.AlgorithmName: algorithm resources exist only on AWS"
    elif uses_toolkit(request) or uses_drivers(request):
        return
    elif "ContainerEntrypoint" in algorithm:
        program = algorithm["ContainerEntrypoint"][0]
        if not shutil.which(program, path=environment.get("PATH")):
            yield (
                f"AlgorithmSpecification.ContainerEntrypoint: {program!r} is not a program on"
                " this machine (no shell is used: give each word as its own item)"
            )
    elif not uses_trainer(request):
        yield (
            f"AlgorithmSpecification.TrainingImage: {algorithm['TrainingImage']!r} would need"
            f" Docker; give the hyperparameters {PROGRAM} and {SOURCE}, an image whose"
            f" repository is named {REPOSITORY}, or a ContainerEntrypoint on this machine"
        )


def _script_faults(request: Members) -> list[str]:
    return [*toolkit_faults(request), *script_faults(request)]


def _metric_faults(request: Members) -> Iterator[str]:
    definitions = request.get("AlgorithmSpecification", {}).get("MetricDefinitions", [])
    for index, definition in enumerate(definitions):
        try:
            compile_metric(definition["Regex"])
        except ValueError as error:
            yield f"AlgorithmSpecification.MetricDefinitions[{index}].Regex: {error}"


def _storage_faults(request: Members) -> Iterator[str]:
    used = _HONOURED | _PARTLY_HONOURED.keys()
    for path, uri in uris_in({name: request[name] for name in request if name in used}):
        if uri.startswith("https://"):
            yield f"{path}: write the location as s3://bucket/key"
    variables: dict[str, str] = {}
    for path, channel in channels_of(request):
        name = channel["ChannelName"]
        if (other := variables.setdefault(name.upper(), name)) != name:
            yield f"{path}.ChannelName: {name} and {other} would share one SM_CHANNEL variable"
        if input_mode(request, channel) == "Pipe":
            yield f"{path}: Pipe input mode is not available locally; use File or FastFile"
        ((kind, source),) = channel["DataSource"].items()
        if kind != "S3DataSource":
            yield f"{path}.DataSource.{kind}: exists only on AWS; use S3DataSource with file://"
            continue
        uri = source["S3Uri"]
        if uri.startswith(FILE_SCHEME) and not local_path(uri).exists():
            yield f"{path}.DataSource.{kind}.S3Uri: {local_path(uri)} does not exist"
        if source["S3DataType"] not in ("S3Prefix", "ManifestFile"):
            yield f"{path}.DataSource.{kind}.S3DataType: use S3Prefix or ManifestFile"
        for member in source:
            if member not in _HONOURED_IN_SOURCE and source[member]:
                yield f"{path}.DataSource.{kind}.{member}: has no local meaning"


def _host_faults(request: Members) -> Iterator[str]:
    if request.get("ResourceConfig", {}).get("InstanceGroups"):
        yield "ResourceConfig.InstanceGroups: local hosts are all alike; use InstanceCount"
    count = instance_count(request)
    if not 1 <= count <= MAX_LOCAL_HOSTS:
        yield f"ResourceConfig.InstanceCount: must be from 1 to {MAX_LOCAL_HOSTS}, not {count}"
    if not uses_trainer(request):
        return
    if count > 1 and not importlib.util.find_spec("torch"):
        yield "ResourceConfig.InstanceCount: several hosts need the extra ferrostep[torch]"
    if "TensorBoardOutputConfig" in request and not importlib.util.find_spec("tensorboardX"):
        yield "TensorBoardOutputConfig: needs the extra ferrostep[plot]"


def _security_faults(request: Members, waive: Collection[str]) -> Iterator[str]:
    several_hosts = instance_count(request) > 1
    unenforced = [f"{part}.{key}" for part, key in _KMS_KEYS if request.get(part, {}).get(key)]
    if several_hosts and request.get(_TRAFFIC_ENCRYPTION):
        unenforced.append(_TRAFFIC_ENCRYPTION)
    for path in unenforced:
        if path not in waive:
            yield f"{path}: a local run does not encrypt; remove this field, or waive it"
    if request.get("EnableNetworkIsolation"):
        fault = "the hosts could not reach each other" if several_hosts else isolation_fault()
        if fault:
            yield f"EnableNetworkIsolation: cannot be enforced here: {fault}"
