"""Sparse gradients, through the NumPy class and the torch classes."""

import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from torch_support import same_as_torch, with_grad

import ferrostep as fs
from ferrostep import reference
from ferrostep.torch import Adam, AdamW, SparseAdam

from support import normal, python

MOMENTS = [None, "bf16", "8bit"]


def gradients(shape, dtype=np.float32, counts=(40, 0, 1, 700)):
    """Unsorted, with repeats, and once empty."""
    for seed, count in enumerate(counts):
        index = np.random.default_rng(seed).zipf(1.3, count) % shape[0]
        yield index, normal(count, *shape[1:], seed=seed, dtype=dtype)


def dense(shape, index, values):
    grad = np.zeros(shape, values.dtype)
    np.add.at(grad, index, values)
    return grad


@pytest.mark.parametrize("moments", MOMENTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(5000,), (3000, 7), (400, 3, 33), (3, 4500), (4, 0)], ids=str)
def test_rows_give_the_bits_of_their_dense_form(shape, dtype, moments):
    def run(form):
        table, bias = normal(*shape, dtype=dtype), normal(5)
        optimizer = fs.AdamW([bias, table], moments=moments, max_grad_norm=1.0, amsgrad=True)
        pairs = gradients(shape, dtype, (40, 0, 1, 90))
        norms = [optimizer.step([normal(5), form(*pair)]) for pair in pairs]
        arrays = optimizer.state_dict()["arrays"].values()
        return norms, [array.tobytes() for array in (table, bias, *arrays)]

    assert run(fs.Rows) == run(lambda index, values: dense(shape, index, values))


@pytest.mark.parametrize("shape", [(50,), (900, 64), (60, 5, 61)], ids=str)
def test_a_lazy_step_follows_the_reference(shape):
    table, config = normal(*shape, dtype=float), fs.TrainingConfig(weight_decay=0.5)
    state = (table.copy(), np.zeros(shape), np.zeros(shape))
    optimizer = fs.AdamW(table, config, lazy=True, max_grad_norm=2.0)
    for t, (index, values) in enumerate(gradients(shape, float), 1):
        norm = np.linalg.norm(dense(shape, index, values))
        assert optimizer.step(fs.Rows(index, values)) == pytest.approx(norm)
        state = reference.lazy_step(state, index, values * 2 / max(norm, 2), t, config)
    np.testing.assert_allclose(table, state[0], rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("moments", MOMENTS)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("width", [1, 24, 300])
def test_a_lazy_step_changes_nothing_of_other_rows(width, dtype, moments):
    table = normal(30, width, dtype=dtype)
    optimizer = fs.AdamW(table, learning_rate=0.5, lazy=True, moments=moments, amsgrad=True)
    optimizer.step(normal(30, width, seed=1, dtype=dtype))

    def rows():
        arrays = [table, *optimizer.state_dict()["arrays"].values()]
        return [b"".join(array[row].tobytes() for array in arrays) for row in range(30)]

    before = rows()
    optimizer.step(fs.Rows([29, 4, 29], 1000 * normal(3, width, seed=2)))
    assert [row for row, now in enumerate(rows()) if now != before[row]] == [4, 29]


@pytest.mark.parametrize("moments", MOMENTS)
@pytest.mark.parametrize("lazy", [False, True])
def test_layouts_and_threads_do_not_change_the_bits(lazy, moments):
    def run(threads, lay_out, index_type):
        fs.set_num_threads(threads)
        table = lay_out(normal(2000, 70))
        optimizer = fs.AdamW(table, lazy=lazy, moments=moments, max_grad_norm=1.0)
        for index, values in gradients(table.shape, counts=(3000, 2)):
            pairs = index.astype(index_type).reshape(-1, 2), values.reshape(-1, 2, 70)
            optimizer.step(fs.Rows(*map(lay_out, pairs)))
        return table.tobytes()

    assert run(1, np.copy, np.int64) == run(3, np.asfortranarray, np.uint16)


@pytest.mark.parametrize("moments", MOMENTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("width", [0, 1, 70, 256, 257])
def test_a_lazy_step_has_the_same_bits_whether_or_not_it_checks(width, dtype, moments):
    """Without a check, short rows are added up during the update, and not before it."""

    def run(check_finite, lay_out=np.copy):
        table = normal(70_000 // (width + 1), width, dtype=dtype)
        optimizer = fs.AdamW(table, lazy=True, moments=moments, check_finite=check_finite)
        for index, values in gradients(table.shape, dtype):
            optimizer.step(fs.Rows(index, lay_out(values)))
        return table.tobytes()

    assert run(True) == run(False) == run(False, np.asfortranarray)


ONES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("index", "values", "error", "message"),
    [
        ([0, 5], ONES, ValueError, '"table": it has 5 rows.*index 1 is 5'),
        ([-1, 0], ONES, ValueError, "index 0 is -1"),
        (np.uint64([0, 2**63]), ONES, ValueError, "5 rows"),
        ([0.0, 1.0], ONES, TypeError, "integers"),
        ([True, False], ONES, TypeError, "integers"),
        (np.ma.array([0, 1], mask=[0, 1]), ONES, TypeError, "masked"),
        ([0, 1, 2], ONES, ValueError, r"\(3,\).*\(2, 3\)"),
        ([0, 1], ONES[:, :2], ValueError, r"\(3,\).*\(2, 2\)"),
        ([0, 1], np.ones((2, 3)), TypeError, "float64"),
        ([4, 1], ONES * np.float32([[np.nan], [1]]), FloatingPointError, "element 12"),
        ([1, 1], ONES * np.float32(3e38), FloatingPointError, "inf"),
    ],
)
def test_a_bad_gradient_changes_nothing(index, values, error, message, lazy):
    params = {"bias": normal(3), "table": normal(5, 3)}
    optimizer = fs.AdamW(params, lazy=lazy)
    before = repr((params, optimizer.state_dict()))
    with pytest.raises(error, match=message):
        optimizer.step({"bias": ONES[0], "table": fs.Rows(index, values)})
    assert repr((params, optimizer.state_dict())) == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_lazy_step_touches_no_memory_in_proportion_to_the_table():
    code = """
        import numpy as np, ferrostep as fs
        table = np.zeros((4_000_000, 64), np.float32)
        optimizer = fs.AdamW(table, lazy=True, max_grad_norm=1.0)
        optimizer.step(fs.Rows([7, 3_999_999], np.ones((2, 64), np.float32)))
        print(table[7, 0] < 0, open("/proc/self/statm").read().split()[1])
    """
    has_moved, pages = python(code).split()
    assert has_moved == "True" and int(pages) * 4096 < 200e6


def recommender(sparse):
    torch.manual_seed(0)
    table = torch.nn.Embedding(600, 40, sparse=sparse, padding_idx=0)
    return torch.nn.Sequential(table, torch.nn.Linear(40, 1))


def train(model, optimizer, steps=range(6), prepare=lambda: None):
    for step in steps:
        ids = torch.randint(600, (step % 3 * 400,), generator=torch.Generator().manual_seed(step))
        model.zero_grad()
        model(ids).square().sum().backward()
        prepare()
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("options", [{}, {"maximize": True, "eps": 0.1, "betas": (0.5, 0.8)}])
def test_sparse_adam_follows_torch_and_shares_its_state_dicts(options):
    def scenario(kind):
        model = recommender(True)
        kinds = [kind, torch.optim.SparseAdam, kind]
        optimizers = [each(model[0].parameters(), lr=0.01, **options) for each in kinds]
        for turn, optimizer in enumerate(optimizers):
            optimizer.load_state_dict(optimizers[turn - 1].state_dict())
            train(model, optimizer, range(4 * turn, 4 * turn + 4))
        return model[0].weight, optimizer.state[model[0].weight]["step"]

    same_as_torch(scenario, SparseAdam)


@pytest.mark.parametrize("tensor_type", [torch.Tensor, type("Tagged", (torch.Tensor,), {})])
@pytest.mark.parametrize("depth", [0, 1, 2, 3])
def test_sparse_adam_changes_only_the_named_elements(depth, tensor_type):
    def scenario(kind):
        torch.manual_seed(0)
        param = torch.randn(4, 5, 6).as_subclass(
            tensor_type if kind is SparseAdam else torch.Tensor
        )
        optimizer = kind([param], lr=0.1)
        for _ in range(3):
            index = torch.randint(4, (depth, 7))
            values = torch.randn(7, *param.shape[depth:])
            param.grad = torch.sparse_coo_tensor(index, values, param.shape, check_invariants=True)
            optimizer.step()
        return param.as_subclass(torch.Tensor), optimizer.state[param]["step"]

    same_as_torch(scenario, SparseAdam)


def test_sparse_adam_refuses_a_dense_gradient_as_torch_does():
    optimizer = SparseAdam([with_grad(torch.ones(2), torch.ones(2))])
    with pytest.raises(RuntimeError, match="does not support dense"):
        optimizer.step()
    assert not optimizer.state


@pytest.mark.parametrize("kind", [Adam, AdamW])
@pytest.mark.parametrize("moments", MOMENTS)
def test_a_sparse_embedding_gives_the_bits_of_its_dense_gradient(kind, moments):
    def run(densify):
        model = recommender(True)
        weight = model[0].weight
        optimizer = kind(model.parameters(), weight_decay=0.1, moments=moments, max_grad_norm=1.0)
        return train(
            model, optimizer, prepare=lambda: setattr(weight, "grad", densify(weight.grad))
        )

    torch.testing.assert_close(run(lambda grad: grad), run(torch.Tensor.to_dense), rtol=0, atol=0)


@pytest.mark.parametrize("moments", MOMENTS)
def test_one_optimizer_serves_a_whole_recommender(moments):
    model, start = recommender(True), recommender(True)
    groups = [{"params": model[0].parameters(), "lazy": True}, {"params": model[1].parameters()}]
    optimizer = AdamW(groups, moments=moments)
    train(model, optimizer, [1])
    named = model[0].weight.grad.coalesce().indices()[0]
    moved = (model[0].weight != start[0].weight).any(1).nonzero()[:, 0]
    assert moved.tolist() == named.tolist() and (model[1].weight != start[1].weight).all()


@pytest.mark.parametrize("moments", MOMENTS)
def test_a_lazy_gradient_of_single_elements_names_their_rows(moments):
    grad = torch.zeros(4, 3)
    grad[2, 1] = 1
    params = [with_grad(torch.ones(4, 3), grad.to_sparse(depth)) for depth in (1, 2)]
    AdamW(params, lazy=True, moments=moments).step()
    assert (params[0] == params[1]).all() and (params[0] != 1).sum(1).tolist() == [0, 0, 3, 0]


@pytest.mark.parametrize("index", [[[4]], [[-1]], [[0], [3]]])
def test_a_bad_index_in_a_torch_gradient_changes_nothing(index):
    values = torch.ones(1, 3) if len(index) == 1 else torch.ones(1)
    grad = torch.sparse_coo_tensor(index, values, (4, 3), check_invariants=False)
    param = with_grad(torch.ones(4, 3), grad)
    optimizer = SparseAdam([param])
    with pytest.raises(ValueError, match="index"):
        optimizer.step()
    assert (param == 1).all() and not optimizer.state
