"""AdamW for NumPy arrays."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Required, TypeAlias, TypedDict, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._config import resolve
from .._core import TrainingConfig
from .._files import StrPath
from .rows import Rows
from .schedule import Schedule, schedule_fields
from .tree import Forest, Tree

# NumPy has no bfloat16 of its own, so a state dict holds those bits as uint16.
_STATE_TYPES = {
    "F32": "float32",
    "F64": "float64",
    "BF16": "uint16",
    "I16": "int16",
    "I32": "int32",
}
_STATE_CODES = {name: code for code, name in _STATE_TYPES.items()} | {"int8": "I8", "uint8": "U8"}

Moments: TypeAlias = Literal["full", "bf16", "8bit"]
Params: TypeAlias = NDArray[Any] | Mapping[Any, "Params | None"] | Iterable["Params | None"]
Gradient: TypeAlias = NDArray[Any] | np.floating[Any] | Rows | None
Gradients: TypeAlias = Gradient | Mapping[Any, "Gradients"] | Sequence["Gradients"]


class Numbers(TypedDict, total=False):
    """The hyperparameters, which are also fields of `TrainingConfig`."""

    learning_rate: float
    weight_decay: float
    beta1: float
    beta2: float
    eps: float


class ParamGroup(Numbers, total=False):
    """Some parameters, and the arguments of `AdamW` in which they differ from the rest."""

    params: Required[Params]
    maximize: bool
    amsgrad: bool
    moments: Moments | None
    lazy: bool


class GroupChanges(TypedDict, total=False):
    """What `AdamW.set_group` takes."""

    learning_rate: float | None
    weight_decay: float | None
    beta1: float | None
    beta2: float | None
    eps: float | None
    maximize: bool | None


class GroupSettings(TypedDict):
    """What `AdamW.group_settings` returns."""

    learning_rate: float
    weight_decay: float
    beta1: float
    beta2: float
    eps: float
    maximize: bool


class OptimizerState(TypedDict):
    """What `AdamW.state_dict` returns. `arrays` has names such as "0.exp_avg"."""

    version: int
    parameters: list[dict[str, Any]]
    options: dict[str, Any]
    steps: int
    counts: list[int]
    arrays: dict[str, NDArray[Any]]


_NUMBERS = tuple(Numbers.__annotations__)
_OVERRIDES = tuple(GroupChanges.__annotations__)


def _check_keys(fields: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for key in fields:
        if key not in known:
            raise ValueError(_core.unknown_field_message(str(key), list(known)))


def _setting(name: str) -> Any:
    return property(
        lambda self: self._engine.setting(name),
        lambda self, value: self._engine.set_setting(name, value),
        doc=f"`{name}` from the next step on, for every group that does not set its own.",
    )


class AdamW:
    """AdamW, in place, on float32, float64, float16 or bfloat16 arrays of any layout.

    With t counted from 1 for each parameter:

        m = beta1*m + (1 - beta1)*g
        v = beta2*v + (1 - beta2)*g**2
        p = p*(1 - lr*wd) - lr * (m/(1 - beta1**t)) / (sqrt(v/(1 - beta2**t)) + eps)

    Args:
        params: An array, or any nesting of dicts, lists and tuples of arrays. Or a list of groups:
            dicts with those under "params", and any settings of their own. An array that you later
            put in an entry's place is trained in its stead.
        config: The settings, by default `TrainingConfig()`, whose weight decay is 1e-4.
        max_grad_norm: Scale all gradients so that their joint norm is at most this.
        check_finite: Raise `FloatingPointError` on a NaN or infinite gradient.
        moments: "bf16" for half of the state's memory, or "8bit" for a quarter.
        lazy: A `Rows` gradient changes only the rows that it names, decay included. Without
            this, it stands for the dense gradient that is zero in the other rows.
        amsgrad: Divide by the largest v so far.
        maximize: Climb instead of descending.
        schedule: A factor on the learning rate, by number of steps taken.
        **config_fields: Fields of `TrainingConfig` to change, such as `learning_rate`.

    Example:
        >>> import numpy as np, ferrostep as fs
        >>> weights = np.ones(2, np.float32)
        >>> optimizer = fs.AdamW(weights, learning_rate=0.25, weight_decay=0)
        >>> optimizer.step(np.float32([3, -3]))
        >>> weights.tolist()
        [0.75, 1.25]
    """

    # Without a dict, `opt.lr = ...` is an error and not a setting that is silently ignored.
    __slots__ = (
        "__weakref__",
        "_config",
        "_engine",
        "_flatten",
        "_groups",
        "_is_grouped",
        "_is_list",
        "_links",
        "_trees",
    )

    def __init__(
        self,
        params: Params | Sequence[ParamGroup],
        config: TrainingConfig | None = None,
        *,
        max_grad_norm: float | None = None,
        check_finite: bool = True,
        moments: Moments | None = None,
        lazy: bool = False,
        amsgrad: bool = False,
        maximize: bool = False,
        schedule: Schedule | None = None,
        **config_fields: Unpack[Numbers],
    ) -> None:
        self._config = resolve(TrainingConfig, "config", config, **config_fields)
        self._is_grouped = isinstance(params, list | tuple) and any(
            isinstance(item, Mapping) and "params" in item for item in params
        )
        groups: Any = params if self._is_grouped else [{"params": params}]
        for group in groups:
            if not isinstance(group, Mapping) or "params" not in group:
                raise TypeError('each group must be a dict with the key "params"')
            _check_keys(group, ("params", *_OVERRIDES, "amsgrad", "moments", "lazy"))
        options = {
            "settings": {**self._config.to_dict(), "maximize": maximize},
            "groups": [
                {
                    "overrides": {key: group.get(key) for key in _OVERRIDES},
                    "amsgrad": group.get("amsgrad", amsgrad),
                    "moments": group.get("moments", moments),
                    "lazy": group.get("lazy", lazy),
                }
                for group in groups
            ],
            "schedule": schedule_fields(schedule),
            "max_grad_norm": max_grad_norm,
            "check_finite": check_finite,
        }
        self._start(groups, options)

    def _start(self, groups: Sequence[Mapping[str, Any]], options: dict[str, Any]) -> None:
        self._groups = list(groups)
        self._watch(trees := [Tree(group["params"]) for group in groups])
        entries = [
            (array, name, group)
            for group, tree in enumerate(trees)
            for array, name in zip(tree.arrays, tree.names(group), strict=True)
        ]
        names = Counter(name for _, name, _ in entries if name is not None)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"the parameter name {repeated[0]!r} appears twice")
        only = None if self._is_grouped else trees[0]
        self._is_list = only and only.is_flat and not (only.is_dict or only.is_single)
        self._engine = _core.Optimizer(entries, options)

    def _watch(self, trees: list[Tree]) -> None:
        links = [link for tree in trees for link in tree.links]
        if self._is_grouped:
            links += [(group, "params", group["params"]) for group in self._groups]
        self._trees, self._links = trees, _core.Links(links) if links else None
        self._flatten = (Forest(trees) if self._is_grouped else trees[0]).flatten

    def _follow(self) -> None:
        """Takes over the arrays that the program has put in the place of others."""
        pairs = zip(self._trees, self._groups, strict=True)
        trees = [tree.followed(group.get("params", {})) for tree, group in pairs]
        self._engine.set_params([array for tree in trees for array in tree.arrays])
        self._watch(trees)

    def step(self, grads: Gradients) -> float | None:
        """Update the parameters. A step that raises has changed nothing.

        `grads` mirrors `params` and is only read; None skips a parameter and its counter, and
        `Rows` is a sparse gradient. With `max_grad_norm`, it returns the gradients' norm before
        clipping.
        """
        if self._links is not None and not self._links.are_intact():
            self._follow()
        if type(grads) is np.ndarray and self._trees[0].is_single:
            return self._engine.step([grads])
        if type(grads) is list and self._is_list:
            return self._engine.step(grads)
        return self._engine.step(self._flatten(grads))

    learning_rate: float = _setting("learning_rate")
    weight_decay: float = _setting("weight_decay")
    beta1: float = _setting("beta1")
    beta2: float = _setting("beta2")
    eps: float = _setting("eps")

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = json.loads(self._engine.options())
        return options

    @property
    def max_grad_norm(self) -> float | None:
        """The limit on the gradients' joint norm, or None. It can be set."""
        limit: float | None = self._options()["max_grad_norm"]
        return limit

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        self._engine.set_options({**self._options(), "max_grad_norm": limit})

    @property
    def config(self) -> TrainingConfig:
        """The present settings, apart from groups' own and the schedule."""
        numbers: dict[str, Any] = {name: self._engine.setting(name) for name in _NUMBERS}
        return self._config.replace(**numbers)

    @property
    def schedule(self) -> Schedule:
        """The schedule. The next step's rate is `learning_rate * schedule.factor(steps)`."""
        return Schedule(**self._options()["schedule"])

    @property
    def params(self) -> Any:
        """The arrays being optimized, arranged as given; with groups, one entry for each."""
        roots = [t.root if isinstance(t.root, dict | list) else t.copy for t in self._trees]
        return roots if self._is_grouped else roots[0]

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return self._engine.steps()

    @property
    def state_bytes(self) -> int:
        """The memory that the moments and other state take."""
        return self._engine.state_bytes()

    def group_settings(self, group: int) -> GroupSettings:
        """The settings that apply to a group, before the schedule."""
        options = self._options()
        own = options["groups"][group]["overrides"]
        settings = {key: options["settings"][key] if own[key] is None else own[key] for key in own}
        return cast(GroupSettings, settings)

    def set_group(self, group: int, **settings: Unpack[GroupChanges]) -> None:
        """Change a group's own settings. None makes it follow the optimizer's again."""
        _check_keys(settings, _OVERRIDES)
        options = self._options()
        options["groups"][group]["overrides"].update(settings)
        self._engine.set_options(options)

    def state_dict(self) -> OptimizerState:
        """A copy of the settings, counters and moments. The parameters' values are not in it.

        Example:
            >>> import numpy as np, ferrostep as fs
            >>> optimizer = fs.AdamW(np.ones(2))
            >>> optimizer.step(np.ones(2))
            >>> compact = fs.AdamW(np.ones(2), moments="bf16")
            >>> compact.load_state_dict(optimizer.state_dict())
            >>> compact.steps, compact.state_bytes
            (1, 8)
        """
        version, description, data, entries = self._engine.state()
        arrays = {
            name: data[start:end].view(_STATE_TYPES[code]).reshape(shape)
            for name, code, shape, (start, end) in entries
        }
        state = {"version": version, **json.loads(description), "arrays": arrays}
        return cast(OptimizerState, state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()`, or raise and change nothing.

        The saved settings take over, except `check_finite`, `moments` and `lazy`. The state is
        converted to this optimizer's `moments`.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, not {type(state).__name__}")
        if "version" not in state or not isinstance(state.get("arrays"), Mapping):
            raise ValueError("this is not the state_dict of a ferrostep.AdamW")
        entries = []
        for name, value in state["arrays"].items():
            array = np.asarray(value)
            code = _STATE_CODES.get(str(array.dtype), str(array.dtype))
            entries.append((name, code, array.shape, array.ravel().view(np.uint8)))
        description = json.dumps({key: value for key, value in state.items() if key != "arrays"})
        self._engine.restore(state["version"], description, entries)

    def save(self, path: StrPath) -> None:
        """Write what `state_dict` holds to a safetensors file, atomically."""
        self._engine.save(path)

    def load(self, path: StrPath) -> None:
        """Continue from a file that `save` wrote."""
        self._engine.load(path)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "params": [tree.to_pickle() for tree in self._trees],
            "is_grouped": self._is_grouped,
            "config": self._config,
            "state": self.state_dict(),
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._is_grouped, self._config = saved["is_grouped"], saved["config"]
        options = saved["state"]["options"]
        groups = [{"lazy": False, **group} for group in options["groups"]]  # Version 1 lacks it.
        self._start(
            [{"params": params} for params in saved["params"]], {**options, "groups": groups}
        )
        self.load_state_dict(saved["state"])

    def __repr__(self) -> str:
        count = sum(array.size for tree in self._trees for array in tree.arrays)
        return f"<AdamW on {count:,} values, learning_rate={self.learning_rate}, step {self.steps}>"
