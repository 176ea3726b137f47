"""The image's ``train`` entry point. Local runs start this same program."""

import contextlib
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._extras import require
from .._json import result_to_json
from ..models.training import Epoch
from .container import (
    BASE_VARIABLE,
    CHECKPOINTS,
    DEFAULT_BASE,
    LOOPBACK_ADDRESS,
    TENSORBOARD,
    Layout,
    SyncedFolder,
)
from .hyperparameters import recipe_from_hyperparameters
from .request import Members
from .storage.archives import unpack

MODEL_FILE = "model.safetensors"
SUMMARY_FILE = "summary.json"
_ARCHIVE = ".tar.gz"
_RENDEZVOUS_PORT = "29500"


def main(arguments: Sequence[str]) -> int:
    """Train as the job's folders say, and return the exit code."""
    if list(arguments) != ["train"]:
        print("usage: python -m ferrostep.jobs.trainer train", file=sys.stderr)
        return 2
    layout = Layout(Path(os.environ.get(BASE_VARIABLE, DEFAULT_BASE)))
    try:
        _train(layout)
    except (
        ValueError,
        TypeError,
        OSError,
        ImportError,
        ArithmeticError,
        RuntimeError,
        MemoryError,
    ) as error:
        print(f"error: {error}", file=sys.stderr)
        if layout.output.is_dir():
            layout.failure.write_text(str(error), encoding="utf-8", errors="replace")
        return 1
    return 0


def rank_variables(resources: Members) -> dict[str, str]:
    """What ``torch.distributed`` needs to know, from a ``resourceconfig.json``."""
    hosts = sorted(resources["hosts"])
    variables = {
        "RANK": str(hosts.index(resources["current_host"])),
        "WORLD_SIZE": str(len(hosts)),
        # A local run sets these two, since its host names are not real.
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", hosts[0]),
        "MASTER_PORT": os.environ.get("MASTER_PORT", _RENDEZVOUS_PORT),
    }
    if interface := resources.get("network_interface_name"):
        variables["GLOO_SOCKET_IFNAME"] = interface
    return variables


def _train(layout: Layout) -> None:
    channels = layout.read_config("inputdataconfig")
    recipe = recipe_from_hyperparameters(layout.read_config("hyperparameters"), "model" in channels)
    if "train" not in channels:
        raise ValueError("the job has no channel named train")
    os.environ.update(rank_variables(layout.read_config("resourceconfig")))
    is_first = os.environ["RANK"] == "0"
    layout.output_data.mkdir(parents=True, exist_ok=True)
    with _loopback_store(), _saved_model(layout, "model" in channels) as start_from:
        summary = recipe.run(
            _channel(layout, "train"),
            layout.model / MODEL_FILE,
            start_from=start_from,
            plot=layout.output_data / Path(recipe.plot).name if recipe.plot else None,
            validation=_channel(layout, "validation"),
            checkpoint=_folder(layout, CHECKPOINTS),
            tensorboard=_folder(layout, TENSORBOARD),
            sharded=channels["train"].get("S3DistributionType") == "ShardedByS3Key",
            callback=_report if is_first else None,
            progress=False,
        )
    if is_first:
        print("final", *(f"{name}={value}" for name, value in summary["metrics"].items()))
        (layout.output_data / SUMMARY_FILE).write_text(result_to_json(summary), encoding="utf-8")


@contextlib.contextmanager
def _saved_model(layout: Layout, is_given: bool) -> Iterator[Path | None]:
    """The model in the ``model`` channel, which may be an earlier job's archive."""
    if not is_given:
        yield None
        return
    found = _only_model(layout.channel("model"))
    if not found.name.endswith(_ARCHIVE):
        yield found
        return
    with tempfile.TemporaryDirectory() as scratch:
        unpack(found, Path(scratch, "model"))
        yield _only_model(Path(scratch, "model"))


def _only_model(folder: Path) -> Path:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    named = [path for path in files if path.name in (MODEL_FILE, f"model{_ARCHIVE}")]
    models = named or [path for path in files if path.suffix == ".safetensors"] or files
    if len(models) != 1:
        listed = ", ".join(str(path.relative_to(folder)) for path in models[:5]) or "nothing"
        raise ValueError(f"the model channel must hold one saved model, but holds {listed}")
    return models[0]


@contextlib.contextmanager
def _loopback_store() -> Iterator[None]:
    """Serve a local job's rendezvous on loopback alone.

    torch would listen on every interface, whatever MASTER_ADDR says, but it shares a server that
    this process already has on the port.
    """
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = None
    is_server = os.environ["RANK"] == "0" and os.environ["WORLD_SIZE"] != "1"
    if is_server and address == LOOPBACK_ADDRESS:
        listener = socket.create_server((address, port))
        store = require("torch.distributed", "torch").TCPStore(
            address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
        )
    yield
    del store


def _channel(layout: Layout, name: str) -> list[Path]:
    folder = layout.channel(name)
    return [folder] if folder.is_dir() else []  # A host with no share may get no folder.


def _folder(layout: Layout, synced: SyncedFolder) -> Path | None:
    if path := os.environ.get(synced.variable):
        return Path(path)
    default = layout.base / synced.default
    return default if default.is_dir() else None  # SageMaker makes it only if it is synced.


def _report(epoch: Epoch) -> None:
    line = f"epoch={epoch.epoch} loss={epoch.loss}"
    if epoch.validation_loss is not None:
        line += f" validation_loss={epoch.validation_loss}"
    print(line, flush=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
