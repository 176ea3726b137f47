"""Prepares the folders and variables that each host of a local job sees."""

import dataclasses
import json
import logging
import os
import posixpath
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from ..container import (
    BASE_VARIABLE,
    DEFAULT_BASE,
    LOOPBACK_ADDRESS,
    SYNCED_FOLDERS,
    Layout,
    SyncedFolder,
)
from ..request.rules import Members, channels_of
from ..request.script import json_or_text
from . import toolkit
from .processes import ISOLATION_COMMAND
from .records import local_arn
from .scripts import Script

_LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
_MAX_VARIABLE_BYTES = 127 << 10  # Linux starts no program with a variable of 128 KiB.
_IMAGE_SETTINGS = ("SAGEMAKER_PROGRAM", "SAGEMAKER_SUBMIT_DIRECTORY", "SAGEMAKER_TRAINING_MODULE")

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Host:
    """One instance of a job, played by a local process."""

    name: str
    layout: Layout
    command: Sequence[str]
    environment: dict[str, str] = dataclasses.field(repr=False)
    folder: Path | None = None


def instance_count(request: Members) -> int:
    """The number of hosts that a request asks for."""
    resources = request.get("ResourceConfig", {})
    preferred = resources.get("InstancePreferences", [{}])[0]
    return int(resources.get("InstanceCount", preferred.get("InstanceCount", 1)))


def prepare_hosts(request: Members, program: Script | Sequence[str], folder: Path) -> list[Host]:
    """Lay out one ``/opt/ml`` for each host under `folder`, in rank order, without the data."""
    names = sorted(f"algo-{index + 1}" for index in range(instance_count(request)))
    inherited = _inherited_variables(request)
    if len(names) > 1:
        threads = str(max(1, _usable_cpus() // len(names)))
        inherited = dict.fromkeys(("FERROSTEP_NUM_THREADS", "OMP_NUM_THREADS"), threads) | inherited
    # The PyTorch images name a meeting place even for one host, and scripts count on it.
    meets = len(names) > 1 or isinstance(program, Script)
    rendezvous = _rendezvous_variables() if meets else {}
    return [
        _prepare_host(request, program, Layout(folder / name), names, inherited, rendezvous)
        for name in names
    ]


def _prepare_host(
    request: Members,
    program: Script | Sequence[str],
    layout: Layout,
    names: list[str],
    inherited: dict[str, str],
    rendezvous: dict[str, str],
) -> Host:
    name = layout.base.name
    if isinstance(program, Script):
        request = _with_local_paths(request, layout)
    _lay_out(request, layout, name, names)
    requested = request.get("Environment", {})
    ours = _service_variables(request, layout) | rendezvous
    before = inherited | requested | ours
    if isinstance(program, Script):
        folder, command = program.install(layout), program.command(layout)
        ours |= _settable(program.variables(layout, before))
        if program.under_torchrun:
            ours |= _torchrun_variables(names.index(name), len(names))
        before |= program.search_paths(layout, before)
    else:
        folder, command = None, [_moved(word, {DEFAULT_BASE: layout.base}) for word in program]
        ours |= _settable(toolkit.variables(layout, before))
    if overridden := sorted(key for key in requested.keys() & ours if requested[key] != ours[key]):
        logger.warning("%s: the job sets its own %s", name, ", ".join(overridden))
    if request.get("EnableNetworkIsolation"):
        command = [*ISOLATION_COMMAND, *command]
    return Host(name, layout, command, before | ours, folder)


def _with_local_paths(request: Members, layout: Layout) -> Members:
    """The request, with this host's folders in each value that is a path in the container."""
    places = {
        posixpath.normpath(synced.local_path(request)): layout.base
        / _relative_path(synced, request)
        for synced in SYNCED_FOLDERS
        if synced.member in request
    } | {DEFAULT_BASE: layout.base}

    def moved_if_text(encoded: str) -> str:
        value = json_or_text(encoded)
        if not isinstance(value, str) or (moved := _moved(value, places)) == value:
            return encoded
        return moved if value == encoded else json.dumps(moved)

    hyperparameters, environment = (
        request.get("HyperParameters", {}),
        request.get("Environment", {}),
    )
    return {
        **request,
        "HyperParameters": {key: moved_if_text(text) for key, text in hyperparameters.items()},
        "Environment": {key: _moved(text, places) for key, text in environment.items()},
    }


def _moved(text: str, places: Mapping[str, Path]) -> str:
    for theirs, ours in places.items():
        if text == theirs or text.startswith(f"{theirs}/"):
            return f"{ours}{text.removeprefix(theirs)}"
    return text


def _lay_out(request: Members, layout: Layout, name: str, names: list[str]) -> None:
    for folder in (layout.config, layout.model, layout.output_data, layout.intermediate):
        folder.mkdir(parents=True)
    layout.write_config("hyperparameters", request.get("HyperParameters", {}))
    layout.write_config(
        "inputdataconfig",
        {item["ChannelName"]: _channel_config(request, item) for _, item in channels_of(request)},
    )
    group = {"instance_group_name": "homogeneousCluster", "instance_type": "local", "hosts": names}
    layout.write_config(
        "resourceconfig",
        {
            "current_host": name,
            "current_instance_type": group["instance_type"],
            "current_group_name": group["instance_group_name"],
            "hosts": names,
            "instance_groups": [group],
            "network_interface_name": _LOOPBACK_INTERFACE,
        },
    )


def _channel_config(request: Members, channel: Members) -> dict[str, str]:
    source = channel["DataSource"]["S3DataSource"]
    config = {
        "TrainingInputMode": "File",  # Also for FastFile, so that any program for File takes it.
        "S3DistributionType": source.get("S3DataDistributionType", "FullyReplicated"),
        "RecordWrapperType": channel.get("RecordWrapperType", "None"),
    }
    if "ContentType" in channel:
        config["ContentType"] = channel["ContentType"]
    return config


def _inherited_variables(request: Members) -> dict[str, str]:
    dropped = ("SM_", *_IMAGE_SETTINGS, *(synced.variable for synced in SYNCED_FOLDERS))
    added = {"PYTHONUNBUFFERED": "1"}
    if request.get("EnableNetworkIsolation"):
        dropped += ("AWS_",)
        added |= dict.fromkeys(("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"), os.devnull)
    return {key: value for key, value in os.environ.items() if not key.startswith(dropped)} | added


def _rendezvous_variables() -> dict[str, str]:
    with socket.create_server((LOOPBACK_ADDRESS, 0)) as probe:
        port = probe.getsockname()[1]
    return {
        "MASTER_ADDR": LOOPBACK_ADDRESS,
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    }


def _service_variables(request: Members, layout: Layout) -> dict[str, str]:
    variables = {
        "TRAINING_JOB_NAME": request["TrainingJobName"],
        "TRAINING_JOB_ARN": local_arn(request["TrainingJobName"]),
        BASE_VARIABLE: str(layout.base),
    }
    for synced in SYNCED_FOLDERS:
        if synced.member in request:
            variables[synced.variable] = str(layout.base / _relative_path(synced, request))
    return variables


def _relative_path(synced: SyncedFolder, request: Members) -> str:
    path = PurePosixPath(posixpath.normpath(synced.local_path(request)))
    if PurePosixPath(DEFAULT_BASE) in path.parents:
        return str(path.relative_to(DEFAULT_BASE))
    return synced.default


def _torchrun_variables(rank: int, hosts: int) -> dict[str, str]:
    """What torchrun tells the only process of a host."""
    values = {
        **dict.fromkeys(("RANK", "GROUP_RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"), hosts),
        **dict.fromkeys(
            ("LOCAL_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), 0
        ),
        "LOCAL_WORLD_SIZE": 1,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": "none",
    }
    return {name: str(value) for name, value in values.items()}


def _settable(variables: Mapping[str, str]) -> dict[str, str]:
    kept = {}
    for name, text in variables.items():
        if "=" in name or "\0" in name + text or len(os.fsencode(text)) > _MAX_VARIABLE_BYTES:
            logger.warning("%s does not fit in a variable; read hyperparameters.json", name)
        else:
            kept[name] = text
    return kept


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
