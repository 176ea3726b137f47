"""For valgrind: tensors described through DLPack, and a step on torch's threads."""

import itertools

import torch

from ferrostep.torch import AdamW

dtypes = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
for dtype, moments in itertools.product(dtypes, [None, "8bit"]):
    shapes = [(), (0, 3), (5, 7), (300, 130)]
    params = [torch.ones(shape, dtype=dtype) for shape in shapes]
    params.append(torch.ones(9, 8, dtype=dtype).T[::2])
    optimizer = AdamW(params, moments=moments, max_grad_norm=1.0)
    for _ in range(2):
        for param in params:
            param.grad = torch.ones(param.shape, dtype=dtype)
        optimizer.step()
    assert optimizer.state[params[-1]]["step"] == 2
