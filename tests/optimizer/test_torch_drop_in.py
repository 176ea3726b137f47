"""Whatever torch's classes step with or load, ours do."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing._internal.two_tensor import TwoTensor
from torch_support import network, same_as_torch, train, with_grad

from ferrostep.torch import Adam, AdamW, SparseAdam


@pytest.mark.parametrize("ours", [Adam, AdamW])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True}])
def test_tensors_large_enough_for_threads(ours, options):
    def scenario(kind):
        torch.manual_seed(0)
        params = [torch.randn(size, requires_grad=True) for size in (300_001, 5, (513, 129))]
        optimizer = kind(params, lr=0.01, weight_decay=0.1, eps=1e-3, **options)
        for _ in range(5):
            for param in params:
                param.grad = torch.randn_like(param)
            optimizer.step()
        return params, optimizer.state_dict()["state"]

    same_as_torch(scenario, ours)


@pytest.mark.parametrize("ours", [Adam, AdamW, SparseAdam])
def test_groups_and_state_have_exactly_torchs_keys(ours):
    def scenario(kind):
        grad = torch.ones(3).to_sparse() if ours is SparseAdam else torch.ones(3)
        optimizer = kind([("w", with_grad(torch.ones(3), grad))])
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        saved = optimizer.state_dict()
        types = {name: type(value) for name, value in saved["state"][0].items()}
        return optimizer.defaults, saved["param_groups"], types

    theirs = getattr(torch.optim, ours.__name__)
    assert scenario(ours) == scenario(theirs) and issubclass(ours, theirs)


def test_a_schedule_that_rounds_below_zero():
    def scenario(kind):
        model = network()
        optimizer = kind(model.parameters())
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / 3, 0, total_iters=10)
        weights = train(model, optimizer, range(12), after_step=schedule.step)
        assert optimizer.param_groups[0]["lr"] < 0
        return weights

    same_as_torch(scenario)


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": -0.01},
        {"lr": 1, "eps": 1},
        {"lr": float("nan")},
        {"weight_decay": -0.5},
        {"weight_decay": torch.tensor(0.5)},
        {"weight_decay": 0.1, "decoupled_weight_decay": False},
        {"eps": -1e-9},
        {"betas": [0, 0.5]},
        {"betas": (-0.5, 0.9)},
        {"betas": (0.9, 1.0)},
    ],
    ids=str,
)
def test_settings_written_into_a_group_or_loaded(settings):
    def scenario(kind):
        model = network()
        first, second = (kind(model.parameters(), eps=1e-4) for _ in range(2))
        train(model, first, range(3))
        first.param_groups[0].update(settings)
        written = train(model, first, range(3))
        second.load_state_dict(first.state_dict())
        return written, train(model, second, range(3))

    same_as_torch(scenario, equal_nan=True)


def test_a_setting_that_torch_cannot_step_with_raises_as_there():
    optimizer = AdamW([{"params": with_grad(torch.ones(2), torch.ones(2)), "betas": (1.0, 0.9)}])
    with pytest.raises(ZeroDivisionError):
        optimizer.step()


def test_groups_that_a_framework_rewrites_keep_our_options():
    model = network()
    optimizer = AdamW(model.parameters(), max_grad_norm=0.1, moments="bf16")
    optimizer.param_groups = torch.optim.AdamW(model.parameters()).param_groups
    train(model, optimizer)
    assert optimizer.grad_norm > 0
    assert optimizer.state[model[0].bias]["exp_avg"].dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_torchs_class_resumes(tmp_path):
    def scenario(kind):
        model, resumed = network(), network()
        stock, optimizer = torch.optim.AdamW(model.parameters(), 0.01), kind(resumed.parameters())
        train(model, stock, range(4))
        dcp.save(dict(enumerate(get_state_dict(model, stock))), checkpoint_id=tmp_path)
        loaded = dict(enumerate(get_state_dict(resumed, optimizer)))
        dcp.load(loaded, checkpoint_id=tmp_path)
        set_state_dict(resumed, optimizer, model_state_dict=loaded[0], optim_state_dict=loaded[1])
        return train(resumed, optimizer, range(4, 8))

    same_as_torch(scenario)


def negated(values):
    view = torch.complex(values, -values).conj().imag
    assert view.is_neg()
    return view


KINDS_OF_TENSOR = {
    "negated parameter": lambda p, g: (negated(p), g),
    "negated gradient": lambda p, g: (p, negated(g)),
    "expanded gradient": lambda p, g: (p, g[:1].expand_as(p)),
    "zero tensor": lambda p, g: (p, torch._efficientzerotensor(p.shape)),
    "subclass": lambda p, g: (p.as_subclass(type("Tagged", (torch.Tensor,), {})), g),
    "wrapper subclass": lambda p, g: (TwoTensor(p, p + 1), TwoTensor(g, -g)),
}


@pytest.mark.parametrize("case", KINDS_OF_TENSOR)
def test_every_kind_of_tensor(case):
    def scenario(kind):
        torch.manual_seed(0)
        param, grad = KINDS_OF_TENSOR[case](torch.randn(4, 5), torch.randn(4, 5))
        param.grad = grad
        optimizer = kind([param], lr=0.1)
        for _ in range(3):
            optimizer.step()
        tensors = [param, optimizer.state[param]["exp_avg"]]
        return [torch.Tensor(getattr(tensor, "b", tensor)).resolve_neg().data for tensor in tensors]

    same_as_torch(scenario)


def test_gradients_flow_through_a_differentiable_step():
    def scenario(kind):
        start = torch.tensor([1.0, -2.0], requires_grad=True)
        param = start.clone()
        param.grad = start * start
        kind([param], lr=0.1, eps=1.0, differentiable=True).step()
        return torch.autograd.grad(param.sum(), start)

    same_as_torch(scenario)


@pytest.mark.parametrize("moments", [None, "bf16", "8bit"])
@pytest.mark.parametrize("names", [["exp_avg"], ["exp_avg", "exp_avg_sq"]])
def test_moments_that_the_user_assigns_take_effect(moments, names):
    param = with_grad(torch.zeros(300), torch.ones(300))
    optimizer = AdamW([param], lr=1, weight_decay=0, moments=moments)
    for _ in range(5):
        optimizer.step()
    optimizer.state[param].update({name: torch.zeros(300) for name in names})
    before, param.grad = param.detach().clone(), torch.zeros(300)
    optimizer.step()
    assert (param == before).all()
    full = AdamW([param])
    full.load_state_dict(optimizer.state_dict())
    expected = 0 if "exp_avg_sq" in names else 0.005
    assert full.state[param]["exp_avg_sq"].tolist() == pytest.approx([expected] * 300, rel=0.03)


@pytest.mark.parametrize("moments", ["bf16", "8bit"])
def test_compact_moments_count_past_float32s_last_whole_number(moments):
    param = with_grad(torch.zeros(256), torch.ones(256))
    optimizer = AdamW([param], weight_decay=0, moments=moments)
    optimizer.step()
    optimizer.state[param]["step"] = torch.tensor(2.0**24)
    param.grad[::2] = 0
    for step in range(3000):
        optimizer.step()
        if step == 1000:
            rested = param[::2].tolist()
    assert param[::2].tolist() == rested and optimizer.state[param]["step"] == 2**24 + 3000


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_bf16_moments_go_to_torch_and_back():
    model = network(torch.bfloat16)
    ours, theirs = AdamW(model.parameters(), moments="bf16"), torch.optim.AdamW(model.parameters())
    train(model, ours)
    before = ours.state[model[0].bias]["exp_avg"].clone()
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert (ours.state[model[0].bias]["exp_avg"] == before).all()


@pytest.mark.parametrize("moments", ["bf16", "8bit"])
def test_complex_parameters_with_compact_moments(moments):
    values = [torch.ones(5, 2), torch.arange(10.0).reshape(5, 2)]
    real, paired = with_grad(*values), with_grad(*map(torch.view_as_complex, copy.deepcopy(values)))
    for param in (real, paired):
        first, second = (AdamW([param], moments=moments) for _ in range(2))
        first.step()
        second.load_state_dict(first.state_dict())
        second.step()
    assert (torch.view_as_real(paired) == real).all() and (real < 1).all()
