# ruff: noqa: F403
from ._stubs.examples import *
from ._stubs.models import *
from ._stubs.optimizer import *
from ._stubs.records import *
from ._stubs.system import *

__version__: str
