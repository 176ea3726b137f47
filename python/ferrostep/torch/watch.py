"""Tells whether anything that a module's forward pass reads has changed since it was traced."""

import dis
import math
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from .._core import Links

# How far to follow a module's own attributes, as in `self.config.rates[0]`, and how large they get.
_DEPTH, _LARGEST = 3, 256


class Watch:
    """The attributes of some modules, and the names that their own methods use."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._links: list[tuple[Any, Any, Any]] = []
        self._containers: list[Any] = []
        # What no container holds: each is a way to read a value, and that value.
        self._readings: list[tuple[Callable[[], Any], Any]] = []
        self._seen = set(map(id, modules))
        for module in modules:
            # No forward pass reads the hooks of `state_dict`, a third of the containers.
            self._seen.update(id(it) for name, it in vars(module).items() if "state_dict" in name)
            # Buffers are traced as parameters are, so their values decide nothing.
            self._seen.update(map(id, module.buffers(recurse=False)))
            self._add_entries(vars(module), _DEPTH + 1)
            for kind in type(module).__mro__:
                if kind.__module__.partition(".")[0] not in ("torch", "builtins"):
                    self._add_entries(vars(kind), 2)
        self._intact, self._sizes = Links(self._links), list(map(len, self._containers))
        # A Sequential runs its layers in the order of their keys.
        self._ordered = [module._modules for module in modules if len(module._modules) > 1]
        self._orders = list(map(tuple, self._ordered))
        self._attributes = [(vars(module), dict(vars(module))) for module in modules]

    def holds(self) -> bool:
        return (
            list(map(len, self._containers)) == self._sizes
            and self._intact.are_intact()
            and list(map(tuple, self._ordered)) == self._orders
            and (not self._readings or all(read() == old for read, old in self._readings))
        )

    def restore(self) -> None:
        """Undo what tracing has done to the modules' attributes, and to their lists."""
        for attributes, before in self._attributes:
            attributes.clear()
            attributes.update(before)
        for container, size in zip(self._containers, self._sizes, strict=True):
            if isinstance(container, list):
                del container[size:]

    def _add_entries(self, container: Any, depth: int) -> None:
        self._containers.append(container)
        entries = enumerate(container) if isinstance(container, list) else container.items()
        for key, value in list(entries):
            self._add_link(container, key, value, depth - 1)

    def _add_link(self, container: Any, key: Any, value: Any, depth: int) -> None:
        self._links.append((container, key, value))
        self._add(value, depth)

    def _add(self, value: Any, depth: int) -> None:
        if depth <= 0 or id(value) in self._seen:
            return
        if isinstance(value, types.FunctionType):
            self._seen.add(id(value))
            self._add_names(value)
        elif type(value) in (Tensor, np.ndarray):
            if math.prod(value.shape) <= _LARGEST and not getattr(value, "is_meta", False):
                self._add_reading(lambda: repr(value.tolist()))
        elif isinstance(value, dict | list):
            self._seen.add(id(value))
            if len(value) <= _LARGEST:
                self._add_entries(value, depth)
        elif type(value).__module__.partition(".")[0] not in ("torch", "builtins"):
            self._add(getattr(value, "__dict__", None), depth)

    def _add_names(self, function: types.FunctionType) -> None:
        if (function.__module__ or "").partition(".")[0] == "torch":
            return
        used = {
            step.argval for step in dis.get_instructions(function) if step.opname == "LOAD_GLOBAL"
        }
        for name in used & function.__globals__.keys():
            self._add_link(function.__globals__, name, value := function.__globals__[name], _DEPTH)
            if isinstance(value, types.ModuleType):
                for attribute in vars(value).keys() & function.__code__.co_names:
                    self._add_link(vars(value), attribute, getattr(value, attribute), _DEPTH - 1)
        for cell in function.__closure__ or ():
            if cell != types.CellType():
                # The reading holds the content, so that no other object can take its id.
                self._add_reading(partial(_content_id, cell, cell.cell_contents))
                self._add(cell.cell_contents, _DEPTH)

    def _add_reading(self, read: Callable[[], Any]) -> None:
        self._readings.append((read, read()))


def _content_id(cell: types.CellType, _held: object) -> int:
    return id(cell.cell_contents)
