import copy
import functools
import io
import pickle
import sys
import types

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch_support import network, same_as_torch, train, with_grad

from ferrostep.torch import AdamW

from support import python


@pytest.mark.parametrize(
    "options",
    [{}, {"amsgrad": True}, {"maximize": True}, {"lr": torch.tensor(0.01)}, {"fused": True}],
)
def test_options_and_groups(options):
    def scenario(kind):
        model = network()
        optimizer = kind(
            [{"params": model[0].weight}, {"params": model[0].bias, "weight_decay": 0}], **options
        )
        train(model, optimizer)
        optimizer.add_param_group({"params": model[2].parameters(), "betas": (0.5, 0.9)})
        return train(model, optimizer)

    same_as_torch(scenario)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=11),
        lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.05, 3),
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 10),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [4]
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_schedulers(schedule):
    def scenario(kind):
        model = network()
        optimizer = kind(model.parameters())
        return train(model, optimizer, after_step=schedule(optimizer).step)

    same_as_torch(scenario)


def test_closures_hooks_and_changing_tensors():
    def scenario(kind):
        model, calls = network(), []
        optimizer = kind(model.parameters())
        optimizer.register_step_pre_hook(lambda *_: calls.append(1))
        optimizer.register_step_post_hook(lambda *_: calls.append(2))

        def closure():
            optimizer.zero_grad()
            loss = model(torch.ones(6)).sum()
            loss.backward()
            model[0].bias.grad = None if len(calls) % 3 else model[0].bias.grad
            model[2].weight.data = model[2].weight.data.t().contiguous().t() * 1
            return loss

        with torch.no_grad():
            losses = [optimizer.step(closure) for _ in range(6)]
        return losses, calls, list(model.parameters())

    same_as_torch(scenario)


def test_grad_scaler_skips_an_overflow():
    def scenario(kind):
        param = torch.nn.Parameter(torch.ones(3))
        optimizer, scaler = kind([param], eps=1.0, fused=kind is AdamW), torch.amp.GradScaler("cpu")
        for factor in (1.0, float("inf"), 2.0):
            optimizer.zero_grad()
            scaler.scale((param * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return param

    same_as_torch(scenario)


@pytest.mark.parametrize(
    "case", ["channels last", "both channels last", "transposed", "columns", "complex"]
)
def test_layouts(case):
    def scenario(kind):
        torch.manual_seed(0)
        base, grad = torch.randn(4, 6, 5, 8), torch.randn(4, 6, 5, 8)
        if "channels" in case:
            base = base.to(memory_format=torch.channels_last)
        view, grad = {
            "channels last": (base, grad),
            "both channels last": (base, grad.to(memory_format=torch.channels_last)),
            "transposed": (base, grad.mT.contiguous().mT),
            "columns": (base[..., ::2], grad[..., :4]),
        }.get(case) or (base.view(torch.complex64), grad.view(torch.complex64))
        optimizer = kind([with_grad(view, grad)], lr=0.1)
        optimizer.step()
        optimizer.step()
        return base

    same_as_torch(scenario)


def test_clipping():
    model, theirs, norms = network(), network(), []
    optimizer = AdamW(model.parameters(), max_grad_norm=0.05, eps=1e-3)

    def clip():
        norms.append(torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.05))

    expected = train(theirs, torch.optim.AdamW(theirs.parameters(), eps=1e-3), after_backward=clip)
    torch.testing.assert_close(train(model, optimizer), expected)
    assert optimizer.grad_norm == pytest.approx(norms[-1].item(), rel=1e-4)


@pytest.mark.parametrize("kinds", [(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)])
def test_state_dicts_go_both_ways(kinds):
    model, straight = network(), network()
    first, second = (
        kinds[0](model.parameters(), lr=0.01, amsgrad=True),
        kinds[1](model.parameters()),
    )
    train(model, first, range(5))
    second.load_state_dict(first.state_dict())
    expected = train(straight, torch.optim.AdamW(straight.parameters(), lr=0.01, amsgrad=True))
    torch.testing.assert_close(train(model, second, range(5, 10)), expected)


@pytest.mark.parametrize(
    ("dtype", "moments"),
    [
        (torch.bfloat16, None),
        (torch.float16, None),
        (torch.float32, "8bit"),
        (torch.bfloat16, "bf16"),
        (torch.float64, "bf16"),
    ],
)
@pytest.mark.parametrize("route", ["torch.save", "pickle", "deepcopy"])
def test_a_copy_continues_bit_for_bit(dtype, moments, route):
    model = network(dtype)
    optimizer = AdamW(model.parameters(), moments=moments, max_grad_norm=1.0)
    train(model, optimizer, range(5))
    other_model, other = (
        pickle.loads(pickle.dumps((model, optimizer)))
        if route == "pickle"
        else copy.deepcopy((model, optimizer))
    )
    if route == "torch.save":
        file, other = io.BytesIO(), AdamW(other_model.parameters(), moments=moments)
        torch.save(optimizer.state_dict(), file)
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert moments or not any(
        value.dtype.itemsize == 2 for state in other.state.values() for value in state.values()
    )
    torch.testing.assert_close(
        train(other_model, other, range(5, 10)),
        train(model, optimizer, range(5, 10)),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("moments", ["bf16", "8bit"])
def test_state_converts_between_full_and_compact(moments):
    model = network()
    full, compact, back = (
        AdamW(model.parameters(), moments=kind) for kind in (None, moments, None)
    )
    train(model, full)
    compact.load_state_dict(full.state_dict())
    back.load_state_dict(compact.state_dict())
    for name in ("exp_avg", "exp_avg_sq"):
        before, after = (optimizer.state[model[0].weight][name] for optimizer in (full, back))
        assert 0 < (after - before).norm() < 0.1 * before.norm()


def test_small_bf16_updates_add_up():
    param = with_grad(torch.ones(3, dtype=torch.bfloat16), torch.ones(3, dtype=torch.bfloat16))
    optimizer = AdamW([param], lr=1e-4, weight_decay=0)
    for _ in range(1000):
        optimizer.step()
    assert param.tolist() == pytest.approx([0.9] * 3, abs=0.004)


def test_state_of_other_shapes_is_refused():
    params = [with_grad(torch.ones(shape), torch.ones(shape)) for shape in [(2, 3), (3, 4)]]
    source, target = AdamW(params, lr=0.5), AdamW(params[::-1])
    source.step()
    with pytest.raises(ValueError, match=r"\(3, 4\).*\(2, 3\)"):
        target.load_state_dict(source.state_dict())
    assert not target.state and target.param_groups[0]["lr"] == 1e-3


def test_autograd_notices_the_update():
    param = with_grad(torch.ones(3), torch.ones(3))
    loss = param.square().sum()
    AdamW([param]).step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_nan_goes_through():
    param = with_grad(torch.ones(2), torch.tensor([float("nan"), 1]))
    AdamW([param]).step()
    assert param.isnan().tolist() == [True, False]


@pytest.mark.parametrize("fault", ["row", "overlap", "own gradient", "moments"])
def test_a_step_that_raises_changes_nothing(fault):
    buffer = torch.ones(10)
    params = [
        with_grad(buffer[:5], torch.ones(5)),
        with_grad(buffer[4:9] if fault == "overlap" else buffer[5:], torch.ones(5)),
    ]
    optimizer = AdamW(params)
    stray = torch.sparse_coo_tensor([[5]], [1.0], [5], check_invariants=False)
    params[1].grad = {"row": stray, "own gradient": params[1].data}.get(fault, torch.ones(5))
    optimizer.param_groups[0]["moments"] = "4bit" if fault == "moments" else None
    with pytest.raises(ValueError, match=r"5 rows|overlap|4bit"):
        optimizer.step()
    assert (buffer == 1).all() and not optimizer.state


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capturable": True}, "capturable"),
        ({"moments": "4bit"}, "8bit"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
    ],
)
def test_what_it_cannot_honour_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        AdamW([torch.ones(1)], **options)


def test_each_kind_of_hook_and_the_profiler_see_the_step():
    param = torch.ones(3, requires_grad=True)
    param.grad = torch.ones(3)
    optimizer, calls = AdamW([param]), []
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda *_: calls.append(1)):
            optimizer.step()
        optimizer.step()
    assert len(calls) == 4 and optimizer.state[param]["step"] == 8
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#AdamW.step" in [event.name for event in profile.events()]


@pytest.mark.parametrize("style", ["calls super", "wraps super", "inherits", "two levels"])
def test_a_subclass_runs_each_hook_once(style):
    class Own(AdamW):
        def step(self, closure=None):
            return super().step(closure)

    class Wraps(AdamW):
        @functools.wraps(AdamW.step)
        def step(self, closure=None):
            return super().step(closure)

    kind = {
        "calls super": Own,
        "wraps super": Wraps,
        "inherits": type("Inherits", (AdamW,), {}),
        "two levels": type("Inherits", (Own,), {}),
    }[style]
    optimizer, calls = kind([with_grad(torch.ones(3), torch.ones(3))]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    with register_optimizer_step_post_hook(lambda *_: calls.append("after")):
        optimizer.step()
    assert calls == ["before", "after"]


@pytest.mark.parametrize("moments", [None, "bf16"])
@pytest.mark.parametrize("eps", [1e-3, -1e-12], ids=["in the kernel", "in torch's step"])
def test_grad_scaler_with_float16_parameters(eps, moments):
    def scenario(kind):
        params = [torch.ones(2, dtype=dtype, requires_grad=True) for dtype in (torch.half, None)]
        own = {"moments": moments} if kind is AdamW else {}
        optimizer = kind([{"params": params, "eps": eps}], lr=0.125, fused=True, **own)
        scaler, seen = torch.amp.GradScaler("cpu", 2**12), []
        for factor in (0.5, 1e3, 0.25, 0.01):
            optimizer.zero_grad()
            scaler.scale(sum((param.float() * factor).sum() for param in params)).backward()
            scaler.step(optimizer)
            scaler.update()
            grads = [param.grad.half() for param in params if factor < 1]
            seen += [*grads, scaler.get_scale(), int(optimizer.state[params[0]]["step"])]
        return seen, [param.detach().half() for param in params]

    torch.testing.assert_close(scenario(AdamW), scenario(torch.optim.AdamW))


def test_grad_scaler_keeps_gradients_that_float16_cannot_hold_and_clips_the_true_norm():
    param = torch.zeros(4, dtype=torch.float16, requires_grad=True)
    optimizer = AdamW([param], lr=1, eps=1e-9, fused=True, max_grad_norm=2e-9)
    scaler = torch.amp.GradScaler("cpu", 2**20)
    scaler.scale((param.float() * 4e-9).sum()).backward()
    scaler.step(optimizer)
    assert optimizer.grad_norm == pytest.approx(8e-9, rel=1e-3)
    assert param.tolist() == pytest.approx([-0.5] * 4, rel=1e-3)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("last", ["plain", "sparse", "leaf", "in a graph"])
def test_zero_grad(last, foreach, set_to_none):
    def scenario(kind):
        leaf = torch.ones(3, requires_grad=True)
        special = {"sparse": torch.ones(3).to_sparse(), "leaf": leaf, "in a graph": 2 * leaf}
        grads = [torch.ones(3), None, special.get(last, torch.ones(3)), torch.ones(3)]
        params = [with_grad(torch.ones(3), grad) for grad in grads]
        kind([{"params": params[:1]}, {"params": params[1:]}], foreach=foreach).zero_grad(
            set_to_none
        )
        kept = [
            (param.grad is None, param.grad is grad)
            for param, grad in zip(params, grads, strict=True)
        ]
        return kept, [(grad, grad.requires_grad) for grad in grads if grad is not None]

    same_as_torch(scenario)


def test_the_profiler_sees_zero_grad():
    optimizer = AdamW([with_grad(torch.ones(3), torch.ones(3))])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.zero_grad()
    assert "Optimizer.zero_grad#AdamW.zero_grad" in [event.name for event in profile.events()]


def test_a_wrapper_that_inherits_from_the_class_sees_the_norm():
    """Lightning and Fabric wrap an optimizer in this way."""
    optimizer = AdamW([with_grad(torch.ones(4), torch.ones(4))], max_grad_norm=1.0)
    members = {"__init__": lambda _: None, "__getattr__": lambda _, name: getattr(optimizer, name)}
    wrapper = type("Wrapper", (AdamW,), members)()
    assert wrapper.grad_norm is None
    wrapper.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert wrapper.grad_norm == 2


@pytest.mark.parametrize("package", ["deepspeed", "torchao"])
def test_clipping_is_refused_whatever_a_wrappers_module_is_called(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, types.ModuleType(package))
    optimizer = AdamW([with_grad(torch.ones(4), torch.ones(4))], max_grad_norm=1.0)
    with pytest.raises(ValueError, match="joint norm"):
        exec("optimizer.step()", {"__name__": f"{package}.renamed", "optimizer": optimizer})


def test_torch_may_rename_its_private_names():
    code = """
        import inspect, sys, torch
        from torch.optim import Optimizer
        module = sys.modules[Optimizer.__module__]

        def rename(old):
            vars(module)[old + "_2"] = vars(module).pop(old)
            functions = [*vars(module).values(), Optimizer.profile_hook_step]
            for function in filter(inspect.isfunction, functions):
                function.__code__ = renamed(function.__code__, old)

        def renamed(code, old):
            names = [name + "_2" * (name == old) for name in code.co_names]
            inner = [renamed(it, old) if inspect.iscode(it) else it for it in code.co_consts]
            return code.replace(co_names=tuple(names), co_consts=tuple(inner))

        rename("_global_optimizer_pre_hooks")
        rename("_global_optimizer_post_hooks")
        del torch.optim._functional
        sys.modules["torch.optim._functional"] = None

        from ferrostep.torch import AdamW
        param = torch.ones(1)
        param.grad = torch.ones(1)
        module.register_optimizer_step_post_hook(lambda *_: print("hooked"))
        AdamW([param], lr=0.5, weight_decay=0).step()
        print(param.item())
    """
    assert python(code).split() == ["hooked", "0.5"]
