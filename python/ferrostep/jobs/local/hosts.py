"""Prepares the folders and variables that each host of a local job sees."""

import dataclasses
import json
import logging
import os
import posixpath
import re
import socket
import sys
from pathlib import Path, PurePosixPath
from typing import Any

from ..container import (
    BASE_VARIABLE,
    DEFAULT_BASE,
    LOOPBACK_ADDRESS,
    SYNCED_FOLDERS,
    Layout,
    SyncedFolder,
)
from ..request.rules import Members, channels_of, input_mode
from .records import local_arn

_LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
_MAX_VARIABLE_BYTES = 127 << 10  # Linux starts no program with a variable of 128 KiB.

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Host:
    """One instance of a job, played by a local process."""

    name: str
    layout: Layout
    environment: dict[str, str] = dataclasses.field(repr=False)


def instance_count(request: Members) -> int:
    """The number of hosts that a request asks for."""
    resources = request.get("ResourceConfig", {})
    preferred = resources.get("InstancePreferences", [{}])[0]
    return int(resources.get("InstanceCount", preferred.get("InstanceCount", 1)))


def variable_suffix(name: str) -> str:
    """A channel's or hyperparameter's name as it appears in an ``SM_*`` variable."""
    return re.sub(r"[^A-Z0-9]", "_", name.upper())


def prepare_hosts(request: Members, folder: Path) -> list[Host]:
    """Lay out one ``/opt/ml`` for each host under `folder`, in rank order, without the data."""
    names = sorted(f"algo-{index + 1}" for index in range(instance_count(request)))
    cpus = max(1, _usable_cpus() // len(names))
    inherited = _inherited_variables(request)
    rendezvous = {}
    if len(names) > 1:
        inherited = (
            dict.fromkeys(("FERROSTEP_NUM_THREADS", "OMP_NUM_THREADS"), str(cpus)) | inherited
        )
        rendezvous = _rendezvous_variables()
    requested = request.get("Environment", {})
    hosts = []
    for name in names:
        layout = Layout(folder / name)
        _lay_out(request, layout, name, names)
        ours = _service_variables(request, layout) | _toolkit_variables(request, layout, cpus)
        ours |= rendezvous
        if overridden := sorted(requested.keys() & ours.keys()):
            logger.warning("%s: the job sets its own %s", name, ", ".join(overridden))
        hosts.append(Host(name, layout, inherited | requested | ours))
    return hosts


def _lay_out(request: Members, layout: Layout, name: str, names: list[str]) -> None:
    for folder in (layout.config, layout.model, layout.output_data):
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
        "TrainingInputMode": input_mode(request, channel),
        "S3DistributionType": source.get("S3DataDistributionType", "FullyReplicated"),
        "RecordWrapperType": channel.get("RecordWrapperType", "None"),
    }
    if "ContentType" in channel:
        config["ContentType"] = channel["ContentType"]
    return config


def _inherited_variables(request: Members) -> dict[str, str]:
    dropped = ("SM_", *(synced.variable for synced in SYNCED_FOLDERS))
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


def _toolkit_variables(request: Members, layout: Layout, cpus: int) -> dict[str, str]:
    """The ``SM_*`` variables, which on AWS come from the SageMaker training toolkit."""
    resources = layout.read_config("resourceconfig")
    inputs = layout.read_config("inputdataconfig")
    channels = {name: str(layout.channel(name)) for name in inputs}
    hyperparameters = {
        key: _json_or_text(text)
        for key, text in sorted(request.get("HyperParameters", {}).items())
        if not key.startswith("sagemaker_")
    }
    facts = {
        "model_dir": str(layout.model),
        "output_dir": str(layout.output),
        "output_data_dir": str(layout.output_data),
        "input_dir": str(layout.input),
        "input_config_dir": str(layout.config),
        "hosts": resources["hosts"],
        "current_host": resources["current_host"],
        "network_interface_name": resources["network_interface_name"],
        "num_cpus": cpus,
        "num_gpus": 0,
        "resource_config": resources,
        "input_data_config": inputs,
    }
    values = {
        **facts,
        **{f"channel_{name}": folder for name, folder in channels.items()},
        **{f"hp_{key}": value for key, value in hyperparameters.items()},
        "channels": sorted(channels),
        "hps": hyperparameters,
        "user_args": [
            word
            for key, value in hyperparameters.items()
            for word in (f"-{key}" if len(key) == 1 else f"--{key}", str(value))
        ],
        "training_env": {
            **facts,
            "job_name": request["TrainingJobName"],
            "channel_input_dirs": channels,
            "hyperparameters": hyperparameters,
        },
    }
    variables = {}
    for key, value in values.items():
        name = f"SM_{variable_suffix(key)}"
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        if "\0" in text or len(text) > _MAX_VARIABLE_BYTES:
            logger.warning("%s does not fit in a variable; read hyperparameters.json", name)
        else:
            variables[name] = text
    return variables


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
