"""Reads a module as a chain of dense layers, by tracing it with `torch.fx`."""

import math
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch
from torch import fx, nn
from torch.nn import functional as F

# Dropout's probability, or an activation's name.
Operation = float | str

# These are traced through, so each is known by the function that it calls.
_LAYERS = (nn.Linear, nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.Dropout, nn.Flatten, nn.Identity)
_ACTIVATIONS = {"relu": "relu", "tanh": "tanh", "sigmoid": "logistic", "gelu": "gelu"}
_RESHAPES = {"flatten", "view", "reshape", "squeeze", "unsqueeze", "contiguous"}
_SIZE_ARITHMETIC = {operator.getitem, operator.mul, operator.floordiv, operator.sub, operator.add}
# A function that has one of these names is torch's only if it is one of these.
_FUNCTIONS = {
    getattr(module, name): name
    for module in (torch, F)
    for name in ["linear", "dropout", "relu_", "tanh_", "sigmoid_", *_ACTIVATIONS, *_RESHAPES]
    if hasattr(module, name) and (module, name) != (torch, "dropout")
}


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"Backprop does not support {what}; use autograd for this")


@dataclass
class Layer:
    name: str
    weight: torch.Tensor
    bias: torch.Tensor | None
    then: list[Operation] = field(default_factory=list)


@dataclass
class Chain:
    """What a module does to an input of one shape."""

    first: list[Operation] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    rows: int = 0
    shape: tuple[int, ...] = ()


class _Tracer(fx.Tracer):
    # Otherwise a buffer's value at this moment could decide a branch unseen.
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_transparent = type(m) in _LAYERS or isinstance(m, nn.Sequential)
        return not is_transparent and super().is_leaf_module(m, module_qualified_name)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        # A graph does not record the modes that its operations ran in.
        if not torch.is_grad_enabled():
            refuse("a part of the forward pass under no_grad")
        if torch.is_autocast_enabled("cpu"):
            refuse("autocast")
        return super().create_node(*args, **kwargs)


class _Caller(nn.Module):
    """Calls the model as a program does, where tracing it directly would skip its `__call__`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> Any:
        return self.model(x)


def _random_states() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), bytes(np.asarray(keys)), rest, torch.get_rng_state().tolist()


class Trace:
    """A module's forward pass as it is now."""

    def __init__(self, model: nn.Module) -> None:
        self._caller, before = _Caller(model), _random_states()
        try:
            with torch.enable_grad():
                self._graph = _Tracer().trace(self._caller)
        except NotImplementedError:
            raise
        except Exception as error:
            reason = f"a forward pass that torch.fx cannot trace, as with a branch ({error})"
            raise NotImplementedError(f"Backprop does not support {reason}") from error
        if _random_states() != before:
            refuse("a forward pass that draws random numbers of its own")

    def chain(self, shape: tuple[int, ...] | None) -> Chain:
        """The chain for an input of this shape. With None, only the operations are checked."""
        chain, nodes = Chain(), iter(self._graph.nodes)
        current = next(nodes)
        # Each node's value. The chain's own are tensors that have a shape and no memory.
        known: dict[fx.Node, Any] = {current: torch.empty(shape or (), device="meta")}
        for node in nodes:
            name = node.target if node.op == "call_method" else _FUNCTIONS.get(node.target)
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "get_attr":
                known[node] = operator.attrgetter(node.target)(self._caller)
                continue
            if _is_about_sizes(node, args):
                known[node] = 0 if shape is None else _evaluate(node, args, kwargs)
                continue
            if node.op == "call_module":
                layer = type(self._caller.get_submodule(node.target)).__name__
                refuse(f"the layer {layer} ({node.target})")
            if node.op != "output" and str(name).rstrip("_") not in (
                *_FUNCTIONS.values(),
                *_RESHAPES,
            ):
                kind = "a branch, at " if len(node.all_input_nodes) > 1 else ""
                refuse(f"{kind}the operation {getattr(node.target, '__name__', node.target)}")
            if (node.args[0] if node.args else node.kwargs.get("input")) is not current:
                refuse("a branch, or a result that is not the last layer's alone")
            value, current = known[current], node
            if name == "linear":
                value = _add_layer(chain, node, shape is not None, *args, **kwargs)
            elif name in _RESHAPES:
                value = value if shape is None else _evaluate(node, args, kwargs)
            elif name is not None:
                _add_operation(chain, name, *args, **kwargs)
            if value.dtype != torch.float32:
                refuse(f"a view as {value.dtype}")
            known[node] = value
        if not chain.layers:
            refuse("a model with no Linear layer")
        chain.shape = tuple(known[current].shape)
        return chain


def _is_about_sizes(node: fx.Node, args: Any) -> bool:
    if node.op == "call_method":
        return node.target in ("size", "dim")
    if node.target is getattr:
        return args[1] in ("shape", "ndim")
    return node.target in _SIZE_ARITHMETIC and not any(map(torch.is_tensor, args))


def _evaluate(node: fx.Node, args: Any, kwargs: Any) -> Any:
    function: Callable[..., Any] = (
        getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    )
    return function(*args, **kwargs)


def _add_operation(chain: Chain, name: str, input: Any, *args: Any, **kwargs: Any) -> None:
    names = {"dropout": ["p", "training", "inplace"], "relu": ["inplace"]}.get(name, [])
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    if given.get("approximate", "none") != "none":
        refuse("GELU with approximate='tanh'")
    if "out" in given or any(map(torch.is_tensor, given.values())):
        refuse(f"{name} with a further tensor")
    if name == "dropout" and not 0 <= given.get("p", 0.5) <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {given['p']}")
    if name == "dropout" and not (given.get("training", True) and given.get("p", 0.5)):
        return
    if not chain.layers and (name.endswith("_") or given.get("inplace")):
        refuse(f"an in-place {name.rstrip('_')} on the input")
    operation = float(given.get("p", 0.5)) if name == "dropout" else _ACTIVATIONS[name.rstrip("_")]
    (chain.layers[-1].then if chain.layers else chain.first).append(operation)


def _add_layer(
    chain: Chain, node: fx.Node, has_shape: bool, input: Any, weight: Any, bias: Any = None
) -> Any:
    sources = [source for source in node.all_input_nodes if source.op == "get_attr"]
    if len(sources) != 1 + (bias is not None) or weight.ndim != 2 or not weight.numel():
        refuse("a Linear layer whose weights are not a matrix of the model's own")
    name = str(sources[0].target).rpartition(".")[0]
    if bias is not None and bias.shape != weight.shape[:1]:
        refuse(f"a bias of shape {tuple(bias.shape)} in {name}")
    chain.layers.append(Layer(name, weight, bias))
    if not has_shape:
        return input
    if input.shape[-1:] != weight.shape[1:]:
        shape = tuple(input.shape)
        raise ValueError(f"{name} takes {weight.shape[1]} values a row, but gets shape {shape}")
    rows = math.prod(input.shape[:-1])
    if len(chain.layers) > 1 and rows != chain.rows:
        refuse(f"a reshaping that joins or splits rows, before {name}")
    chain.rows = rows
    return torch.empty((*input.shape[:-1], len(weight)), device="meta")
