"""What the tests of the torch classes share."""

import torch

from ferrostep.torch import AdamW


def network(dtype=torch.float32):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(6, 50), torch.nn.Tanh(), torch.nn.Linear(50, 2)]
    return torch.nn.Sequential(*layers).to(dtype)


def train(model, optimizer, steps=range(10), after_backward=None, after_step=None):
    for step in steps:
        x = torch.randn(8, 6, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(x.to(model[0].weight.dtype)).square().mean().backward()
        if after_backward:
            after_backward()
        optimizer.step()
        if after_step:
            after_step()
    return [param.detach().clone() for param in model.parameters()]


def with_grad(param, grad):
    param = torch.nn.Parameter(param)
    param.grad = grad
    return param


def same_as_torch(scenario, ours=AdamW, **options):
    theirs = getattr(torch.optim, ours.__name__)
    torch.testing.assert_close(scenario(ours), scenario(theirs), rtol=1e-5, atol=1e-6, **options)
