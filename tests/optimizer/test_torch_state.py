"""State that a program resizes, or loads from another format."""

import copy
import io

import pytest
import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch_support import network, train, with_grad

from ferrostep.torch import AdamW

FORMATS = [None, "bf16", "8bit"]


def resized_run(kind, dtype, change, names=("exp_avg", "exp_avg_sq"), **options):
    """How far a table moves, when `change` is applied to it and to `names` halfway."""
    generator = torch.Generator().manual_seed(0)
    param = torch.nn.Parameter(torch.zeros(512, 3, dtype=dtype))
    optimizer = kind([param], **options)
    for step in range(20):
        if step == 10:
            state, old = optimizer.state.pop(param), param
            param = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(change(old.data))
            if names == "all of its shape":
                names = [name for name in state if state[name].shape == old.shape]
            for name in names:
                state[name] = change(state[name])
            optimizer.state[param] = state
        param.grad = (1 + torch.randn(param.shape, generator=generator)).bfloat16().to(dtype)
        optimizer.step()
    return param.detach()


def assert_near(found, expected):
    assert (found - expected).norm() < 0.02 * expected.norm()


def more_rows(table):
    return torch.cat([table, table.new_zeros(100, *table.shape[1:])])


CHANGES = {
    "more rows": more_rows,
    "more columns": lambda table: torch.cat([table, 0 * table[:, :2]], 1),
    "pruned": lambda table: table[torch.arange(512) % 3 > 0],
}


@pytest.mark.parametrize("moments", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_program_resizes_a_table_and_torchs_moments(change, dtype, moments):
    expected = resized_run(torch.optim.AdamW, torch.promote_types(dtype, torch.float32), change)
    assert_near(resized_run(AdamW, dtype, change, moments=moments), expected)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("names", [(), ("exp_avg",), "all of its shape"])
def test_8bit_moments_follow_a_table_that_grows(names, lazy):
    found = resized_run(AdamW, torch.bfloat16, more_rows, names, moments="8bit", lazy=lazy)
    assert_near(found, resized_run(torch.optim.AdamW, torch.float32, more_rows))


def test_8bit_moments_cannot_tell_which_rows_were_pruned():
    with pytest.raises(ValueError, match=r"\(341, 3\).*\(512, 3\).*exp_avg"):
        resized_run(AdamW, torch.float32, CHANGES["pruned"], (), moments="8bit")


@pytest.mark.parametrize("moments", FORMATS)
def test_old_rows_keep_their_master_values_when_a_table_grows(moments):
    param = with_grad(*torch.ones(2, 4, 3, dtype=torch.bfloat16))
    optimizer = AdamW([param], lr=1e-4, weight_decay=0, moments=moments)
    for step in range(30):
        if step == 15:
            param.data, state = more_rows(param.data), optimizer.state[param]
            param.grad = torch.ones_like(param)
            state.update({name: more_rows(state[name]) for name in ("exp_avg", "exp_avg_sq")})
        optimizer.step()
    # Neither half of the run moves far enough by itself.
    assert (param[:4] < 1).all()


@pytest.mark.parametrize("route", ["stepped", "loaded", "copied"])
def test_8bit_moments_are_read_and_written_by_torchs_names(route):
    param = with_grad(torch.zeros(300), torch.ones(300))
    optimizer = AdamW([param], weight_decay=0, moments="8bit")
    optimizer.step()
    if route == "loaded":
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    elif route == "copied":
        param, optimizer = copy.deepcopy((param, optimizer))
    assert type(optimizer.state_dict()["state"][0]) is dict
    assert optimizer.state[param]["exp_avg"].tolist() == pytest.approx([0.1] * 300, rel=0.03)
    optimizer.state[param]["exp_avg"].zero_()
    before, param.grad = param.tolist(), torch.zeros(300)
    optimizer.step()
    assert param.tolist() == before and "exp_avg" not in optimizer.state[param]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("moments", ["bf16", "8bit"])
@pytest.mark.parametrize("are_weights_first", [True, False])
def test_a_master_value_survives_the_move_to_full_moments(dtype, moments, are_weights_first):
    source, param = (with_grad(*torch.ones(2, 300, dtype=dtype)) for _ in range(2))
    compact = AdamW([source], lr=1e-5, weight_decay=0, moments=moments)
    for _ in range(20):
        compact.step()
    full = AdamW([param])
    param.data.fill_(are_weights_first)
    full.load_state_dict(compact.state_dict())
    if not are_weights_first:
        param.data.copy_(source)
        full.step()
        assert list(full.state[param]) == ["step", "exp_avg", "exp_avg_sq", "master"]
    moved = 2e-4 if are_weights_first else 2.1e-4
    assert (1 - full.state[param]["master"]).tolist() == pytest.approx([moved] * 300, rel=0.03)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("source", ["torch", *FORMATS])
@pytest.mark.parametrize("target", FORMATS)
@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_full_state_dict_gives_what_load_state_dict_gives(source, target, dtype, has_stepped):
    trained = network(dtype)
    own = {"moments": source, "max_grad_norm": 1.0, "lazy": True} if source else {}
    first = (
        torch.optim.AdamW(trained.parameters())
        if source == "torch"
        else AdamW(trained.parameters(), **own)
    )
    train(trained, first)
    options = StateDictOptions(full_state_dict=True)

    def resumed(is_distributed):
        model = network(dtype)
        optimizer = AdamW(model.parameters(), moments=target)
        train(model, optimizer, range(3 * has_stepped))
        if is_distributed:
            saved = get_optimizer_state_dict(trained, first, options=options)
            set_optimizer_state_dict(model, optimizer, saved, options=options)
        else:
            optimizer.load_state_dict(first.state_dict())
        model.load_state_dict(trained.state_dict())
        return train(model, optimizer, range(10, 13)), optimizer.state_dict()

    (found, state), (expected, expected_state) = resumed(True), resumed(False)
    torch.testing.assert_close(
        (found, state["state"]), (expected, expected_state["state"]), rtol=0, atol=0
    )
    # torch makes a list of the betas.
    assert state["param_groups"][0] | {"betas": (0.9, 0.999)} == expected_state["param_groups"][0]


def test_a_parameter_that_a_full_state_dict_lacks_keeps_its_state():
    model, options = network(), StateDictOptions(full_state_dict=True, strict=False)
    optimizer, seen = AdamW(model.parameters(), moments="bf16"), []
    train(model, optimizer)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    saved = get_optimizer_state_dict(model, optimizer, options=options)
    del saved["state"]["0.bias"]
    optimizer.register_load_state_dict_post_hook(lambda it: seen.append(it.state_dict()["state"]))
    set_optimizer_state_dict(model, optimizer, saved, options=options)
    torch.testing.assert_close(seen, [before], rtol=0, atol=0)
