"""Backprop against autograd, which also holds the engine's gradients to torch's."""

import copy
import gc
import itertools
import pickle
import random
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import ferrostep as fs
from ferrostep.torch import AdamW, Backprop

from support import python

ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.Identity]
CE = nn.CrossEntropyLoss


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(*widths, activation=nn.Tanh, bias=True):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(m for p in pairs for m in (nn.Linear(*p, bias=bias), activation())))[:-1]


def batch(rows=9, width=5, classes=3):
    return torch.randn(rows, width), torch.randint(classes, (rows,))


def in_float64(value):
    is_float = torch.is_tensor(value) and value.is_floating_point()
    return value.detach().double().requires_grad_(value.requires_grad) if is_float else value


def assert_close(ours, exact):
    assert (ours is None) == (exact is None)
    if ours is not None:
        assert ours.dtype == torch.float32
        scale = max(float(exact.abs().max()), 1e-2)
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=2e-5 * scale)


def check(model, loss, x, y, backprop=None):
    """One call gives the loss and the gradients of autograd in float64."""
    model.zero_grad()
    exact, exact_x = copy.deepcopy(model).double(), in_float64(x)
    exact_loss = copy.deepcopy(loss).double() if isinstance(loss, nn.Module) else loss
    expected = exact_loss(exact(exact_x), in_float64(y))
    expected.backward()
    found = (backprop or Backprop(model, loss))(x, y)
    assert found.shape == () and not found.requires_grad
    assert_close(found, expected.detach())
    for ours, theirs in zip([x, *model.parameters()], [exact_x, *exact.parameters()], strict=True):
        assert_close(ours.grad, theirs.grad)


def classes(rows, width):
    return torch.randint(width, (rows,))


def ignoring(rows, width):
    return torch.cat([classes(1, width), classes(rows - 1, width + 1) - 1])


def poisson(output, target):
    return F.poisson_nll_loss(output, target)


# Each loss for so many outputs, and what makes its targets.
LOSSES = [
    (lambda n: CE(), classes),
    (lambda n: F.cross_entropy, classes),
    (lambda n: CE(weight=torch.rand(n) + 0.1, ignore_index=-1), ignoring),
    (lambda n: CE(label_smoothing=0.2, reduction="sum", ignore_index=-1), ignoring),
    (lambda n: CE(weight=torch.rand(n) + 0.1, label_smoothing=0.1), classes),
    (lambda n: CE(), torch.rand),
    (lambda n: CE(label_smoothing=0.3), torch.rand),
    (lambda n: nn.BCEWithLogitsLoss(), torch.rand),
    (lambda n: nn.BCEWithLogitsLoss(reduction="sum"), lambda *s: torch.rand(s).round()),
    (lambda n: nn.BCEWithLogitsLoss(pos_weight=torch.rand(n) * 3), torch.rand),
    (lambda n: nn.MSELoss(), torch.randn),
    (lambda n: nn.MSELoss(reduction="sum"), torch.randn),
    (lambda n: poisson, torch.rand),
]
operations = st.lists(st.sampled_from(ACTIVATIONS), max_size=2)


@given(
    widths=st.lists(st.sampled_from([1, 2, 7, 17, 33, 70, 131, 300]), min_size=2, max_size=5),
    rows=st.sampled_from([1, 3, 16, 17, 45, 201, 700]),
    loss=st.sampled_from(LOSSES),
    data=st.data(),
)
def test_generated_models_have_autograds_gradients(widths, rows, loss, data):
    torch.manual_seed(0)
    layers = [kind() for kind in data.draw(operations)]
    for pair in itertools.pairwise(widths):
        layers.append(nn.Linear(*pair, bias=data.draw(st.booleans())))
        layers += [kind() for kind in data.draw(operations)]
    model, x = nn.Sequential(*layers), torch.randn(rows, widths[0])
    for param in list(model.parameters())[:-1]:
        param.requires_grad_(data.draw(st.integers(0, 3)) > 0)
    x.requires_grad_(data.draw(st.booleans()))
    check(model, loss[0](widths[-1]), x, loss[1](rows, widths[-1]))


@pytest.mark.parametrize("level", ["scalar", "avx2"])
def test_other_instruction_sets_have_them_too(level):
    code = f"""
        import sys; sys.path.append({__file__.rpartition("/")[0]!r})
        from test_backprop import *
        for (make, targets), kind in zip(LOSSES, itertools.cycle(ACTIVATIONS[1:])):
            for widths, rows in [((37, 131, 19), 45), ((3, 70, 300, 2), 201)]:
                x = torch.randn(rows, widths[0], requires_grad=True)
                check(mlp(*widths, activation=kind), make(widths[-1]), x, targets(rows, widths[-1]))
        print("same")
    """
    assert python(code, FERROSTEP_SIMD=level) == "same"


@pytest.mark.parametrize("widths", [(64, 100, 10), (1100, 1030, 3), (30, 200, 200, 200, 5)])
@pytest.mark.parametrize("rows", [16, 200, 600])
def test_bits_do_not_depend_on_the_threads(widths, rows):
    model, (x, y) = mlp(*widths).insert(2, nn.Dropout(0.3)), batch(rows, widths[0])
    results, before = set(), torch.get_num_threads()
    for threads in (1, 2, 5):
        fs.set_num_threads(threads), torch.set_num_threads(threads), torch.manual_seed(1)
        model.zero_grad()
        values = [Backprop(model, CE())(x, y), *(p.grad for p in model.parameters())]
        results.add(b"".join(value.numpy().tobytes() for value in values))
    torch.set_num_threads(before)
    assert len(results) == 1


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(6, 9), nn.ModuleList([nn.Linear(9, 9)] * 2)
        self.weight, self.options = (
            nn.Parameter(torch.randn(1, 9)),
            types.SimpleNamespace(tanh=True),
        )

    def forward(self, x):
        x = F.gelu(self.first(x.view(x.size(0), x.shape[1] * x.shape[2])).relu_())
        for layer in self.rest:
            x = layer(x).tanh() if self.options.tanh else torch.sigmoid(layer(x))
        x = F.dropout(F.relu(x), 0.5, self.training)
        return F.linear(torch.flatten(x, 1), self.weight).squeeze(-1)


def test_functions_reshapes_and_a_layer_that_is_used_twice():
    model, loss = Functional().eval(), nn.MSELoss()
    backprop = Backprop(model, loss)
    for rows, model.options.tanh in [(7, True), (7, False), (3, True)]:
        check(model, loss, torch.randn(rows, 2, 3), torch.randn(rows), backprop)


def test_inputs_of_any_layout_and_rank():
    check(mlp(5, 8, 3), CE(), torch.randn(5, 9).T, classes(18, 3)[::2])
    check(
        mlp(5, 8, 3), nn.MSELoss(), torch.randn(4, 2, 5, requires_grad=True), torch.randn(4, 2, 3)
    )
    check(mlp(5, 8, 3), CE(), torch.randn(4, 3, 5), torch.randint(3, (4, 3)))
    check(mlp(5, 8, 3), CE(), torch.randn(5), torch.tensor(1))
    check(nn.Sequential(nn.Flatten(), mlp(6, 3)), CE(), torch.randn(4, 2, 3), classes(4, 3))


def test_it_follows_what_is_done_to_the_model_and_the_loss():
    model, loss = mlp(5, 8, 3), CE()
    backprop = Backprop(model, loss)
    for change in [
        lambda: model.load_state_dict(mlp(5, 8, 3).state_dict()),
        lambda: model.load_state_dict(mlp(5, 8, 3).state_dict(), assign=True),
        lambda: setattr(model[0].weight, "data", torch.randn(5, 8).T),
        lambda: model[0].requires_grad_(False),
        lambda: model.__setitem__(1, nn.GELU()),
        lambda: setattr(model[2], "bias", None),
        lambda: setattr(model[2].weight, "data", torch.randn(4, 8)),
        lambda: model.append(nn.Linear(4, 3)),
        lambda: model.requires_grad_(True),
        lambda: setattr(loss, "label_smoothing", 0.1),
        lambda: setattr(loss, "weight", torch.rand(3)),
        lambda: loss.register_forward_hook(lambda module, inputs, output: 2 * output),
    ]:
        check(model, loss, *batch(), backprop)
        model.zero_grad(), change()
        check(model, loss, *batch(), backprop)


SQUASHES, settings = True, types.ModuleType("settings")
settings.layers = {"squashes": True}


class ReadsAGlobal(nn.Linear):
    def forward(self, x):
        return super().forward(x.tanh() if settings.layers["squashes"] == SQUASHES else x)


def test_it_follows_a_global_that_the_forward_pass_reads(monkeypatch):
    model = ReadsAGlobal(5, 3)
    backprop = Backprop(model, CE())
    check(model, CE(), *batch(), backprop)
    monkeypatch.setitem(globals(), "SQUASHES", False)
    check(model, CE(), *batch(), backprop)
    monkeypatch.setitem(settings.layers, "squashes", False)
    check(model, CE(), *batch(), backprop)


def test_it_follows_a_closure_and_an_array_that_the_forward_pass_reads():
    squashes = True

    class Switched(nn.Linear):
        def forward(self, x):
            x = x.tanh() if squashes else x
            return super().forward(x.sigmoid() if self.switches[0] else x)

    model = Switched(5, 3)
    model.switches = torch.ones(2)
    backprop = Backprop(model, CE())
    squashes = False
    check(model, CE(), *batch(), backprop)
    model.switches.zero_()
    check(model, CE(), *batch(), backprop)
    del model.switches
    model.register_buffer("switches", torch.ones(2))
    with pytest.raises(NotImplementedError, match="branch"):
        backprop(*batch())


@pytest.mark.parametrize("loss", [CE(), lambda output, y: F.cross_entropy(output, y)])
def test_a_program_ends_with_the_same_weights(loss):
    def program(make_backward):
        torch.manual_seed(0)
        table, head = nn.EmbeddingBag(50, 12), mlp(12, 200, 200, 4)
        params = [*table.parameters(), *head.parameters()]
        optimizer, backward = AdamW(params, lr=1e-3, eps=1e-5), make_backward(head)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)
        for step in range(8):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            for rows in (20, 7):
                backward(table(torch.randint(50, (rows, 3))), classes(rows, 4), 0.5)
            nn.utils.clip_grad_norm_(params, 0.1)
            optimizer.step(), schedule.step()
        return params

    theirs = program(lambda head: lambda x, y, scale: (loss(head(x), y) * scale).backward())
    torch.testing.assert_close(
        program(lambda head: Backprop(head, loss)), theirs, rtol=0, atol=2e-6
    )


def test_a_loss_with_parameters_of_its_own_and_a_penalty_on_the_models():
    def gradients(backward):
        torch.manual_seed(0)
        model, heat = mlp(5, 8, 3), torch.tensor(2.0, requires_grad=True)

        def loss(output, y):
            return F.cross_entropy(output.div_(heat), y) + model[0].weight.square().sum()

        backward(model, loss, *batch())
        return [heat.grad, *(param.grad for param in model.parameters())]

    torch.testing.assert_close(
        gradients(lambda model, loss, x, y: Backprop(model, loss)(x, y)),
        gradients(lambda model, loss, x, y: loss(model(x), y).backward()),
    )


@pytest.mark.parametrize("position", [0, 1, 2, 3])
@pytest.mark.parametrize("rows", [40, 3000])
def test_dropouts_gradient_is_of_the_outputs_that_it_gave(position, rows):
    """With the same seed the units that are left out are the same, so differences give slopes."""
    model, x = mlp(6, 40, 4).insert(position, nn.Dropout(0.4)), torch.randn(rows, 6)
    backprop, y = Backprop(model, nn.MSELoss()), torch.randn(rows, 4)

    def loss_after(moves, size):
        with torch.no_grad():
            for param, move in zip(model.parameters(), moves, strict=True):
                param += size * move
        torch.manual_seed(3)
        return float(backprop(x, y))

    loss_after(list(model.parameters()), 0)
    slopes = [param.grad.clone() for param in model.parameters()]
    norm = float(nn.utils.get_total_norm(slopes))
    difference = loss_after(slopes, 0.01 / norm) - loss_after(slopes, -0.02 / norm)
    assert difference / 0.02 == pytest.approx(norm, rel=2e-3)


def test_dropout_leaves_out_its_share_independently_and_repeats_under_a_seed():
    model, seen = nn.Sequential(nn.Linear(1, 300, bias=False), nn.Dropout(0.25)), []
    nn.init.ones_(model[0].weight)
    backprop = Backprop(model, lambda output, _: seen.append(output.detach()) or output.sum())
    for seed in (1, None, 1):
        seed and torch.manual_seed(seed)
        backprop(torch.ones(900, 1), None)
    assert seen[0].equal(seen[2]) and seen[0].unique().tolist() == pytest.approx([0, 4 / 3])
    out = seen[0] == 0
    assert out.float().mean() == pytest.approx(0.25, abs=0.004)
    for other in (seen[1] == 0, out.roll(1, 0), out.roll(1, 1), out.roll(450, 0)):
        assert (out & other).float().mean() == pytest.approx(0.0625, abs=0.003)
    model.eval(), backprop(torch.ones(2, 1), None), model.train(), backprop(torch.ones(2, 1), None)
    assert (seen[3] == 1).all() and (seen[4] != 1).all()


@pytest.mark.parametrize("keep", [lambda g: g, lambda g: g[1:], lambda g: g.detach().numpy()])
def test_a_gradients_memory_is_reused_only_once_nothing_holds_it(keep):
    model = mlp(300, 300)
    backprop = Backprop(model, CE())

    def gradient():
        model.zero_grad(), backprop(*batch(width=300))
        return model[0].weight.grad

    addresses = {gradient().data_ptr() for _ in range(3)}
    assert len(addresses) == 1
    kept = keep(gradient())
    before = copy.deepcopy(kept)
    gradient(), gradient()
    backprop = None
    gc.collect()
    assert (kept == before).all()


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_gradients_of_unusual_kinds_are_added_to():
    model, (x, y) = mlp(5, 3), batch()
    Backprop(model, CE())(x, y)
    once = model[0].weight.grad.clone()
    for start in (torch.ones(5, 3).T, torch.ones(3, 5).to_sparse()):
        model[0].weight.grad = start
        Backprop(model, CE())(x, y)
        torch.testing.assert_close(model[0].weight.grad, once + 1)


def test_batches_that_weigh_nothing_are_as_in_torch():
    for x, y in [batch(0), (batch()[0], torch.full((9,), -100))]:
        model = mlp(5, 3)
        assert Backprop(model, CE())(x, y).isnan() and not model[0].weight.grad.any()


def test_it_can_be_copied_with_its_model():
    model = mlp(5, 3)
    twin, backprop = pickle.loads(pickle.dumps((model, Backprop(model, CE()))))
    check(twin, CE(), *batch(), backprop)


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function, self.seen = nn.Linear(5, 5), function, []

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    ("named", "model"),
    [
        ("BatchNorm1d", nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5))),
        ("LeakyReLU", mlp(5, 5, 5, activation=nn.LeakyReLU)),
        ("approximate", mlp(5, 5, 5, activation=lambda: nn.GELU("tanh"))),
        ("no Linear", nn.ReLU()),
        ("in-place", nn.Sequential(nn.ReLU(inplace=True), nn.Linear(5, 5))),
        ("branch", Custom(lambda self, x: x + self.layer(x))),
        ("branch", Custom(lambda self, x: self.layer(x) if x.sum() > 0 else x)),
        ("branch", Custom(lambda self, x: [h := self.layer(x), h.relu_()][0])),
        ("branch", Custom(lambda self, x: (self.layer(x), x))),
        ("mul", Custom(lambda self, x: self.layer(x) * 2)),
        ("detach", Custom(lambda self, x: self.layer(x).detach())),
        ("no_grad", Custom(lambda self, x: self.layer(torch.no_grad()(self.layer)(x)))),
        ("autocast", Custom(lambda self, x: torch.autocast("cpu")(self.layer)(x))),
        ("joins or splits", nn.Sequential(nn.Linear(5, 5), nn.Flatten(0), nn.Linear(45, 5))),
        ("random", Custom(lambda self, x: self.layer(x.relu() if random.random() < 0.5 else x))),
        ("changes an attribute", Custom(lambda self, x: self.seen.append(x) or self.layer(x))),
        ("parametrization", parametrizations.weight_norm(nn.Linear(5, 5))),
        ("DataParallel", nn.DataParallel(mlp(5, 5))),
        ("float64", mlp(5, 5).double()),
        ("device meta", mlp(5, 5).to("meta")),
    ],
)
def test_other_models_are_refused_by_name(named, model):
    with pytest.raises(NotImplementedError, match=named):
        Backprop(model, CE())(*batch())
    assert all(param.grad is None for param in model.parameters())
    assert getattr(model, "seen", []) == []


def nothing(*_):
    pass


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda model: model.register_forward_hook(nothing),
        lambda model: model[1].register_forward_pre_hook(nothing),
        lambda model: model[0].register_full_backward_hook(nothing),
        lambda model: model[0].register_full_backward_pre_hook(nothing),
        lambda model: model[0].weight.register_hook(nothing),
        lambda model: model[2].bias.register_post_accumulate_grad_hook(nothing),
        lambda model: nn.modules.module.register_module_forward_hook(nothing),
        lambda model: nn.modules.module.register_module_full_backward_hook(nothing),
        lambda model: types.SimpleNamespace(
            pruned=prune.identity(model[0], "bias"), remove=lambda: prune.remove(model[0], "bias")
        ),
    ],
)
def test_a_hook_is_refused_for_as_long_as_it_is_there(add_hook):
    model = mlp(5, 8, 3)
    backprop = Backprop(model, CE())
    backprop(*batch())
    handle = add_hook(model)
    try:
        with pytest.raises(NotImplementedError, match="hook"):
            backprop(*batch())
    finally:
        handle.remove()
    check(model, CE(), *batch(), backprop)


def test_modes_and_inputs_that_it_cannot_follow_are_refused():
    backprop, (x, y) = Backprop(mlp(5, 3), CE()), batch()
    with torch.autocast("cpu"), pytest.raises(NotImplementedError, match="autocast"):
        backprop(x, y)
    with torch.no_grad(), pytest.raises(RuntimeError, match="disabled"):
        backprop(x, y)
    for named, odd in [("float64", x.double()), ("sparse", x.to_sparse()), ("meta", x.to("meta"))]:
        with pytest.raises(NotImplementedError, match=named):
            backprop(odd, y)
    with pytest.raises(ValueError, match=r"takes 5 values a row, but gets shape \(9, 4\)"):
        backprop(x[:, :4], y)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (CE(), torch.tensor([0] * 2999 + [3])),
        (CE(), torch.tensor([-1] * 3000)),
        (CE(label_smoothing=0.1, weight=torch.ones(3)), torch.tensor([3] * 3000)),
        (CE(), torch.zeros(2999, dtype=torch.int64)),
        (CE(), torch.zeros(3000, 1, dtype=torch.int64)),
        (CE(), torch.zeros(3000)),
        (CE(reduction="none"), torch.zeros(3000, dtype=torch.int64)),
        (nn.BCEWithLogitsLoss(), -torch.ones(3000, 3)),
        (nn.BCEWithLogitsLoss(), torch.full((3000, 3), torch.nan)),
        (nn.MSELoss(), torch.zeros(3000, 1)),
        (F.mse_loss, torch.zeros(3)),
    ],
)
def test_a_wrong_target_changes_no_gradient(loss, y):
    model = mlp(5, 8, 3)
    model[0].weight.grad = torch.ones(8, 5)
    with pytest.raises((ValueError, IndexError, RuntimeError)):
        Backprop(model, loss)(torch.randn(3000, 5), y)
    assert (model[0].weight.grad == 1).all() and model[2].weight.grad is None


def test_memory_that_is_gone_or_shared_is_refused():
    model = mlp(5, 5, 5)
    backprop = Backprop(model, CE())
    model[0].weight.grad = model[2].weight.grad = torch.zeros(5, 5)
    with pytest.raises(ValueError, match="overlap"):
        backprop(*batch())
    model[0].weight.grad = model[2].weight.detach()
    with pytest.raises(ValueError, match="shares memory"):
        backprop(*batch())
    model.zero_grad(), model[0].weight.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="storage"):
        backprop(*batch())
