"""The module names under which version 1 pickles hold the errors of jobs."""

import sys

from . import request
from .aws import sagemaker

sys.modules["ferrostep.jobs.schema"] = request
sys.modules["ferrostep.jobs.sagemaker"] = sagemaker
