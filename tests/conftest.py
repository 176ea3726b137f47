import pytest
from hypothesis import settings

import ferrostep as fs

from support import DIGITS

settings.register_profile(
    "seeded", derandomize=True, max_examples=100, deadline=None, database=None
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _restore_threads():
    before = fs.get_num_threads()
    yield
    fs.set_num_threads(before)


@pytest.fixture(scope="session")
def digits():
    return fs.ExampleSet.read(DIGITS)
