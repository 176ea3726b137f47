"""Parameters that are not on the CPU."""

import pytest
import torch
from torch_support import same_as_torch, with_grad

from ferrostep.torch import Adam, AdamW, SparseAdam

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def pair(device):
    torch.manual_seed(0)
    return [with_grad(torch.randn(9, 4).to(d), torch.randn(9, 4).to(d)) for d in ("cpu", device)]


def described(state):
    return {name: (value.device.type, value.dtype, value.shape) for name, value in state.items()}


@pytest.mark.parametrize("own", [{}, {"moments": "8bit", "max_grad_norm": 1.0}])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"foreach": True}])
def test_a_meta_parameter_gets_torchs_state_beside_ours(options, own):
    mixed, stock, alone = pair("meta"), pair("meta"), pair("cpu")[:1]
    optimizers = [
        AdamW(mixed, **options, **own),
        torch.optim.AdamW(stock, **options),
        AdamW(alone, **options, **own),
    ]
    for optimizer in optimizers * 3:
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    ours, theirs = optimizers[0].state[mixed[1]], optimizers[1].state[stock[1]]
    assert described(ours) == described(theirs) and ours["step"] == 3
    assert (mixed[0] == alone[0]).all()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_compact_state_loads_onto_another_device_as_torchs():
    params = [with_grad(*torch.ones(2, 7, dtype=torch.bfloat16, device=d)) for d in ("cpu", "meta")]
    here, there = (AdamW([param], moments="8bit") for param in params)
    here.step()
    there.load_state_dict(here.state_dict())
    there.step()
    state = there.state[params[1]]
    assert state.pop("step") == 2
    assert described(state) == dict.fromkeys(
        ["exp_avg", "exp_avg_sq"], ("meta", torch.bfloat16, (7,))
    )


@pytest.mark.parametrize("ours", [Adam, AdamW, SparseAdam])
@pytest.mark.parametrize("lazy", [False, True])
def test_torchs_step_gives_what_the_kernel_gives(ours, lazy):
    """With real values: a negative eps sends the second group the way of another device."""

    def run(is_elsewhere):
        params = pair("cpu")
        options = {} if ours is SparseAdam else {"lazy": lazy, "weight_decay": 0.1, "amsgrad": True}
        eps = -1e-12 if is_elsewhere else 1e-12
        groups = [{"params": params[0]}, {"params": params[1], "eps": eps}]
        optimizer = ours(groups, lr=0.1, max_grad_norm=0.5, **options)
        for step in range(4):
            for param in params:
                index, values = [[step, 8, step]], torch.randn(3, 4)
                param.grad = torch.sparse_coo_tensor(index, values, (9, 4), check_invariants=True)
            optimizer.step()
        assert optimizer._kernel.takes(optimizer.param_groups[1], {}) != is_elsewhere
        return params, optimizer.grad_norm, optimizer.state_dict()["state"]

    torch.testing.assert_close(run(True), run(False), rtol=1e-5, atol=1e-6)


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"amsgrad": True}])
def test_a_gpu_parameter_follows_torch_and_counts_in_the_norm(options):
    def scenario(kind):
        params = pair("cuda")
        grads = [param.grad.clone() for param in params]
        own = {"max_grad_norm": 0.5} if kind is AdamW else {}
        optimizer = kind(params, eps=0.1, **options, **own)
        for _ in range(5):
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.clone()
            if not own:
                torch.nn.utils.clip_grad_norm_(params, 0.5)
            optimizer.step()
        return params

    same_as_torch(scenario)


@needs_gpu
def test_state_follows_a_parameter_between_devices():
    def scenario(kind):
        param = pair("cpu")[0]
        optimizer, grad = kind([param]), param.grad
        for device in ("cpu", "cuda", "cpu") if kind is AdamW else ("cpu",) * 3:
            param.grad = None
            param.data = param.data.to(device)
            param.grad = grad.to(device)
            optimizer.step()
        return param

    same_as_torch(scenario)
