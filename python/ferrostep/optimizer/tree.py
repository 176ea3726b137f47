"""How parameters and gradients are arranged: an array, a list, a dict, or groups of those."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .rows import Rows


class Tree:
    """One group's parameters, and how to line its gradients up with them."""

    def __init__(self, params: object) -> None:
        self.names: list[str] | None = None
        self.is_single = isinstance(params, np.ndarray)
        self.arrays: list[Any]
        if self.is_single:
            self.arrays = [params]
        elif isinstance(params, Mapping):
            if not all(isinstance(name, str) for name in params):
                raise TypeError("the keys of params must be strings")
            self.names, self.arrays = list(params), list(params.values())
        elif isinstance(params, Iterable) and not hasattr(params, "shape"):
            self.arrays = list(params)
        else:
            raise TypeError(
                "params must be a NumPy array, or a list or dict of them, not "
                f"{type(params).__name__} (for tensors, use ferrostep.torch.AdamW)"
            )

    def rebuilt(self) -> Any:
        if self.names is not None:
            return dict(zip(self.names, self.arrays, strict=True))
        return self.arrays[0] if self.is_single else list(self.arrays)

    def flatten(self, grads: Any) -> list[Any]:
        if self.names is not None:
            return by_name(self.names, grads)
        if type(grads) is list and not self.is_single:
            return grads
        if isinstance(grads, list | tuple):
            if self.is_single and not all(
                isinstance(grad, np.ndarray | Rows | None) for grad in grads
            ):
                raise TypeError("the gradient must be a NumPy array, not a list")
            return list(grads)
        if self.is_single:
            return [grads]
        raise TypeError(f"grads must be a list, like params, not {type(grads).__name__}")


def by_name(names: list[str], grads: Any) -> list[Any]:
    if not isinstance(grads, dict) and not isinstance(grads, Mapping):
        raise TypeError(f"grads must be a dict, like params, not {type(grads).__name__}")
    if len(grads) == len(names) and all(map(grads.__contains__, names)):
        return list(map(grads.__getitem__, names))
    known = set(names)
    if unknown := [name for name in grads if name not in known]:
        raise ValueError(f"grads has {unknown}, which params does not")
    missing = [name for name in names if name not in grads]
    raise ValueError(f"grads lacks {missing}; give None to skip a parameter")


class Forest:
    """Several groups. Gradients come as one dict, one flat list, or one entry for each group."""

    def __init__(self, trees: list[Tree]) -> None:
        self.trees = trees
        self.names = [name for tree in trees for name in tree.names or ()]
        self.is_named = all(tree.names is not None for tree in trees)
        if len(set(self.names)) < len(self.names):
            raise ValueError("a parameter name appears in two groups")

    def flatten(self, grads: Any) -> list[Any]:
        if self.is_named and isinstance(grads, Mapping):
            return by_name(self.names, grads)
        if not isinstance(grads, list | tuple):
            raise TypeError(f"grads must be a list, like the groups, not {type(grads).__name__}")
        if not any(isinstance(entry, list | tuple | dict) for entry in grads):
            return list(grads)
        parts = [tree.flatten(entry) for tree, entry in zip(self.trees, grads, strict=False)]
        if len(grads) != len(self.trees) or any(
            len(part) != len(tree.arrays) for part, tree in zip(parts, self.trees, strict=True)
        ):
            sizes = [len(tree.arrays) for tree in self.trees]
            raise ValueError(f"grads does not mirror the groups, which have {sizes} parameters")
        return [grad for part in parts for grad in part]
