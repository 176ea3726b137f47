import os
import signal

import pytest
from hypothesis import settings

import ferrostep as fs

from support import DIGITS

settings.register_profile(
    "seeded", derandomize=True, max_examples=100, deadline=None, database=None
)
settings.load_profile("seeded")

# A background job ignores Ctrl-C, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Keep records in the test's folder, and any AWS call on loopback with dummy credentials."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "FERROSTEP_HOME": str(tmp_path / "home"),
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": "http://127.0.0.1:0",
        "AWS_MAX_ATTEMPTS": "1",
        "HF_HUB_OFFLINE": "1",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def _restore_threads():
    before = fs.get_num_threads()
    yield
    fs.set_num_threads(before)


@pytest.fixture(scope="session")
def digits():
    return fs.ExampleSet.read(DIGITS)
