"""What the three torch classes share: the step, `zero_grad`, and saving and loading state."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._core import StateLayout, TorchKernel
from . import fallback, norm, state, templates, tensors, wrappers
from .hooks import hooked_on_demand, is_profiled
from .state import Format, State
from .threads import openmp_entry_points

Group = dict[str, Any]

# The version of the compact formats. A group that has `moments` carries it.
_STATE_VERSION = 2


@dataclass
class _Detours:
    """What one step does about the parameters that the kernel could not take as they are."""

    #: For the kernel, by a parameter's number.
    stand_ins: dict[int, Any] = field(default_factory=dict)
    #: For torch's own step, by the `id` of their group.
    for_torch: dict[int, list[fallback.Entry]] = field(default_factory=dict)
    #: Parameters, and the copies that were stepped in their place.
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    #: States, and the plain ones that were counted in their place.
    states: list[tuple[State, State]] = field(default_factory=list)
    #: Parameters that had no state before.
    fresh: list[Tensor] = field(default_factory=list)
    #: Whether some gradient is out of the kernel's sight.
    is_partial: bool = False


class KernelOptimizer(torch.optim.Optimizer):
    """Steps a torch optimizer's groups and state with ferrostep's kernel."""

    # Lightning's wrappers inherit from this class, so a value here would hide the optimizer's own.
    #: With `max_grad_norm`, the last step's joint norm before clipping.
    grad_norm: float | None

    _is_sparse_adam: ClassVar[bool] = False

    def _start(self, **own_options: Any) -> None:
        """Comes before torch's constructor. Options that are not in use stay out of the groups."""
        self._own_defaults = {
            name: value
            for name, value in own_options.items()
            if value is not None and value is not False
        }
        self._start_kernel()

    def _start_kernel(self) -> None:
        self._kernel = TorchKernel(openmp_entry_points(), self._is_sparse_adam)
        self._zero = wrappers.enclosing_zero_optimizer()
        self._is_clipping_checked = False
        self.grad_norm = None

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        # `load_state_dict` comes here too, but only a copy brings its defaults.
        if "defaults" in saved:
            self._start_kernel()
            for param, saved_state in self.state.items():
                if isinstance(param, Tensor):
                    self.state[param] = state.legible(self._kernel, param, saved_state)

    def _settings(self, group: Group) -> Mapping[str, Any]:
        """Frameworks write groups directly, and leave out the keys that they do not know."""
        return ChainMap(group, self.defaults)

    def _format(self, group: Group) -> Format:
        settings = {**self.defaults, **group}
        if self._is_sparse_adam:
            return Format(settings.get("moments"), False, True, None)
        is_double = torch.get_default_dtype() == torch.float64 and not settings.get("fused")
        return Format(
            settings.get("moments"),
            bool(settings["amsgrad"]),
            bool(settings.get("lazy")),
            torch.float64 if is_double else torch.float32,
        )

    def _check_own_options(self, group: Group) -> None:
        if (group.get("state_version") or 1) > _STATE_VERSION:
            raise ValueError(
                f"the state has version {group['state_version']}, from a newer ferrostep"
            )
        group.pop("state_version", None)
        if group.get("moments") is not None:
            StateLayout("float32", (), group["moments"], False, False)
            group["state_version"] = _STATE_VERSION
        TorchKernel.clip_scale(group.get("max_grad_norm"), None)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, with any settings of its own."""
        self.defaults.update(self.__dict__.pop("_own_defaults", {}))
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            self._check_own_options(group)
            if group.get("capturable") and any(param.is_cpu for param in group["params"]):
                raise ValueError("capturable=True is for parameters on a GPU, not on the CPU")
            if group.get("max_grad_norm") is not None:
                wrappers.check_clipping([group])
        except Exception:
            self.param_groups.pop()
            raise

    def _norm_limit(self) -> float | None:
        limit = default = self.defaults.get("max_grad_norm")
        for number, group in enumerate(self.param_groups):
            own: float | None = group.get("max_grad_norm", default)
            if number and own != limit:
                raise ValueError(
                    "max_grad_norm limits the norm over all groups, so it must be the same in each"
                )
            limit = own
        return limit

    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns the closure's result, if any."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # GradScaler sets these two where it leaves the unscaling to the step.
        if getattr(self, "found_inf", None):
            return loss
        grad_scale = getattr(self, "grad_scale", None)
        loss_scale = 1.0 if grad_scale is None else float(grad_scale)
        limit, known_norm = self._norm_limit(), None
        if limit is not None:
            if not self._is_clipping_checked:
                self._check_clipping()
            # Under ZeroRedundancyOptimizer, DDP has given every rank every gradient.
            if owner := self._zero and self._zero():
                known_norm = self._joint_norm(owner.param_groups)
        unusual, changed, found_norm = self._kernel.step(
            self.param_groups, self.defaults, self.state, {}, limit, known_norm, loss_scale
        )
        if unusual:
            # A wrapper that comes after the first step brings parameters of its own.
            if limit is not None:
                self._check_clipping()
            changed, found_norm = self._step_with_detours(unusual, limit, known_norm, loss_scale)
        self.grad_norm = found_norm
        # So that autograd notices a graph that was built from the old values.
        increment_version(changed)
        if grad_scale is not None:
            # torch's fused step leaves the gradients unscaled.
            for group in self.param_groups:
                for param in group["params"]:
                    if param.grad is not None:
                        param.grad.detach().div_(loss_scale)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, as torch does. Its wrappers only run when something needs them."""
        if is_profiled() or torch.compiler.is_compiling():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                if set_to_none:
                    param.grad = None
                elif grad.is_cpu and not grad.requires_grad:
                    grad.zero_()
                else:
                    # torch detaches such a gradient first, and clears those on a GPU in batches.
                    return super().zero_grad(set_to_none)

    def _check_clipping(self) -> None:
        wrappers.check_clipping(self.param_groups)
        self._is_clipping_checked = True

    def _joint_norm(self, groups: list[Group]) -> float:
        return norm.joint_norm(self._kernel, (p for group in groups for p in group["params"]))

    def _step_with_detours(
        self,
        unusual: list[tuple[int, Tensor, Group]],
        limit: float | None,
        known: float | None,
        loss_scale: float,
    ) -> tuple[list[Tensor], float | None]:
        groups, detours = self.param_groups, _Detours()
        formats = {id(group): self._format(group) for group in groups}
        taken = {id(group) for group in groups if self._kernel.takes(group, self.defaults)}
        try:
            while unusual:
                for number, param, group in unusual:
                    format, is_taken = formats[id(group)], id(group) in taken
                    if is_taken and not self.state.get(param) and tensors.suits_kernel(param):
                        # Most parameters need nothing else. The rest come round again.
                        self._keep(param, state.fresh(self._kernel, param, format), detours)
                    else:
                        stand_in = self._stand_in(param, group, format, is_taken, detours)
                        detours.stand_ins[number] = stand_in
                if limit is not None and known is None and detours.is_partial:
                    known = self._joint_norm(groups)
                unusual, changed, found = self._kernel.step(
                    groups, self.defaults, self.state, detours.stand_ins, limit, known, loss_scale
                )
        except Exception:
            for param in detours.fresh:
                del self.state[param]
            raise
        for kept, counted in detours.states:
            kept["step"] = counted["step"]
        for param, stepped in detours.copies:
            tensors.local(param).detach().copy_(stepped)
        for group in groups:
            if entries := detours.for_torch.get(id(group)):
                clip = TorchKernel.clip_scale(limit, found)
                fallback.step(entries, self._settings(group), formats[id(group)], clip, loss_scale)
        return changed, found

    def _stand_in(
        self, param: Any, group: Group, format: Format, is_taken: bool, detours: _Detours
    ) -> tuple[Any, ...] | None:
        """The plain tensors that the kernel takes for `param`, or None if torch is to step it."""
        grad, saved = param.grad, self.state.get(param, {})
        if grad is None:
            return None
        is_sparse = grad.layout is not torch.strided
        if self._is_sparse_adam and not is_sparse:
            raise RuntimeError(
                "SparseAdam does not support dense gradients, please consider Adam instead"
            )
        if tensors.is_dtensor(param):
            detours.is_partial = True
        if not (is_taken and tensors.suits_kernel(param)):
            saved = state.decoded(self._kernel, param, saved)
            kept = self._keep(param, fallback.conformed(param, saved, group, format), detours)
            detours.for_torch.setdefault(id(group), []).append(fallback.Entry(param, grad, kept))
            detours.is_partial = True
            return None

        if tensors.is_dtensor(param) and grad.placements != param.placements:
            raise ValueError(
                f"a parameter is placed as {param.placements}, "
                f"but its gradient as {grad.placements}"
            )
        if not state.fits(param, saved, format):
            saved = state.grown(self._kernel, param, saved, format)
            saved = self._keep(param, state.converted(self._kernel, param, saved, format), detours)
        values, rows = tensors.local(param), None
        if tensors.is_lazy_view(values):
            values = values.detach().clone()
            detours.copies.append((param, values))
        if is_sparse:
            index, grad, depth = tensors.as_rows(grad, format.lazy and not self._is_sparse_adam)
            rows = (index, depth)
        plain_state = state.plain_state(saved, param)
        if plain_state is not saved:
            detours.states.append((saved, plain_state))
        return tensors.plain(values), tensors.readable(grad), rows, plain_state

    def _keep(self, param: Tensor, new: State, detours: _Detours) -> State:
        """Makes `new` the parameter's state, in the dict that a framework may already hold."""
        kept: State = self.state.setdefault(param, {})
        if not kept:
            detours.fresh.append(param)
        if not isinstance(kept, type(new)):
            kept = self.state[param] = new
        kept.update(new)
        for name in kept.keys() - new.keys():
            del kept[name]
        return kept

    def state_dict(self) -> dict[str, Any]:
        """The settings and the state, in plain dicts."""
        saved = super().state_dict()
        for key, kept in saved.get("state", {}).items():
            if isinstance(kept, state.CodedState):
                saved["state"][key] = dict(kept)
        return templates.template(saved) if wrappers.is_asked_for_template() else saved

    def _loaded_group(self, ours: Group, theirs: Group) -> Group:
        group = {name: value for name, value in theirs.items() if name not in ("moments", "lazy")}
        for name in ("moments", "lazy", "max_grad_norm"):
            if name in ours:
                group.setdefault(name, ours[name])
        # Version 1 has this key even when it is not in use.
        if group.get("max_grad_norm") is None and "max_grad_norm" not in self.defaults:
            group.pop("max_grad_norm", None)
        if not self._is_sparse_adam:
            group.setdefault("amsgrad", False)
            if any(param.is_cpu for param in ours["params"]):
                group["capturable"] = False
        self._check_own_options(group)
        return group

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of this class or of torch's own.

        The saved settings take over, except `moments` and `lazy`: the state is converted to this
        optimizer's. State that does not fit the parameters is refused, and changes nothing.
        """
        loaded: dict[Tensor, State] = {}

        # torch would cast all state to the parameter's dtype, so ours goes around its loader.
        def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any] | None:
            if [len(group["params"]) for group in saved["param_groups"]] != [
                len(group["params"]) for group in self.param_groups
            ]:
                return None  # For torch to refuse, in its own words.
            groups, rest = [], dict(saved["state"])
            for ours, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
                groups.append(self._loaded_group(ours, theirs))
                format = self._format(groups[-1])
                for param, key in zip(ours["params"], theirs["params"], strict=True):
                    if not rest.get(key):
                        continue
                    rest[key] = templates.filled_in(rest[key], self.state.get(param, {}))
                    if tensors.suits_kernel(param) and not groups[-1].get("differentiable"):
                        loaded[param] = state.loaded(self._kernel, param, rest.pop(key), format)
                    else:
                        rest[key] = state.decoded(self._kernel, param, rest[key])
            return {**saved, "state": rest, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(loaded), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)
