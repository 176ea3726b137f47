"""Runs a training job on this machine, taking it through SageMaker's statuses."""

import logging
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from ..container import CHECKPOINTS, FAILURE_CHARACTERS, TENSORBOARD
from ..replies import Description, LogLine
from ..request.members import CreateTrainingJobRequest, members_of, without_values
from ..request.rules import Members, channels_of, input_mode, runtime_limit
from ..request.script import entry_point_warning, setting, uses_toolkit
from ..storage.artifacts import artifact_location, merge_folders, publish
from ..storage.locations import locate
from .channels import stage_channel
from .hosts import Host, prepare_hosts
from .interrupts import deferred_interrupt
from .locks import holding_checkpoints
from .logs import LogFollower, Metrics, last_line, log_path
from .mirror import Mirror, syncing
from .policy import LocalPlan, Waivable, plan_local
from .processes import HostProcesses, describe_exit
from .records import JobRecord, claim
from .scripts import Script, prepare_script
from .toolkit import INTERMEDIATE_OUTPUT

GRACE_SECONDS = 120.0
MAX_INTERRUPTIONS = 10
# The peers of a dead host may be stuck waiting for it, so they get less time.
_PEER_GRACE_SECONDS = 5.0
_SETTLE_SECONDS = 2.0
_POLL_SECONDS = 0.02
_MIN_REASON_CHARACTERS = 200
_MAX_QUOTED_CHARACTERS = 500
_MIN_SECRET_CHARACTERS = 4  # Hiding each 0 or 1 would leave no message.
# A log record costs more than printing a line does, so a flood of lines shares records.
_FLOOD_LINES = 100
_RETRY_PAUSE_SECONDS = 1.0
# SIGKILL and SIGTERM, as Popen reports them and as a shell or a handler does.
_INTERRUPTED_CODES = {-9, -15, 137, 143}

logger = logging.getLogger(__name__)


class _Outcome(NamedTuple):
    status: str
    message: str


_STOPPED = _Outcome("Stopped", "The job was asked to stop")


def run_local(
    request: CreateTrainingJobRequest,
    *,
    grace_seconds: float = GRACE_SECONDS,
    waive: Collection[Waivable] = (),
) -> Description:
    """Run a job on this machine, wait for it, and return its description.

    The description is shaped like DescribeTrainingJob's reply. A job that fails or is stopped
    returns too, so check ``TrainingJobStatus``. Ctrl-C stops the job, keeps what it saved and
    then raises KeyboardInterrupt. Progress and the hosts' output go to the ``ferrostep.jobs``
    logger at level INFO.

    Args:
        grace_seconds: the time from SIGTERM to SIGKILL when the job is stopped.
        waive: encryption settings to run without, such as ``OutputDataConfig.KmsKeyId``.

    Raises:
        ValueError: the job cannot run locally, its name is taken, or a running job has its
            checkpoints. No job was created.

    Examples:
        >>> from pathlib import Path
        >>> from ferrostep import jobs
        >>> _ = Path("rows.jsonl").write_text('{"embedding": [1, 0], "quality": 1}')
        >>> request = jobs.build_request("first", "scorer", train="rows.jsonl", output="out")
        >>> description = jobs.run_local(request)
        >>> description["TrainingJobStatus"]
        'Completed'
        >>> [path.name for path in jobs.fetch_model(description, "model")]
        ['model.safetensors']
    """
    if not grace_seconds >= 0:
        raise ValueError(f"the grace period must be 0 seconds or more, not {grace_seconds}")
    members = members_of(request)
    plan = plan_local(members, waive)
    model_uri = artifact_location(members, "model").uri
    with claim(members) as record, holding_checkpoints(members):
        script = prepare_script(members, record.source)
        record.description["ModelArtifacts"] = {"S3ModelArtifacts": model_uri}
        with deferred_interrupt() as got_ctrl_c:
            _Run(members, plan, script, record, grace_seconds, got_ctrl_c).run()
    return cast(Description, record.description)


def check_local(request: Members, waive: Collection[str] = ()) -> list[str]:
    """Raise what `run_local` would for this request, or list what it would not apply."""
    plan = plan_local(request, waive)
    with tempfile.TemporaryDirectory() as scratch:
        return _not_applied(plan, prepare_script(request, Path(scratch, "source")))


def _not_applied(plan: LocalPlan, script: Script | None) -> list[str]:
    return [*plan.not_applied, *(script.not_applied() if script else ())]


class _Run:
    def __init__(
        self,
        request: Members,
        plan: LocalPlan,
        script: Script | None,
        record: JobRecord,
        grace: float,
        got_ctrl_c: Callable[[], bool],
    ) -> None:
        self.request = request
        self.plan = plan
        self.script = script
        self.record = record
        self.grace = grace
        self.got_ctrl_c = got_ctrl_c
        self.work = record.folder / "work"
        self.deadline = time.monotonic() + runtime_limit(request)
        self.retries_left = request.get("RetryStrategy", {}).get("MaximumRetryAttempts", 0)
        self.metrics = Metrics(request["AlgorithmSpecification"].get("MetricDefinitions", []))
        self.attempts = 0
        self.hosts: list[Host] = []
        self.mirrors: list[Mirror] = []
        self.has_unsaved_output = False

    def run(self) -> None:
        not_applied = f"Not applied locally: {', '.join(_not_applied(self.plan, self.script))}"
        warning = entry_point_warning(self.request)
        self.record.enter(
            "Starting", ". ".join(filter(None, (not_applied, warning))), logging.WARNING
        )
        try:
            outcome = self.train_until_done()
        except KeyboardInterrupt:
            self.finish(_Outcome("Stopped", "The job was ended without its grace period"))
            raise
        except (OSError, ValueError) as error:
            kind = "InternalServerError" if isinstance(error, ConnectionError) else "ClientError"
            outcome = _Outcome("Failed", f"{kind}: {error}")
        self.finish(outcome)

    def finish(self, outcome: _Outcome) -> None:
        status, message = outcome
        if self.has_unsaved_output:
            message += f"; the job's files are kept in {self.work}"
        self.record.description["FinalMetricDataList"] = self.metrics.final()
        self.record.enter(status, message)
        _clean_up(self.record.source)
        if not self.has_unsaved_output:
            _clean_up(self.work)

    def train_until_done(self) -> _Outcome:
        interruptions = 0
        while True:
            self.with_retries(self.stage, "Starting")
            outcome = self.reason_to_stop() or self.train()
            if outcome.status != "Interrupted":
                break
            interruptions += 1
            if interruptions > MAX_INTERRUPTIONS:
                reason = f"interrupted {interruptions} times; at last {outcome.message}"
                outcome = _Outcome("Failed", f"AlgorithmError: {reason}")
                break
            self.record.enter(*outcome)
            self.with_retries(self.sync, "Interrupted")
            self.has_unsaved_output = False
            self.record.enter("Starting", "Resuming from the checkpoint")
        if outcome.status in ("Completed", "Failed"):
            self.record.enter("Uploading", "Saving the job's output")
        self.with_retries(lambda: self.upload(outcome), self.record.description["SecondaryStatus"])
        self.has_unsaved_output = False
        return outcome

    def with_retries(self, step: Callable[[], None], status: str) -> None:
        """RetryStrategy covers faults of the platform, which here means storage, not the script."""
        while True:
            try:
                return step()
            except ConnectionError as error:
                if not self.retries_left:
                    raise
                self.retries_left -= 1
                self.record.enter(status, f"Retrying after InternalServerError: {error}")
                time.sleep(_RETRY_PAUSE_SECONDS)

    def reason_to_stop(self) -> _Outcome | None:
        if self.got_ctrl_c() or self.record.stop_requested():
            return _STOPPED
        if time.monotonic() >= self.deadline:
            return _Outcome("MaxRuntimeExceeded", "The job reached MaxRuntimeInSeconds")
        return None

    def stage(self) -> None:
        """Give every host fresh folders, with its data and the latest checkpoint."""
        self.record.enter("Downloading", "Fetching the input")
        _clean_up(self.work)
        self.attempts += 1
        folder = self.work / f"attempt-{self.attempts}"
        self.hosts = prepare_hosts(self.request, self.script or self.plan.command, folder)
        for _, channel in channels_of(self.request):
            folders = [host.layout.channel(channel["ChannelName"]) for host in self.hosts]
            if folders[0] != self.hosts[0].folder:  # The source's channel is in place already.
                read_only = input_mode(self.request, channel) == "FastFile"
                stage_channel(channel, folders, read_only=read_only, cancelled=self.reason_to_stop)
        self.mirrors = [mirror for host in self.hosts for mirror in _mirrors(self.request, host)]

    def train(self) -> _Outcome:
        logs = [LogFollower(self.log_of(host)) for host in self.hosts]

        def pause() -> None:
            processes.wait(_POLL_SECONDS)
            for log in logs:
                self.show(log.advance())

        with syncing(self.mirrors), HostProcesses() as processes:
            for host in self.hosts:
                log = self.log_of(host)
                processes.start(host.name, host.command, host.environment, host.folder, log)
            self.has_unsaved_output = True
            started = (f"{name} is process {pid}" for name, pid in processes.pids().items())
            self.record.enter("Training", ", ".join(started))
            while not (outcome := self.outcome_of(processes) or self.reason_to_stop()):
                pause()
            grace = self.grace
            if outcome.status in ("Stopped", "MaxRuntimeExceeded"):
                self.record.enter("Stopping", f"Allowing {grace:g} s to save and exit")
            elif outcome.status != "Interrupted":
                grace = min(grace, _PEER_GRACE_SECONDS)
            processes.send(signal.SIGTERM)
            kill_time = time.monotonic() + grace
            while processes.any_alive() and time.monotonic() < kill_time:
                pause()
        for follower in logs:
            for lines in follower.finish():
                self.show(lines)
        return outcome

    def show(self, lines: Sequence[LogLine]) -> None:
        together = _FLOOD_LINES if len(lines) > _FLOOD_LINES else 1
        for at in range(0, len(lines), together):
            logger.info("%s", "\n".join(map(str, lines[at : at + together])))
        self.metrics.scan(lines)

    def outcome_of(self, processes: HostProcesses) -> _Outcome | None:
        codes = processes.exit_codes()
        if not any(codes.values()):
            finished = len(codes) == len(self.hosts)
            return _Outcome("Completed", "The job completed") if finished else None
        # The first host to exit may only have lost its peer, whose own exit tells the cause.
        settled = time.monotonic() + _SETTLE_SECONDS
        while len(codes := processes.exit_codes()) < len(self.hosts) and time.monotonic() < settled:
            processes.wait(_POLL_SECONDS)
        killed = [host for host in self.hosts if codes.get(host.name) in _INTERRUPTED_CODES]
        if killed and self.request.get("EnableManagedSpotTraining"):
            name = killed[0].name
            return _Outcome("Interrupted", f"{name} {describe_exit(codes[name])}")
        failed = killed or [host for host in self.hosts if codes.get(host.name)]
        reasons = dict.fromkeys(self.failure_of(host, codes[host.name]) for host in failed)
        share = max(FAILURE_CHARACTERS // len(reasons), _MIN_REASON_CHARACTERS)
        return _Outcome("Failed", "AlgorithmError: " + "\n".join(text[:share] for text in reasons))

    def failure_of(self, host: Host, code: int) -> str:
        ending = f"{host.name} {describe_exit(code)}"
        if self.script and (line := last_line(self.log_of(host))):  # The toolkit quotes it too.
            values = self.request.get("Environment", {}).values()
            secrets = [value for value in values if len(value) >= _MIN_SECRET_CHARACTERS]
            ending += f": {without_values(line, secrets)[:_MAX_QUOTED_CHARACTERS]}"
        return host.layout.read_failure() or f"{ending}; its output is in {self.log_of(host)}"

    def log_of(self, host: Host) -> Path:
        return log_path(self.record.folder, host.name)

    def sync(self) -> None:
        for mirror in self.mirrors:
            mirror.sync()

    def upload(self, outcome: _Outcome) -> None:
        model = merge_folders(host.layout.model for host in self.hosts)
        if self.script and not model and outcome.status == "Completed":
            logger.warning("the program saved nothing in SM_MODEL_DIR, so the model is empty")
        if model or outcome.status == "Completed":
            publish(self.request, "model", model, self.work)
        if output := merge_folders(host.layout.output_data for host in self.hosts):
            publish(self.request, "output", output, self.work)
        self.sync()


def _mirrors(request: Members, host: Host) -> Iterator[Mirror]:
    """A host's folders that are copied to storage as it runs, with its checkpoints restored."""
    name = request["TrainingJobName"]
    if CHECKPOINTS.member in request:
        mirror = Mirror(
            Path(host.environment[CHECKPOINTS.variable]), locate(CHECKPOINTS.uri(request))
        )
        mirror.restore()
        yield mirror
    if TENSORBOARD.member in request:
        remote = locate(TENSORBOARD.uri(request)).child(f"{name}/tensorboard-output")
        yield Mirror(Path(host.environment[TENSORBOARD.variable]), remote)
    if uses_toolkit(request) and (uri := setting(request, INTERMEDIATE_OUTPUT)):
        remote = locate(str(uri)).child(f"{name}/output/intermediate")
        yield Mirror(host.layout.intermediate, remote, deletes=False)


def _clean_up(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        logger.warning("could not remove all of %s", folder)
