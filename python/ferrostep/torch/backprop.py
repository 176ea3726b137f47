"""The forward pass, the loss and the backward pass of a dense network, in one call."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from .. import _core
from . import losses
from .chain import Chain, Trace, refuse
from .threads import openmp_entry_points
from .watch import Watch

# A program has a few modes, such as `train` and `eval`, and a few shapes, such as a last batch's.
_REMEMBERED = 8
# From about this many values on, the allocator gets a tensor's memory anew from the system.
_LARGE = 1 << 15
_Pairs = list[tuple[torch.Tensor, torch.Tensor]]
_TORCHS = vars(sys.modules[nn.Module.__module__])


def _hook_tables(attributes: dict[str, Any]) -> list[Any]:
    """Found by the words in their names, which torch keeps private."""
    return [
        table
        for name, table in attributes.items()
        if "hooks" in name and ("forward" in name or "backward" in name) and isinstance(table, dict)
    ]


_GLOBAL_HOOKS = _hook_tables(_TORCHS)
_TENSOR_HOOKS = [
    name for name in dir(torch.Tensor) if name.startswith("_") and name.endswith("_hooks")
]


def _remember(table: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(table) >= _REMEMBERED:
        del table[next(iter(table))]
    return table.setdefault(key, value)


def _check_modules(model: nn.Module) -> None:
    for path, module in model.named_modules(prefix="model"):
        for kind in type(module).__mro__:
            if kind.__module__.startswith(("torch.distributed", "torch.nn.parallel", "deepspeed")):
                refuse(f"the distributed wrapper {type(module).__name__} ({path})")
        if parametrize.is_parametrized(module):
            refuse(f"the parametrization of {path}")
        if any(_hook_tables(vars(module))):
            refuse(f"a hook on {path}")


def _check_tensor(name: str, tensor: torch.Tensor) -> None:
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        refuse(f"{name} of type {type(tensor).__name__}")
    if tensor.dtype is not torch.float32:
        refuse(f"{name} of type {tensor.dtype}")
    if not tensor.is_cpu:
        refuse(f"{name} on the device {tensor.device}")
    if tensor.layout is not torch.strided or tensor.is_neg():
        refuse(f"{name} that is sparse or a negated view")


class _Plan:
    """A traced model on inputs of one shape."""

    def __init__(self, chain: Chain) -> None:
        self.chain, self.networks = chain, dict[tuple[str, int], _core.TorchNetwork]()
        self.width = len(chain.layers[-1].weight)
        operations = [*chain.first, *(step for layer in chain.layers for step in layer.then)]
        self.drops = any(isinstance(step, float) for step in operations)
        # Each parameter, its name and shape, and the level whose errors its gradient needs.
        self.entries = [
            (param, f"a parameter of {layer.name}", param.shape, level)
            for level, layer in enumerate(chain.layers, 1)
            for param in (layer.weight, layer.bias)
            if param is not None
        ]
        self.has_ties = len({id(entry[0]) for entry in self.entries}) < len(self.entries)


class Backprop:
    """Stands in for `loss = criterion(model(x), y); loss.backward()` on a dense network.

    It works on the model's own parameters and adds to their `grad`, so the rest of the program
    stays as it is. Whatever it cannot do as autograd would, it refuses with `NotImplementedError`.

    Args:
        model: A module that `torch.fx` traces to a chain of Linear, ReLU, Tanh, Sigmoid, GELU,
            Dropout, Flatten and Identity, in float32 on the CPU.
        loss: Gives a scalar from the output and the target. `CrossEntropyLoss`,
            `BCEWithLogitsLoss` and `MSELoss` are the fastest, and autograd takes any other.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
        >>> backprop = Backprop(model, nn.CrossEntropyLoss())
        >>> loss = backprop(torch.randn(8, 4), torch.randint(3, (8,)))
        >>> loss.shape, model[0].weight.grad.shape
        (torch.Size([]), torch.Size([16, 4]))
    """

    def __init__(self, model: nn.Module, loss: Callable[..., torch.Tensor]) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if not callable(loss):
            raise TypeError(f"loss must be callable, not {type(loss).__name__}")
        self._model, self._loss = model, losses.as_module(loss)
        self._kernel = _core.TorchKernel(openmp_entry_points(), False)
        self._traces: dict[Watch, tuple[Trace, bool, dict[torch.Size, _Plan]]] = {}
        self._buffers: dict[int, tuple[np.ndarray[Any, Any], Callable[[], object]]] = {}
        self._trace()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model, self._loss)

    def _trace(self) -> tuple[Trace, bool, dict[torch.Size, _Plan]]:
        """The model as it is now, whether the loss has been altered, and the plans so far."""
        for watch in reversed(self._traces):
            if watch.holds():
                return self._traces[watch]
        _check_modules(self._model)
        own = [self._loss] if isinstance(self._loss, nn.Module) else []
        watch = Watch([*self._model.modules(), *(it for it in own if losses.is_known(it))])
        try:
            trace = Trace(self._model)
        finally:
            if has_effects := not watch.holds():
                watch.restore()
        if has_effects:
            refuse("a forward pass that changes an attribute or a variable")
        trace.chain(None)
        is_hooked = any("forward" in vars(it) or any(_hook_tables(vars(it))) for it in own)
        found: tuple[Trace, bool, dict[torch.Size, _Plan]] = _remember(
            self._traces, watch, (trace, is_hooked, {})
        )
        return found

    def _plan(self, x: torch.Tensor) -> tuple[_Plan, bool]:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x must be a tensor, not {type(x).__name__}")
        _check_tensor("an input", x)
        if torch.is_autocast_enabled("cpu"):
            refuse("autocast")
        if any(_GLOBAL_HOOKS):
            refuse("a hook on all modules")
        if not torch.is_grad_enabled():
            raise RuntimeError("gradients are disabled here, as by no_grad or inference_mode")
        trace, is_hooked, plans = self._trace()
        plan = plans.get(x.shape) or _remember(plans, x.shape, _Plan(trace.chain(tuple(x.shape))))
        for param, name, shape, _ in plan.entries:
            _check_tensor(name, param)
            if param.shape != shape:
                plans.clear()
                return self._plan(x)
            for table in _TENSOR_HOOKS:
                if getattr(param, table):
                    refuse(f"a hook on {name}")
        return plan, is_hooked

    def _network(self, plan: _Plan, objective: str, lowest: int) -> _core.TorchNetwork:
        if (network := plan.networks.get((objective, lowest))) is None:
            chain = plan.chain
            layers = [(it.weight.shape[::-1], it.bias is not None, it.then) for it in chain.layers]
            network = _core.TorchNetwork(
                self._kernel, chain.first, layers, objective, chain.rows, lowest
            )
            _remember(plan.networks, (objective, lowest), network)
        return network

    def _fresh(self, index: int, param: torch.Tensor) -> torch.Tensor:
        """A gradient for a contiguous parameter, in the last one's memory if nothing holds that."""
        if (size := param.numel()) < _LARGE:
            return torch.empty_like(param)
        memory, lent = self._buffers.get(index, (None, None))
        if memory is None or lent is None or lent() is not None or len(memory) != size:
            room = np.empty(size + 16, np.float32)
            memory = room[-room.ctypes.data % 64 // 4 :][:size]
        # The tensor's storage keeps this view alive, and nothing else does.
        view = memory.reshape(param.shape)
        self._buffers[index] = memory, weakref.ref(view)
        return torch.from_numpy(view)

    def __call__(self, x: torch.Tensor, y: Any, scale: float = 1.0) -> torch.Tensor:
        """Return the loss times `scale`, and add its gradient to the parameters' `grad`.

        If `x` requires a gradient, the gradient flows on into whatever made it.
        """
        plan, is_hooked = self._plan(x)
        shape, entries = plan.chain.shape, plan.entries
        native = losses.native(self._loss, is_hooked, y, shape, plan.width)
        lowest = 0 if x.requires_grad else next((e[3] for e in entries if e[0].requires_grad), None)
        if lowest is None or not plan.chain.rows:
            loss: torch.Tensor = self._loss(self._model(x), y) * scale
            torch.autograd.backward(loss)
            return loss.detach()
        seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_()) if plan.drops else 0
        inputs = [entry[0].contiguous() for entry in entries], x.contiguous(), seed
        if native is not None:
            network = self._network(plan, native.objective, lowest)
            reduction = native.factor * scale, native.is_mean
            value = self._backward(plan, network, x, (*inputs, native.truth, reduction), None)
            if value is not None:
                return torch.scalar_tensor(value, dtype=torch.float32, device=x.device)

        network = self._network(plan, "linear", lowest)
        output = torch.empty(shape, dtype=torch.float32, device="cpu")
        this_pass = network.outputs(*inputs, output)
        # A copy, since a loss may change its argument in place.
        result: torch.Tensor = self._loss(output.requires_grad_().clone(), y)
        loss = result if scale == 1 else result * scale
        torch.autograd.backward(loss)
        if output.grad is not None:
            self._backward(plan, network, x, (*inputs, output.grad, (1.0, False)), this_pass)
        return loss.detach()

    def _backward(
        self,
        plan: _Plan,
        network: _core.TorchNetwork,
        x: torch.Tensor,
        arguments: tuple[Any, ...],
        after_pass: int | None,
    ) -> float | None:
        """Has the engine write the gradients, and only then hands them to their tensors."""
        params, rows, seed, truth, reduction = arguments
        grads: list[tuple[torch.Tensor, bool] | None] = []
        new: _Pairs = []
        through_autograd: _Pairs = []
        added = []
        for index, contiguous in enumerate(params):
            param = plan.entries[index][0]
            if not param.requires_grad:
                grads.append(None)
                continue
            is_usual = param is contiguous and param.is_leaf and not plan.has_ties
            grad = param.grad if is_usual else None
            if grad is not None and losses.is_plain(grad, torch.float32) and grad.is_contiguous():
                grads.append((grad, True))
                added.append(grad)
            else:
                grads.append((fresh := self._fresh(index, contiguous), False))
                (new if is_usual and grad is None else through_autograd).append((param, fresh))
        x_grad = None
        if x.requires_grad:
            x_grad = torch.empty(x.shape, dtype=torch.float32, device="cpu")
            through_autograd.append((x, x_grad))
        value = network.gradient(params, rows, seed, truth, reduction, grads, x_grad, after_pass)
        if value is not None:
            for param, grad in new:
                param.grad = grad
            if added:
                torch.autograd.graph.increment_version(added)
            if through_autograd:
                tensors, theirs = zip(*through_autograd, strict=True)
                torch.autograd.backward(tensors, theirs)
        return value
