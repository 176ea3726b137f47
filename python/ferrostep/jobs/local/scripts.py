"""Gets a script-mode job's program ready, and says how each host starts it."""

import dataclasses
import json
import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..container import Layout
from ..request.rules import FILE_SCHEME, S3_SCHEME, Members
from ..request.schema import RequestError, suggestion
from ..request.script import (
    DRIVERS_CHANNEL,
    DRIVERS_SCRIPT,
    PROGRAM,
    SOURCE,
    channel_named,
    decoded,
    is_program_name,
    program_of,
    setting,
    uses_drivers,
    uses_toolkit,
)
from ..storage.locations import Location, as_file, files_below
from . import drivers, toolkit
from .channels import channel_files
from .sources import CHANNELS_PATH, fetch_source

REFUSAL = "this job cannot run locally"
_SHIMS = "bin"


@dataclasses.dataclass(frozen=True)
class Script:
    """A program in a checked copy of its source, as the toolkit runs it."""

    source: Path
    program: str
    under_torchrun: bool
    requirements: str | None = "requirements.txt"

    def not_applied(self) -> Iterator[str]:
        """What the image would do before the program starts, and a local run does not."""
        if self.requirements and (self.source / self.requirements).is_file():
            yield f"{self.requirements} (not installed: this Python's packages are used)"
        if self._is_package():
            yield "setup.py (not installed: the program runs from its source)"
        if self.under_torchrun:
            yield "torchrun (each host is one process, with torchrun's variables)"

    def check(self) -> None:
        """Raise FileNotFoundError if the source lacks the program."""
        names = [self.program]
        if self._is_package():
            module = self.program.removesuffix(".py").replace(".", "/")
            names = [f"{module}.py", f"{module}/__main__.py"]
        if not any((self.source / name).is_file() for name in names):
            hint = suggestion(names[0], files_below(self.source))
            raise FileNotFoundError(f"the source has no file {names[0]}{hint}")

    def install(self, layout: Layout) -> Path:
        """Give a host its own copy of the source, and return the folder."""
        folder = self._folder(layout)
        shutil.copytree(self.source, folder, symlinks=True, copy_function=shutil.copy)
        if not self.program.endswith(".py") and not self._is_package():
            (folder / self.program).chmod(0o700)
        (layout.base / _SHIMS).mkdir()
        for name in ("python", "python3"):  # A link would lose the virtual environment.
            shim = layout.base / _SHIMS / name
            shim.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n'))
            shim.chmod(0o700)
        return folder

    def command(self, layout: Layout) -> list[str]:
        """The words that start the program in its folder. No shell reads them."""
        if self._is_package():
            start = [sys.executable, "-m", self.program.removesuffix(".py")]
        elif self.program.endswith(".py"):
            start = [sys.executable, self.program]
        else:
            start = [f"./{self.program}"]
            with (self.source / self.program).open("rb") as file:
                if self.program.endswith(".sh") and file.read(2) != b"#!":
                    start.insert(0, "/bin/sh")
        return [*start, *self._arguments(layout)]

    def variables(self, layout: Layout, environment: Mapping[str, str]) -> dict[str, str]:
        """The ``SM_*`` variables."""
        return toolkit.variables(layout, environment)

    def search_paths(self, layout: Layout, environment: Mapping[str, str]) -> dict[str, str]:
        """Make the source importable, and make ``python`` mean this Python."""
        # The program runs in another folder than the one in which these paths were meant.
        inherited = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
        modules = [str(self._folder(layout)), *map(os.path.abspath, inherited)]
        tools = sysconfig.get_path("scripts")  # Such as torchrun.
        programs = [str(layout.base / _SHIMS), tools, environment.get("PATH", os.defpath)]
        return {"PYTHONPATH": os.pathsep.join(modules), "PATH": os.pathsep.join(programs)}

    def _folder(self, layout: Layout) -> Path:
        return layout.code

    def _arguments(self, layout: Layout) -> list[str]:
        return toolkit.arguments(layout)

    def _is_package(self) -> bool:
        return not self.program.endswith(".sh") and (self.source / "setup.py").exists()


@dataclasses.dataclass(frozen=True)
class _DriversScript(Script):
    """The same, as ModelTrainer's drivers run it."""

    distributed: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def variables(self, layout: Layout, environment: Mapping[str, str]) -> dict[str, str]:
        return drivers.variables(layout, environment, self.program, self.distributed)

    def _folder(self, layout: Layout) -> Path:
        return layout.channel(drivers.CODE_CHANNEL)

    def _arguments(self, layout: Layout) -> list[str]:
        return drivers.arguments(layout)

    def _is_package(self) -> bool:
        return False


def script_faults(request: Members) -> Iterator[str]:
    """Why a script cannot run here, as far as the request alone tells."""
    if uses_toolkit(request):
        yield from _toolkit_faults(request)
    elif not uses_drivers(request):
        return
    for name, value in decoded(request.get("HyperParameters", {})).items():
        if "\0" in f"{name}{value}":
            yield f"HyperParameters[{name!r}]: an argument cannot hold a NUL character"


def _toolkit_faults(request: Members) -> Iterator[str]:
    source = setting(request, SOURCE)
    if program_of(request) is None:
        yield f"HyperParameters.{PROGRAM}: is required, to say which file of the source to run"
    if source is None:
        yield f"HyperParameters.{SOURCE}: is required, since the image is not pulled"
    elif isinstance(source, str) and not source.startswith(
        (FILE_SCHEME, S3_SCHEME, f"{CHANNELS_PATH}/")
    ):
        yield (
            f"HyperParameters.{SOURCE}: {source!r} would be a path in the image, which is not"
            f" pulled; give a {FILE_SCHEME} or {S3_SCHEME} location"
        )
    output = setting(request, toolkit.INTERMEDIATE_OUTPUT)
    if output and not str(output).startswith((FILE_SCHEME, S3_SCHEME)):
        yield f"HyperParameters.{toolkit.INTERMEDIATE_OUTPUT}: must start with s3:// or file://"
    if request["AlgorithmSpecification"].get("ContainerArguments", ["train"]) != ["train"]:
        yield "AlgorithmSpecification.ContainerArguments: a script takes only HyperParameters"
    for name in toolkit.OTHER_LAUNCHERS:
        if setting(request, name):
            yield f"HyperParameters.{name}: needs the image's launcher; torch_distributed works"


def prepare_script(request: Members, folder: Path) -> Script | None:
    """Copy the source into `folder` and check it. None if the request is not in script mode.

    Raises:
        RequestError: the source is missing, damaged or too large, or lacks the program.
    """
    by_toolkit = uses_toolkit(request)
    if not by_toolkit and not uses_drivers(request):
        return None
    try:
        if by_toolkit:
            uri = setting(request, SOURCE)
            script = Script(folder, program_of(request), bool(setting(request, toolkit.TORCHRUN)))
        else:
            uri = str(CHANNELS_PATH / drivers.CODE_CHANNEL)
            script = _read_drivers(request, folder)
        fetch_source(request, uri, script.program, folder)
        script.check()
    except ConnectionError:
        raise
    except (ValueError, OSError) as error:
        path = f"HyperParameters.{SOURCE}" if by_toolkit else "InputDataConfig"
        raise RequestError([f"{path}: {error}"], REFUSAL) from error
    return script


def _read_drivers(request: Members, folder: Path) -> Script:
    files = channel_files(channel_named(request, DRIVERS_CHANNEL) or {})
    code, distributed = (_read_object(files, name) for name in ("sourcecode", "distributed"))
    program = code.get("entry_script")
    if code.get("command") or not is_program_name(program):
        raise ValueError("SourceCode needs an entry_script inside its source_dir, and no command")
    under_torchrun = b"torchrun_driver.py" in _read(files, DRIVERS_SCRIPT)
    if distributed and (not under_torchrun or distributed.get("smp")):
        raise ValueError("of ModelTrainer's distributed settings, only plain Torchrun works here")
    requirements = code.get("requirements")
    return _DriversScript(folder, str(program), under_torchrun, requirements, distributed)


def _read_object(files: Mapping[str, Location], name: str) -> dict[str, Any]:
    match json.loads(_read(files, f"{name}.json")):
        case dict(content):
            return content
    raise ValueError(f"{name}.json in the channel {DRIVERS_CHANNEL} is not a JSON object")


def _read(files: Mapping[str, Location], name: str) -> bytes:
    if name not in files:
        raise FileNotFoundError(f"the channel {DRIVERS_CHANNEL} has no file {name}")
    with as_file(files[name]) as path:
        return path.read_bytes()
