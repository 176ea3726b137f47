"""Tells whether anything that a module's forward pass depends on has changed since it was traced."""

import dis
import types
from typing import Any

from torch import nn

from .._core import Links

# How far to follow a module's own attributes, as in `self.config.rates[0]`, and how large they get.
_DEPTH, _LARGEST = 3, 256


class Watch:
    """The attributes of some modules, and the names that their own methods use."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._links: list[tuple[Any, Any, Any]] = []
        self._containers: list[Any] = []
        self._cells: list[tuple[types.CellType, Any]] = []
        self._seen: set[int] = set()
        for module in modules:
            # The hooks of `state_dict` are a third of the containers, and no forward pass reads them.
            self._seen.update(id(it) for name, it in vars(module).items() if "state_dict" in name)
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
            and (not self._cells or all(cell.cell_contents is old for cell, old in self._cells))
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
        for key, value in list(enumerate(container) if isinstance(container, list) else container.items()):
            self._add_link(container, key, value, depth - 1)

    def _add_link(self, container: Any, key: Any, value: Any, depth: int) -> None:
        self._links.append((container, key, value))
        self._add(value, depth)

    def _add(self, value: Any, depth: int) -> None:
        if not depth or id(value) in self._seen:
            return
        if isinstance(value, types.FunctionType):
            self._seen.add(id(value))
            self._add_names(value)
        elif isinstance(value, dict | list):
            self._seen.add(id(value))
            if len(value) <= _LARGEST:
                self._add_entries(value, depth)
        elif type(value).__module__.partition(".")[0] not in ("torch", "builtins"):
            self._add(getattr(value, "__dict__", None), depth)

    def _add_names(self, function: types.FunctionType) -> None:
        if (function.__module__ or "").partition(".")[0] == "torch":
            return
        used = {step.argval for step in dis.get_instructions(function) if step.opname == "LOAD_GLOBAL"}
        for name in used & function.__globals__.keys():
            self._add_link(function.__globals__, name, function.__globals__[name], 2)
        for cell in function.__closure__ or ():
            self._cells.append((cell, cell.cell_contents))
            self._add(cell.cell_contents, 2)
