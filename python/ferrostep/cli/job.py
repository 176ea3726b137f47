"""``ferrostep job``: training jobs on this machine and on SageMaker.

Each command imports `ferrostep.jobs` itself, so that other commands do not pay for it.
"""

import argparse
import logging
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .output import add_json_flag

if TYPE_CHECKING:
    from ..jobs import CreateTrainingJobRequest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the job commands to `parser`."""
    commands = parser.add_subparsers(dest="job_command", required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[argparse.Namespace], int | None]) -> Any:
        def run(args: argparse.Namespace) -> int | None:
            _show_progress(not getattr(args, "quiet", False))
            return command(args)

        child = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        child.set_defaults(run=run)
        add_json_flag(child)
        return child

    validate, run, submit = add("validate", _validate), add("run", _run), add("submit", _submit)
    describe, stop = add("describe", _describe), add("stop", _stop)
    listing, fetch = add("list", _list), add("fetch", _fetch)
    for child in (validate, run, submit):
        child.add_argument("request", metavar="REQUEST.json", help="a CreateTrainingJob request")
        child.add_argument("--name", help="use this name in place of the TrainingJobName")
    for child in (describe, stop, fetch):
        child.add_argument("name", metavar="NAME", help="the job's name")
    for child in (describe, stop, listing, fetch):
        child.add_argument("--sagemaker", action="store_true", help="on SageMaker, not local")
    for child in (run, submit):
        child.add_argument("--quiet", action="store_true", help="show only warnings and errors")
    for child in (validate, run):
        child.add_argument(
            "--waive",
            action="append",
            default=[],
            metavar="FIELD",
            help="run locally without this encryption setting; may be repeated",
        )
    validate.add_argument(
        "--for", dest="target", choices=["local", "sagemaker"], help="also check it can run there"
    )
    run.add_argument(
        "--grace", type=float, metavar="SECONDS", help="from SIGTERM to SIGKILL (default: 120)"
    )
    submit.add_argument("--wait", action="store_true", help="wait, and fail unless it completes")
    fetch.add_argument("--out", required=True, metavar="FOLDER", help="where to unpack the model")


def _validate(args: argparse.Namespace) -> None:
    """Check a request and list all its faults."""
    from ..jobs import RequestError, image
    from ..jobs.aws import sagemaker
    from ..jobs.local import policy

    request = _read_request(args).to_boto3()
    result = {"TrainingJobName": request["TrainingJobName"], "Valid": True}
    text = f"{args.request} is valid"
    if args.target == "local":
        result["NotApplied"] = policy.plan_local(request, args.waive).not_applied
        text += f"; not applied locally: {', '.join(result['NotApplied'])}"
    elif args.target == "sagemaker":
        sagemaker.plan_sagemaker(request)
    elif faults := list(image.trainer_faults(request)):
        raise RequestError(faults, f"{args.request}: invalid request")
    _print(result, None if args.json else text)


def _run(args: argparse.Namespace) -> int:
    """Run a job on this machine, wait, and print its description."""
    from ..jobs import describe_local
    from ..jobs.local import runner

    request = _read_request(args)
    grace = runner.GRACE_SECONDS if args.grace is None else args.grace
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop as Ctrl-C does.
    try:
        description = runner.run_local(request, grace_seconds=grace, waive=args.waive)
    except KeyboardInterrupt:
        _print(describe_local(request.training_job_name))
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    _print(description)
    return int(description["TrainingJobStatus"] != "Completed")


def _submit(args: argparse.Namespace) -> None:
    """Create a job on SageMaker."""
    from ..jobs import JobNotCompletedError, submit, wait

    request = _read_request(args)
    arn = submit(request)
    if not args.wait:
        _print({"TrainingJobArn": arn}, None if args.json else arn)
        return
    logging.getLogger("ferrostep.jobs").info("Created %s; Ctrl-C leaves it running", arn)
    try:
        _print(wait(request.training_job_name))
    except JobNotCompletedError as error:
        _print(error.description)
        raise


def _describe(args: argparse.Namespace) -> None:
    """Print a job's description."""
    _print(_description(args))


def _stop(args: argparse.Namespace) -> None:
    """Ask a job to stop. What it has saved is kept."""
    from ..jobs import stop, stop_local

    (stop if args.sagemaker else stop_local)(args.name)
    result = {"TrainingJobName": args.name, "TrainingJobStatus": "Stopping"}
    _print(result, None if args.json else f"{args.name} is stopping")


def _list(args: argparse.Namespace) -> None:
    """List jobs, newest first."""
    from ..jobs import list_jobs, list_local

    jobs = list_jobs() if args.sagemaker else list_local()
    if args.json:
        _print(jobs)
        return
    for job in jobs:
        created = f"{job['CreationTime'].astimezone():%Y-%m-%d %H:%M:%S}"
        print(f"{created}  {job['TrainingJobStatus']:<10}  {job['TrainingJobName']}")


def _fetch(args: argparse.Namespace) -> None:
    """Unpack a job's model into a folder."""
    from ..jobs import fetch_model

    paths = [str(path) for path in fetch_model(_description(args), args.out)]
    _print(paths, None if args.json else "\n".join(paths))


def _read_request(args: argparse.Namespace) -> "CreateTrainingJobRequest":
    from ..jobs import CreateTrainingJobRequest

    request = CreateTrainingJobRequest.read(args.request)
    return request if args.name is None else request.replace(training_job_name=args.name)


def _description(args: argparse.Namespace) -> dict[str, Any]:
    from ..jobs import describe, describe_local

    return describe(args.name) if args.sagemaker else describe_local(args.name)


def _print(result: object, text: str | None = None) -> None:
    from ..jobs.local.records import to_json

    print(to_json(result) if text is None else text)


def _show_progress(show: bool) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ferrostep.jobs").setLevel(logging.INFO if show else logging.WARNING)
