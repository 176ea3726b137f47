"""The module names under which version 1 pickles hold schedules, histories and metrics."""

import sys

from . import models, optimizer

sys.modules["ferrostep.schedule"] = optimizer
sys.modules["ferrostep.training"] = sys.modules["ferrostep.metrics"] = models
