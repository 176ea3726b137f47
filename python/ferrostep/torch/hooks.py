"""torch's wrappers around `step` and `zero_grad`, for the times when anyone is listening.

Only private names tell whether anyone is. Where torch has renamed one, the wrappers always run.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.autograd import profiler
from torch.optim import Optimizer

Step = TypeVar("Step", bound=Callable[..., Any])

_TORCHS = sys.modules[Optimizer.__module__]


def is_profiled() -> bool:
    return getattr(profiler, "_is_profiler_enabled", True)


def hooked_on_demand(step: Step) -> Step:
    """The wrapper runs hooks and labels the step for profilers, and outlasts a small step."""
    hooked = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        try:
            is_watched = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _TORCHS._global_optimizer_pre_hooks
                or _TORCHS._global_optimizer_post_hooks
                or profiler._is_profiler_enabled
            )
        except AttributeError:
            is_watched = True
        if not is_watched:
            return step(self, *args, **kwargs)
        # torch wraps a subclass's own step, and then that runs the hooks.
        outer = type(self).step
        is_wrapped = getattr(outer, "hooked", False) and inspect.unwrap(outer) is not step
        return (step if is_wrapped else hooked)(self, *args, **kwargs)

    # Tells torch not to wrap it again.
    vars(choose)["hooked"] = True
    return cast(Step, choose)
