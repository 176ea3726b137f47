"""The arguments and ``SM_*`` variables that the drivers of the SDK's ModelTrainer give."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from ..container import Layout
from ..request.script import DRIVERS_CHANNEL, decoded, json_or_text
from .toolkit import channel_folders, machine_facts

CODE_CHANNEL = "code"


def arguments(layout: Layout) -> list[str]:
    """Every hyperparameter as an option, in the request's order."""
    words = []
    for name, value in decoded(layout.read_config("hyperparameters")).items():
        # The drivers decode a value once for SM_HPS, and again for the command line.
        words += [f"--{name}", _as_text(json_or_text(value) if isinstance(value, str) else value)]
    return words


def variables(
    layout: Layout, environment: Mapping[str, str], program: str, distributed: Mapping[str, Any]
) -> dict[str, str]:
    """The variables for a host whose configuration files are written."""
    given = decoded(layout.read_config("hyperparameters"))
    channels = channel_folders(layout)
    facts = machine_facts(layout)
    facts |= {
        "input_data_dir": str(layout.data),
        "log_level": environment.get("SM_LOG_LEVEL", logging.INFO),
        "master_addr": environment["MASTER_ADDR"],
        "master_port": int(environment["MASTER_PORT"]),
    }
    values = {
        **facts,
        **{f"channel_{name}": folder for name, folder in channels.items()},
        **{f"hp_{name.replace('-', '_')}": value for name, value in given.items()},
        "channels": list(channels),
        "current_host_rank": facts["hosts"].index(facts["current_host"]),
        "entry_script": program,
        "host_count": len(facts["hosts"]),
        "hps": given,
        "output_dir": str(layout.output),
        "output_failure": str(layout.failure),
        "source_dir": channels[CODE_CHANNEL],
        "training_env": {
            **facts,
            "channel_input_dirs": channels,
            "hyperparameters": given,
            "job_name": environment["TRAINING_JOB_NAME"],
        },
    }
    if distributed:
        values["distributed_config"] = distributed
        values["distributed_driver_dir"] = f"{channels[DRIVERS_CHANNEL]}/distributed_drivers"
    return {f"SM_{key.upper()}": _as_text(value) for key, value in values.items()}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
