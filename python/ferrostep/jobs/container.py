"""SageMaker's container contract: what is where under ``/opt/ml``."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from .request.rules import Members

DEFAULT_BASE = "/opt/ml"
BASE_VARIABLE = "SAGEMAKER_BASE_DIR"
FAILURE_CHARACTERS = 1024
LOOPBACK_ADDRESS = "127.0.0.1"


@dataclasses.dataclass(frozen=True)
class SyncedFolder:
    """A folder that is copied to storage while the job runs.

    SageMaker does not tell a container the request's ``LocalPath``, so `variable` does.
    """

    member: str
    uri_member: str
    default: str
    variable: str

    def uri(self, request: Members) -> str:
        """The storage location that the request gives."""
        return str(request[self.member][self.uri_member])

    def local_path(self, request: Members) -> str:
        """The folder's path in the container."""
        return str(request[self.member].get("LocalPath") or f"{DEFAULT_BASE}/{self.default}")


CHECKPOINTS = SyncedFolder("CheckpointConfig", "S3Uri", "checkpoints", "FERROSTEP_CHECKPOINT_DIR")
TENSORBOARD = SyncedFolder(
    "TensorBoardOutputConfig", "S3OutputPath", "output/tensorboard", "FERROSTEP_TENSORBOARD_DIR"
)
SYNCED_FOLDERS = (CHECKPOINTS, TENSORBOARD)


class Layout:
    """The folders of one host."""

    def __init__(self, base: Path) -> None:
        self.base = base
        self.code = base / "code"
        self.input = base / "input"
        self.data = self.input / "data"
        self.config = self.input / "config"
        self.model = base / "model"
        self.output = base / "output"
        self.output_data = self.output / "data"
        self.intermediate = self.output / "intermediate"
        self.failure = self.output / "failure"

    def channel(self, name: str) -> Path:
        """The folder of an input channel."""
        return self.data / name

    def read_config(self, name: str) -> Any:
        """Read ``hyperparameters``, ``inputdataconfig`` or ``resourceconfig``."""
        return json.loads((self.config / f"{name}.json").read_bytes())

    def write_config(self, name: str, content: Members) -> None:
        """Write what `read_config` reads."""
        (self.config / f"{name}.json").write_text(json.dumps(content), encoding="utf-8")

    def read_failure(self) -> str:
        """The start of the failure file, or nothing if the program left none."""
        if not self.failure.is_file():
            return ""
        with self.failure.open(encoding="utf-8", errors="replace") as file:
            return file.read(FAILURE_CHARACTERS).strip()
