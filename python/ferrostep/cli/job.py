"""``ferrostep job``: training jobs on this machine and on SageMaker.

Each command imports `ferrostep.jobs` itself, so that other commands do not pay for it.
"""

import argparse
import atexit
import contextlib
import gc
import json
import logging
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .output import add_json_flag

if TYPE_CHECKING:
    from ..jobs import CreateTrainingJobRequest, Description


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the job commands to `parser`."""
    commands = parser.add_subparsers(dest="job_command", required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[argparse.Namespace], int | None]) -> Any:
        def run(args: argparse.Namespace) -> int | None:
            _show_progress(not getattr(args, "quiet", False))
            atexit.register(gc.freeze)  # Collecting botocore's model at exit only takes time.
            return command(args)

        child = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        child.set_defaults(run=run)
        add_json_flag(child)
        return child

    validate, run, submit = add("validate", _validate), add("run", _run), add("submit", _submit)
    describe, stop = add("describe", _describe), add("stop", _stop)
    listing, fetch, logs = add("list", _list), add("fetch", _fetch), add("logs", _logs)
    for child in (validate, run, submit):
        child.add_argument("request", metavar="REQUEST.json", help="a CreateTrainingJob request")
        child.add_argument("--name", help="use this name in place of the TrainingJobName")
    for child in (describe, stop, fetch, logs):
        child.add_argument("name", metavar="NAME", help="the job's name")
    for child in (describe, stop, listing, fetch, logs):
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
        "--grace", type=_seconds, metavar="SECONDS", help="from SIGTERM to SIGKILL (default: 120)"
    )
    submit.add_argument(
        "--wait", action="store_true", help="show the job's log, and fail unless it completes"
    )
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the job has ended")
    for child in (submit, logs):
        child.add_argument(
            "--poll",
            type=_seconds,
            metavar="SECONDS",
            help="between looks at SageMaker (default: 5)",
        )
    fetch.add_argument("--out", required=True, metavar="FOLDER", help="where to unpack the model")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be 0 seconds or more, not {text!r}")


def _validate(args: argparse.Namespace) -> None:
    """Check a request and list all its faults."""
    from ..jobs import RequestError, image
    from ..jobs.aws.policy import plan_sagemaker
    from ..jobs.local.runner import check_local
    from ..jobs.request import script

    request = _read_request(args).to_boto3()
    result = {"TrainingJobName": request["TrainingJobName"], "Valid": True}
    text = f"{args.request} is valid"
    if args.target == "local":
        result["NotApplied"] = check_local(request, args.waive)
        text += f"; not applied locally: {', '.join(result['NotApplied'])}"
    elif args.target == "sagemaker":
        plan_sagemaker(request)
        if warning := script.entry_point_warning(request):
            logging.getLogger("ferrostep.jobs").warning("%s", warning)
    elif faults := [*image.trainer_faults(request), *script.toolkit_faults(request)]:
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
        with contextlib.suppress(ValueError):  # There is no job until its source has arrived.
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
        _print(wait(request.training_job_name, show_logs=not args.quiet, **_polling(args)))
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


def _logs(args: argparse.Namespace) -> None:
    """Print what a job's hosts have printed."""
    from ..jobs import logs, logs_local

    if args.sagemaker:
        lines = logs(args.name, follow=args.follow, **_polling(args))
    else:
        lines = logs_local(args.name, follow=args.follow)
    for line in lines:
        print(json.dumps(line._asdict()) if args.json else line, flush=args.follow)


def _polling(args: argparse.Namespace) -> dict[str, Any]:
    return {} if args.poll is None else {"poll_seconds": args.poll}


def _read_request(args: argparse.Namespace) -> "CreateTrainingJobRequest":
    from ..jobs import CreateTrainingJobRequest

    request = CreateTrainingJobRequest.read(args.request)
    return request if args.name is None else request.replace(training_job_name=args.name)


def _description(args: argparse.Namespace) -> "Description":
    from ..jobs import describe, describe_local

    return describe(args.name) if args.sagemaker else describe_local(args.name)


def _print(result: object, text: str | None = None) -> None:
    from ..jobs.local.records import to_json

    print(to_json(result) if text is None else text)


def _show_progress(show: bool) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ferrostep.jobs").setLevel(logging.INFO if show else logging.WARNING)
