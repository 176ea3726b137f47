"""Tensors whose storage a program frees, shrinks or regrows."""

import pytest
import torch
from torch_support import same_as_torch, with_grad

from ferrostep.torch import AdamW, native


@pytest.fixture(params=["native", "Python"])
def _either_way(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr(native, "tensor_queries", lambda: None)


def test_this_torch_has_the_fast_way_to_ask():
    assert native.tensor_queries() is not None


@pytest.mark.usefixtures("_either_way")
def test_a_negated_gradient_is_noticed():
    def scenario(kind):
        param = with_grad(torch.ones(3), torch.complex(*torch.ones(2, 3)).conj().imag)
        optimizer = kind([param])
        optimizer.step()
        optimizer.step()
        return param

    same_as_torch(scenario)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("size", [6, 40_000])
@pytest.mark.parametrize("loses", ["all", "its last byte"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("role", ["param", "grad", "exp_avg_sq", "step"])
def test_a_tensor_outside_its_storage_is_refused(role, stride, loses, size):
    def view(length=size):
        return torch.ones(1000 + (length - 1) * stride + 1)[1000::stride]

    first, second = with_grad(torch.ones(2), torch.ones(2)), with_grad(view(), view())
    optimizer = AdamW([first, second], max_grad_norm=1.0)
    optimizer.step()
    optimizer.state[second].update(exp_avg_sq=view(), step=view(1)[0])
    optimizer.step()
    before = first.tolist()
    tensor = {"param": second, "grad": second.grad, **optimizer.state[second]}[role]
    storage = tensor.untyped_storage()
    whole = storage.nbytes()
    storage.resize_(0 if loses == "all" else whole - 1)
    try:
        with pytest.raises(RuntimeError, match=r"parameter 1: .*freed"):
            optimizer.step()
    finally:
        # pytest would crash in printing the tensor.
        storage.resize_(whole)
    assert first.tolist() == before and optimizer.state[first]["step"] == 2


@pytest.mark.parametrize("role", ["first step", "sparse values", "sparse index", "loaded state"])
def test_freed_storage_is_refused_by_every_way_in(role):
    index, values = torch.arange(2000)[None, 1000:], torch.ones(2000)[1000:]
    sparse = torch.sparse_coo_tensor(index, values, [2000], check_invariants=True)
    param = with_grad(torch.ones(2000), sparse if "sparse" in role else torch.ones(3000)[1000:])
    optimizer = AdamW([param])
    saved = optimizer.state_dict()
    saved["state"][0] = {"step": 1, "exp_avg": param.grad, "exp_avg_sq": param.grad}
    freed = {"sparse values": sparse._values(), "sparse index": sparse._indices()}
    freed.get(role, param.grad).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        optimizer.load_state_dict(saved) if role == "loaded state" else optimizer.step()
    assert (param == 1).all() and not optimizer.state


@pytest.mark.parametrize("size", [10, 1 << 20])
def test_state_is_offloaded_by_freeing_its_storage(size):
    def scenario(kind):
        param = with_grad(torch.ones(size), torch.ones(size))
        optimizer = kind([param])
        for _ in range(2):
            optimizer.step()
            for name in ("exp_avg", "exp_avg_sq"):
                moment = optimizer.state[param][name]
                kept = moment.clone()
                moment.untyped_storage().resize_(0)
                moment.untyped_storage().resize_(kept.nbytes)
                moment.copy_(kept)
        return param

    same_as_torch(scenario)
