"""How parameters and gradients are arranged: an array, nested containers, or groups of those."""

from collections.abc import Iterable, Iterator, Mapping, MutableSequence, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._core import Links
from .rows import Rows

#: The keys and positions that lead to a leaf.
Path: TypeAlias = tuple[Any, ...]
#: A container, a key, and what the container held there.
Link: TypeAlias = tuple[Any, Any, Any]

_DictValues: Any = type({}.values())


def _entries(node: Any) -> list[tuple[Any, Any, Any]] | None:
    """Each child's part of a path, and the container and key that give it. None for a leaf."""
    if isinstance(node, np.ndarray | str | bytes):
        return None
    if isinstance(node, Mapping):
        return [(key, node, key) for key in node]
    if isinstance(node, Sequence):
        return [(at, node, at) for at in range(len(node))]
    if isinstance(node, _DictValues):
        return [(at, node.mapping, key) for at, key in enumerate(node.mapping)]
    return None


def _leaves(node: Any, links: list[Link], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Adds the links that it passes to `links`."""
    if (entries := _entries(node)) is None:
        yield path, node
    for part, container, key in entries or ():
        links.append((container, key, child := container[key]))
        yield from _leaves(child, links, (*path, part))


def _copied(node: Any) -> Any:
    """The same leaves in new dicts and lists."""
    if (entries := _entries(node)) is None:
        return node
    children = {part: _copied(container[key]) for part, container, key in entries}
    return children if isinstance(node, Mapping) else list(children.values())


def _name(path: Path) -> str:
    return "/".join(map(str, path))


def _root(params: object) -> Any:
    """`params`, or a list of its items if it is a tuple or can only be iterated over."""
    if isinstance(params, np.ndarray | Mapping | MutableSequence | _DictValues):
        return params
    if isinstance(params, Iterable) and not hasattr(params, "shape"):
        return list(params)
    raise TypeError(
        "params must be a NumPy array, or dicts, lists and tuples of them, not "
        f"{type(params).__name__} (for tensors, use ferrostep.torch.AdamW)"
    )


class Tree:
    """One group's parameters as they were found, and how to line its gradients up with them."""

    def __init__(self, params: object) -> None:
        self.given, self.root = params, _root(params)
        self.links: list[Link] = []
        leaves = dict(_leaves(self.root, self.links))
        self.copy = _copied(self.root)
        if not Links(self.links).are_intact():
            # A container such as an open `.npz` file makes a new array each time that it is asked.
            self.root, self.links = self.copy, []
            leaves = dict(_leaves(self.root, self.links))
        # As in JAX, None holds no parameter.
        self.paths = [path for path, leaf in leaves.items() if leaf is not None]
        self.arrays = [leaves[path] for path in self.paths]
        self.is_single = isinstance(self.root, np.ndarray)
        self.is_dict = isinstance(self.root, Mapping)
        self.is_flat = self.is_single or len(self.links) == len(self.paths)
        self.keys = [path[0] for path in self.paths if path]

    def names(self, group: int) -> list[str | None]:
        """Positions repeat from group to group, so after the first a name starts with its group."""
        if self.is_flat and not self.is_dict:
            return [None] * len(self.paths)
        prefix = f"group {group}/" if group and not self.is_dict else ""
        return [prefix + _name(path) for path in self.paths]

    def followed(self, params: object) -> "Tree":
        """The tree for `params`, which is what this one was given or has taken its place."""
        tree = Tree(self.root if params is self.given else params)
        if changed := sorted(map(_name, set(tree.paths) ^ set(self.paths))):
            raise ValueError(
                f"params has gained or lost {changed} since the optimizer was made; to use the "
                "container for something else, give the optimizer a copy of it"
            )
        found = dict(zip(tree.paths, tree.arrays, strict=True))
        tree.given, tree.paths, tree.keys = params, self.paths, self.keys
        tree.arrays = [found[path] for path in self.paths]
        return tree

    def to_pickle(self) -> Any:
        """The program's own container where that is plain, so that their copies stay linked too."""
        paths = [path for path, leaf in _leaves(self.root, []) if leaf is not None]
        return self.root if type(self.root) in (dict, list) and paths == self.paths else self.copy

    def flatten(self, grads: Any) -> list[Any]:
        if not self.is_flat:
            return _by_path(self.paths, grads)
        if self.is_dict:
            return _by_key(self.keys, grads)
        if isinstance(grads, list | tuple):
            if self.is_single and not all(
                isinstance(grad, np.ndarray | Rows | None) for grad in grads
            ):
                raise TypeError("the gradient must be a NumPy array, not a list")
            return list(grads)
        if self.is_single:
            return [grads]
        raise TypeError(f"grads must be a list, like params, not {type(grads).__name__}")


def _mismatch(unknown: list[Any], missing: list[Any]) -> ValueError:
    if unknown:
        return ValueError(f"grads has {unknown}, which params does not")
    return ValueError(f"grads lacks {missing}; give None to skip a parameter")


def _by_key(keys: list[Any], grads: Any) -> list[Any]:
    if type(grads) is dict and list(grads) == keys:
        return list(grads.values())
    if not isinstance(grads, Mapping):
        raise TypeError(f"grads must be a dict, like params, not {type(grads).__name__}")
    if len(grads) == len(keys) and all(map(grads.__contains__, keys)):
        return list(map(grads.__getitem__, keys))
    known = set(keys)
    raise _mismatch([k for k in grads if k not in known], [k for k in keys if k not in grads])


def _by_path(paths: list[Path], grads: Any) -> list[Any]:
    """None in place of a container skips all that is in it."""
    if _entries(grads) is None:
        raise TypeError(f"grads must be nested like params, and not be {type(grads).__name__}")
    given = dict(_leaves(grads, []))
    skipped = {path for path, grad in given.items() if grad is None}
    missing = [
        _name(path)
        for path in paths
        if path not in given and skipped.isdisjoint(path[:end] for end in range(len(path)))
    ]
    flat = [given.pop(path, None) for path in paths]
    if (unknown := [_name(path) for path in given if path not in skipped]) or missing:
        raise _mismatch(unknown, missing)
    return flat


class Forest:
    """Several groups. Gradients come as one dict, one flat list, or one entry for each group."""

    def __init__(self, trees: list[Tree]) -> None:
        self.trees = trees
        self.is_dict = all(tree.is_dict for tree in trees)
        self.is_flat = all(tree.is_flat for tree in trees)
        self.keys = [key for tree in trees for key in tree.keys]
        self.paths = [path for tree in trees for path in tree.paths]

    def flatten(self, grads: Any) -> list[Any]:
        if self.is_dict and isinstance(grads, Mapping):
            return _by_key(self.keys, grads) if self.is_flat else _by_path(self.paths, grads)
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
