"""The Adam and AdamW entries of PyTorch's own optimizer test table, run against our classes."""

import copy
import functools
import warnings

import pytest
import torch

import ferrostep.torch

# Importing torch's test helpers freezes its backend flags for the rest of the process.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal import common_optimizers

(INFO,) = (info for info in common_optimizers.optim_db if info.optim_cls is torch.optim.AdamW)
(ADAM,) = (info for info in common_optimizers.optim_db if info.optim_cls is torch.optim.Adam)
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]
SHAPES = [(), (1,), (10, 5), (2, 3, 4), (0, 3)]


def cases(inputs):
    return [pytest.param(entry.kwargs, id=entry.desc) for entry in inputs]


WITH_FLAGS = common_optimizers._get_optim_inputs_including_global_cliquey_kwargs(
    "cpu", torch.float32, INFO
)
SUPPORTED = cases(entry for entry in WITH_FLAGS if not entry.kwargs["differentiable"])
DIFFERENTIABLE = cases(entry for entry in WITH_FLAGS if entry.kwargs["differentiable"])
PLAIN = cases(INFO.optim_inputs_func("cpu"))
# torch lists tensors as settings only for other devices, but takes them on a CPU too.
TENSOR_SETTINGS = [
    pytest.param({**entry.kwargs, "capturable": False}, id=entry.desc)
    for device in ("cuda", "mps")
    for entry in INFO.optim_inputs_func(device)
    if torch.is_tensor(entry.kwargs.get("lr"))
]


def make(kind, kwargs, dtype=torch.float32, grouped=False):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, dtype=dtype, generator=generator) for shape in SHAPES]
    if grouped:
        params = [{"params": params[:2]}, {"params": params[2:], "lr": 0.03, "weight_decay": 0}]
    return kind(params, **copy.deepcopy(kwargs))


def parameters(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def run(optimizer, steps, gradient_dtype=None):
    """Each step leaves out another parameter, so that the counters drift apart."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for index, param in enumerate(parameters(optimizer)):
            grad = torch.randn(
                param.shape, dtype=gradient_dtype or param.dtype, generator=generator
            )
            param.grad = None if index == step % 7 else grad.to(param.dtype)
        optimizer.step()
    return optimizer


def assert_alike(ours, theirs):
    torch.testing.assert_close(parameters(ours), parameters(theirs))
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    for our_group, their_group in zip(ours.param_groups, theirs.param_groups, strict=True):
        assert our_group.keys() == their_group.keys()
        for key in their_group.keys() - {"params"}:
            assert our_group[key] == their_group[key], key


def assert_runs_alike(*arguments):
    kinds = (ferrostep.torch.AdamW, torch.optim.AdamW)
    assert_alike(*(run(make(kind, *arguments), range(10)) for kind in kinds))


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("kwargs", SUPPORTED + TENSOR_SETTINGS)
def test_parameters_state_and_groups_follow_torch(kwargs, grouped):
    assert_runs_alike(kwargs, torch.float32, grouped)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("kwargs", PLAIN)
def test_double_and_complex_follow_torch(kwargs, dtype):
    assert_runs_alike(kwargs, dtype)


@pytest.mark.parametrize("kwargs", SUPPORTED)
def test_the_step_counter_follows_the_default_dtype(kwargs, request):
    request.addfinalizer(functools.partial(torch.set_default_dtype, torch.get_default_dtype()))
    torch.set_default_dtype(torch.float64)
    assert_runs_alike(kwargs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kwargs", PLAIN)
def test_half_parameters_follow_torch_in_float32(kwargs, dtype):
    ours = make(ferrostep.torch.AdamW, kwargs, dtype)
    theirs = torch.optim.AdamW([param.float() for param in parameters(ours)], **kwargs)
    for optimizer in (ours, theirs):
        run(optimizer, range(10), dtype)
    torch.testing.assert_close(parameters(ours), [param.to(dtype) for param in parameters(theirs)])
    for our_param, their_param in zip(parameters(ours), parameters(theirs), strict=True):
        for name, value in theirs.state[their_param].items():
            torch.testing.assert_close(ours.state[our_param][name], value)


@pytest.mark.parametrize("we_start", [False, True])
@pytest.mark.parametrize("kwargs", SUPPORTED + TENSOR_SETTINGS)
def test_each_continues_from_the_state_dict_of_the_other(kwargs, we_start):
    kinds = [torch.optim.AdamW, ferrostep.torch.AdamW]
    first = run(make(kinds[we_start], kwargs), range(4))
    second = kinds[not we_start]([param.clone() for param in parameters(first)])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for optimizer in (first, second):
        run(optimizer, range(4, 10))
    assert_alike(*((first, second) if we_start else (second, first)))


@pytest.mark.parametrize("kwargs", SUPPORTED)
def test_a_checkpoint_from_before_the_newer_flags_loads(kwargs):
    theirs = run(make(torch.optim.AdamW, {**kwargs, "maximize": False}), range(4))
    saved = copy.deepcopy(theirs.state_dict())
    for flag in INFO.not_og_supported_flags:
        del saved["param_groups"][0][flag]
    for state in saved["state"].values():
        state["step"] = int(state["step"])
    ours = ferrostep.torch.AdamW([param.clone() for param in parameters(theirs)])
    ours.load_state_dict(saved)
    torch.testing.assert_close(*(parameters(run(each, range(4, 10))) for each in (ours, theirs)))


@pytest.mark.parametrize("kwargs", SUPPORTED + TENSOR_SETTINGS)
def test_a_deep_copy_continues_identically(kwargs):
    first = run(make(ferrostep.torch.AdamW, kwargs), range(4))
    both = [first, copy.deepcopy(first)]
    torch.testing.assert_close(*(parameters(run(o, range(4, 10))) for o in both), rtol=0, atol=0)


@pytest.mark.parametrize("schedulers", INFO.scheduler_inputs)
@pytest.mark.parametrize("kwargs", PLAIN + TENSOR_SETTINGS)
def test_schedulers_drive_it_as_they_drive_torch(kwargs, schedulers):
    both = [make(kind, kwargs) for kind in (ferrostep.torch.AdamW, torch.optim.AdamW)]
    for optimizer in both:
        attached = [attach(optimizer) for attach in schedulers]
        for step in range(15):
            run(optimizer, [step])
            for scheduler in attached:
                is_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
                scheduler.step(*[1.0] * is_plateau)
    assert_alike(*both)


@pytest.mark.parametrize("kwargs", DIFFERENTIABLE)
def test_differentiable_follows_torch(kwargs):
    assert_runs_alike(kwargs, torch.float64)


@pytest.mark.parametrize("entry", ADAM.optim_inputs_func("cpu"), ids=lambda entry: entry.desc)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_adam_follows_torch(entry, dtype):
    kinds = (ferrostep.torch.Adam, torch.optim.Adam)
    assert_alike(*(run(make(kind, entry.kwargs, dtype), range(10)) for kind in kinds))


def test_a_parameter_listed_twice_is_refused_at_the_step():
    param = torch.zeros(1)
    param.grad = torch.ones(1)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = ferrostep.torch.AdamW([param, param])
    with pytest.raises(ValueError, match="overlap"):
        optimizer.step()


@pytest.mark.parametrize(
    "case",
    INFO.optim_error_inputs_func(device="cpu", dtype=torch.float32),
    ids=lambda case: case.optimizer_error_input.desc,
)
def test_errors_and_warnings_are_those_of_torch(case):
    given = case.optimizer_error_input
    params = [torch.zeros(1)] if given.params is None else given.params
    with warnings.catch_warnings(), pytest.raises(case.error_type, match=case.error_regex):
        warnings.simplefilter("error")
        ferrostep.torch.AdamW(params, **given.kwargs)
