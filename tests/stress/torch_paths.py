"""For valgrind: tensors described through DLPack, and work on torch's threads."""

import itertools

import torch

from ferrostep.torch import AdamW, Backprop

dtypes = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
for dtype, moments in itertools.product(dtypes, [None, "bf16", "8bit"]):
    shapes = [(), (0, 3), (5, 7), (300, 130)]
    params = [torch.ones(shape, dtype=dtype) for shape in shapes]
    params.append(torch.ones(9, 8, dtype=dtype).T[::2])
    optimizer = AdamW(params, moments=moments, max_grad_norm=1.0)
    for _ in range(2):
        for param in params:
            param.grad = torch.ones(param.shape, dtype=dtype)
        optimizer.step()
    assert optimizer.state[params[-1]]["step"] == 2

    for is_lazy in (False, True):
        table = torch.ones(300, 130, dtype=dtype)
        other = AdamW([table], moments=moments, lazy=is_lazy, max_grad_norm=1.0)
        index = [[299, 0, 7, 299] * 40]
        values = torch.ones(160, 130, dtype=dtype)
        table.grad = torch.sparse_coo_tensor(index, values, table.shape, check_invariants=True)
        other.step()
        for target in (None, "bf16", "8bit"):
            AdamW([table], moments=target).load_state_dict(other.state_dict())

for rows, loss in itertools.product([1, 45], [torch.nn.MSELoss(), torch.nn.L1Loss()]):
    layers = torch.nn.Linear(37, 131), torch.nn.GELU(), torch.nn.Dropout(), torch.nn.Linear(131, 3)
    backprop = Backprop(torch.nn.Sequential(*layers), loss)
    for _ in range(2):
        backprop(torch.ones(rows, 37, requires_grad=True), torch.ones(rows, 3))
