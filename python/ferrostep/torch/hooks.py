"""torch's wrapper around `step`, for the times when anyone is listening."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

Step = TypeVar("Step", bound=Callable[..., Any])


def hooked_on_demand(step: Step) -> Step:
    """The wrapper runs hooks and labels the step for profilers, and outlasts a small step."""
    hooked = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
        return (hooked if is_watched else step)(self, *args, **kwargs)

    # Tells torch not to wrap it again.
    vars(choose)["hooked"] = True
    return cast(Step, choose)
