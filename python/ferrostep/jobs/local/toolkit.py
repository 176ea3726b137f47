"""The arguments and ``SM_*`` variables that the ``sagemaker-training`` toolkit gives a program."""

import json
import logging
import os
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any

from ..container import Layout
from ..request.script import PROGRAM, SOURCE, decoded

_LOG_LEVEL = "sagemaker_container_log_level"
_JOB_NAME, _REGION = "sagemaker_job_name", "sagemaker_region"
INTERMEDIATE_OUTPUT = "sagemaker_s3_output"
# The toolkit's own settings. Any other sagemaker_ name is a framework's.
_SETTINGS = {
    *(PROGRAM, SOURCE, _LOG_LEVEL, _JOB_NAME, _REGION, INTERMEDIATE_OUTPUT),
    "sagemaker_enable_cloudwatch_metrics",
    "default_user_module_name",
    "_tuning_objective_metric",
}
TORCHRUN = "sagemaker_torch_distributed_enabled"
OTHER_LAUNCHERS = (
    "sagemaker_mpi_enabled",
    "sagemaker_parameter_server_enabled",
    "sagemaker_distributed_dataparallel_enabled",
    "sagemaker_pytorch_ddp_enabled",
    "sagemaker_pytorch_xla_multi_worker_enabled",
    "sagemaker_multi_worker_mirrored_strategy_enabled",
)


def arguments(layout: Layout) -> list[str]:
    """The program's own hyperparameters as options, in order of name."""
    words = []
    for name, value in sorted(_for_program(decoded(layout.read_config("hyperparameters"))).items()):
        if isinstance(value, dict):
            value = ",".join(f"{key}={item}" for key, item in sorted(value.items()))
        words += ["-" * min(len(name), 2) + name, "" if value is None else str(value)]
    return words


def variables(layout: Layout, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables for a host whose configuration files are written."""
    given = decoded(layout.read_config("hyperparameters"))
    own = _for_program(given)
    framework = {name: given[name] for name in given.keys() - own.keys() - _SETTINGS}
    program = environment.get(PROGRAM.upper()) or given.get(PROGRAM)
    facts = machine_facts(layout)
    resources, hosts = facts["resource_config"], facts["hosts"]
    (group,) = resources["instance_groups"]
    name = group["instance_group_name"]
    launched = [name] if any(map(given.get, (TORCHRUN, *OTHER_LAUNCHERS))) else []
    launched = given.get("sagemaker_distribution_instance_groups", launched)
    facts |= {
        "current_instance_group": name,
        "current_instance_group_hosts": hosts,
        "distribution_instance_groups": launched,
        "framework_module": environment.get("SAGEMAKER_TRAINING_MODULE"),
        "instance_groups": [name],
        "instance_groups_dict": {name: group},
        "is_hetero": False,
        "log_level": given.get(_LOG_LEVEL, logging.INFO),
        "module_dir": str(given.get(SOURCE, layout.code)),
        "module_name": str(program).removesuffix(".py"),
        "output_dir": str(layout.output),
        "output_intermediate_dir": str(layout.intermediate),
        "user_entry_point": program,
    }
    channels = channel_folders(layout)
    values = {
        **facts,
        **{f"channel_{channel}": folder for channel, folder in channels.items()},
        **{f"hp_{key}": value for key, value in own.items()},
        "channels": sorted(channels),
        "framework_params": framework,
        "hps": own,
        "user_args": arguments(layout),
        "training_env": {
            **facts,
            "additional_framework_parameters": framework,
            "channel_input_dirs": channels,
            "distribution_hosts": hosts if launched == [name] else [],
            "hyperparameters": own,
            "is_master": facts["current_host"] == hosts[0],
            "is_modelparallel_enabled": None,
            "is_smddpmprun_installed": False,
            "is_smddprun_installed": False,
            "job_name": environment["TRAINING_JOB_NAME"],
            "master_hostname": hosts[0],
            "topology": [],
        },
    }
    return {
        **{f"SM_{key.upper()}": _as_text(value) for key, value in values.items()},
        "CURRENT_HOST": facts["current_host"],
        _JOB_NAME.upper(): str(given.get(_JOB_NAME, "")),
        _REGION.upper(): str(given.get(_REGION) or environment.get("AWS_DEFAULT_REGION", "")),
    }


def machine_facts(layout: Layout) -> dict[str, Any]:
    """What the toolkit and the SDK's drivers both tell a program, under the same names."""
    resources = layout.read_config("resourceconfig")
    shared = ("current_host", "current_instance_type", "hosts", "network_interface_name")
    return {
        **{key: resources[key] for key in shared},
        "input_config_dir": str(layout.config),
        "input_data_config": layout.read_config("inputdataconfig"),
        "input_dir": str(layout.input),
        "model_dir": str(layout.model),
        "num_cpus": os.cpu_count() or 1,
        "num_gpus": _gpu_count(),
        "num_neurons": 0,
        "output_data_dir": str(layout.output_data),
        "resource_config": resources,
    }


def channel_folders(layout: Layout) -> dict[str, str]:
    """Each input channel's folder, by name."""
    return {name: str(layout.channel(name)) for name in layout.read_config("inputdataconfig")}


def _for_program(given: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in given.items()
        if name not in _SETTINGS and not name.startswith("sagemaker_")
    }


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _gpu_count() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True).stdout
    return sum(line.startswith(b"GPU ") for line in listing.splitlines())
