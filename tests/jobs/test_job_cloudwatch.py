"""A remote job's log, against moto's server and botocore's Stubber."""

import http.server
import itertools
import json
import logging
import threading
import time
import uuid

import boto3
import pytest
from botocore.stub import Stubber
from job_support import ferrostep_job

from ferrostep import jobs
from ferrostep.cli import main
from ferrostep.jobs.aws.logs import LOG_GROUP

FIRST, SECOND = "job/algo-1-1700000000", "job/algo-2-1700000001"


@pytest.fixture
def cloudwatch(s3):
    client = boto3.client("logs")
    client.create_log_group(logGroupName=LOG_GROUP)
    yield client
    client.delete_log_group(logGroupName=LOG_GROUP)


def write_stream(client, name, texts, offset=0):
    start = int(time.time()) // 600 * 600_000 + offset
    names = {"logGroupName": LOG_GROUP, "logStreamName": name}
    client.create_log_stream(**names)
    events = [{"timestamp": start + 2 * n, "message": text} for n, text in enumerate(texts)]
    for at in range(0, len(events), 10_000):
        client.put_log_events(**names, logEvents=events[at : at + 10_000])


@pytest.mark.parametrize("flags", [[], ["--quiet"]])
def test_submit_streams_the_log_of_its_own_job(cloudwatch, remote, tmp_path, capsys, caplog, flags):
    name = f"job-{uuid.uuid4().hex}"
    (tmp_path / "request.json").write_text(json.dumps(remote))
    write_stream(cloudwatch, f"{name}/algo-1-1700000000", ["one", "two\n"])
    write_stream(cloudwatch, f"{name}-2/algo-1-1700000000", ["of another job"])
    command = ["job", "submit", str(tmp_path / "request.json"), "--name", name, "--wait"]
    assert main([*command, "--poll", "0", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["TrainingJobStatus"] == "Completed"
    assert shown(caplog) == ([] if flags else ["algo-1 | one", "algo-1 | two"])
    assert main(["job", "logs", name, "--sagemaker", "--follow", "--poll", "0"]) == 0
    assert capsys.readouterr().out == "algo-1 | one\nalgo-1 | two\n"


def test_logs_go_past_the_first_page_of_events_and_of_streams(cloudwatch):
    write_stream(cloudwatch, FIRST, map(str, range(10_005)))
    for host in range(2, 53):
        write_stream(cloudwatch, f"job/algo-{host}-1700000000", ["other"], offset=1)
    lines = list(jobs.logs("job"))
    assert [line.text for line in lines] == ["0", *["other"] * 51, *map(str, range(1, 10_005))]
    assert {line.host for line in lines} == {f"algo-{host}" for host in range(1, 53)}


def test_an_unknown_job_is_an_error_and_not_an_empty_log(s3, capsys):
    assert main(["job", "logs", "absent", "--sagemaker"]) == 1
    assert "absent" in capsys.readouterr().err


class Service:
    """Scripted replies of SageMaker and CloudWatch, which check each call's arguments."""

    def __init__(self):
        self.jobs, self.logs = Stubber(boto3.client("sagemaker")), Stubber(boto3.client("logs"))
        self.clients = {"client": self.jobs.client, "logs_client": self.logs.client}

    def status(self, *statuses):
        for status in statuses:
            reply = {
                "TrainingJobName": "job",
                "TrainingJobArn": "arn",
                "TrainingJobStatus": status,
                "SecondaryStatus": status,
                "CreationTime": 0,
                "ModelArtifacts": {"S3ModelArtifacts": "s3://b"},
                "StoppingCondition": {},
            }
            self.jobs.add_response("describe_training_job", reply)

    def streams(self, *names):
        reply = {"logStreams": [{"logStreamName": name} for name in names]}
        asked = {"logGroupName": LOG_GROUP, "logStreamNamePrefix": "job/"}
        self.logs.add_response("describe_log_streams", reply, asked)

    def page(self, stream, token, next_token, *times):
        asked = {"logGroupName": LOG_GROUP, "logStreamName": stream, "startFromHead": True}
        events = [{"timestamp": moment, "message": str(moment)} for moment in times]
        reply = {"events": events, "nextForwardToken": next_token}
        self.logs.add_response(
            "get_log_events", reply, asked | ({"nextToken": token} if token else {})
        )

    def fault(self, method, code, times=1):
        for _ in range(times):
            self.logs.add_client_error(method, code)

    def wait(self):
        return jobs.wait("job", poll_seconds=0, **self.clients)["TrainingJobStatus"]


@pytest.fixture
def service(isolated, caplog):
    caplog.set_level(logging.INFO, "ferrostep.jobs")
    service = Service()
    with service.jobs, service.logs:
        yield service
    service.jobs.assert_no_pending_responses()
    service.logs.assert_no_pending_responses()


def shown(caplog):
    return [message for message in caplog.messages if " | " in message]


def test_late_groups_late_hosts_empty_pages_and_last_lines(service, caplog):
    service.status("InProgress", "InProgress", "Failed")
    service.fault("describe_log_streams", "ResourceNotFoundException")
    service.streams(FIRST)
    service.page(FIRST, None, "a", 1)
    service.page(FIRST, "a", "b")
    service.page(FIRST, "b", "c", 2)
    service.page(FIRST, "c", "c")
    service.streams(FIRST)
    service.page(FIRST, "c", "c")
    service.streams(FIRST, SECOND)  # After the job has ended.
    service.page(FIRST, "c", "c")
    service.page(SECOND, None, "x", 3)
    service.page(SECOND, "x", "x")
    with pytest.raises(jobs.JobNotCompletedError):
        service.wait()
    assert shown(caplog) == ["algo-1 | 1", "algo-1 | 2", "algo-2 | 3"]


@pytest.mark.parametrize("reader", ["wait", "logs"])
def test_a_long_throttling_loses_and_repeats_no_line(service, caplog, reader):
    service.status("Completed")
    service.streams(FIRST, SECOND)
    service.page(FIRST, None, "a", 1)
    service.page(SECOND, None, "x", 2, 4)
    service.fault("get_log_events", "ThrottlingException", times=8)  # This round is given up.
    service.fault("describe_log_streams", "ThrottlingException", times=5)
    service.streams(FIRST, SECOND)
    service.page(FIRST, "a", "b", 3)
    service.page(FIRST, "b", "b")
    service.page(SECOND, "x", "x")
    if reader == "wait":
        assert service.wait() == "Completed"
        lines = shown(caplog)
    else:
        lines = list(map(str, jobs.logs("job", follow=True, poll_seconds=0, **service.clients)))
    assert lines == ["algo-1 | 1", "algo-2 | 2", "algo-1 | 3", "algo-2 | 4"]


def test_an_expired_token_repeats_no_line(service, caplog):
    service.status("Completed")
    service.streams(FIRST)
    service.page(FIRST, None, "a", 1, 2)
    service.page(FIRST, "a", "a")
    service.streams(FIRST)
    service.fault("get_log_events", "InvalidParameterException")
    service.page(FIRST, None, "b", 1)
    service.page(FIRST, "b", "c", 2, 3)
    service.page(FIRST, "c", "c")
    service.wait()
    assert shown(caplog) == ["algo-1 | 1", "algo-1 | 2", "algo-1 | 3"]


def test_a_forbidden_log_is_one_warning_and_the_wait_goes_on(service, caplog):
    service.status("InProgress", "InProgress", "Completed")
    service.fault("describe_log_streams", "AccessDeniedException")
    assert service.wait() == "Completed"
    assert caplog.text.count("log cannot be read") == 1


class Flaky(http.server.BaseHTTPRequestHandler):
    """Before each good reply it hangs up, breaks a reply off, and throttles."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        turn = next(self.server.turns)
        if turn == "hang up":
            return
        reply = {
            "TrainingJobArn": "arn",
            "TrainingJobStatus": "Completed",
            "SecondaryStatus": "Completed",
            "logStreams": [{"logStreamName": FIRST}],
            "events": [] if "nextToken" in asked else [{"timestamp": 1, "message": "hello"}],
            "nextForwardToken": "end",
        }
        body = json.dumps({"__type": "ThrottlingException"} if turn == "throttle" else reply)
        self.send_response(400 if turn == "throttle" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: 5 if turn == "break off" else None].encode())


def test_the_command_outlasts_a_flaky_connection(remote, tmp_path, monkeypatch):
    (tmp_path / "request.json").write_text(json.dumps(remote))
    with http.server.HTTPServer(("127.0.0.1", 0), Flaky) as server:
        server.turns = itertools.cycle(["answer", "hang up", "break off", *["throttle"] * 5])
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        try:
            done = ferrostep_job("submit", tmp_path / "request.json", "--wait", "--poll", "0")
        finally:
            server.shutdown()
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("algo-1 | hello") == 1
