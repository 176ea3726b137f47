"""The parameter after each step of candle's, torch's and optax's AdamW."""

import jax
import numpy as np
import optax
import originals_client
import torch


def candle_path(start, grads, config):
    bits = originals_client.ask(
        "adamw",
        config=config.to_dict(),
        is_double=start.dtype == np.float64,
        start=start,
        grads=list(grads),
    )
    return originals_client.from_bits(bits).astype(start.dtype)


def torch_path(start, grads, config, **options):
    param = torch.tensor(start)
    optimizer = torch.optim.AdamW(
        [param],
        lr=config.learning_rate,
        betas=(config.beta1, config.beta2),
        eps=config.eps,
        weight_decay=config.weight_decay,
        **options,
    )
    path = []
    for grad in grads:
        param.grad = None if grad is None else torch.tensor(grad)
        optimizer.step()
        path.append(param.numpy().copy())
    return np.array(path)


def optax_path(start, grads, config):
    optimizer = optax.adamw(
        config.learning_rate,
        config.beta1,
        config.beta2,
        config.eps,
        weight_decay=config.weight_decay,
    )

    def step(carry, grad):
        param, state = carry
        update, state = optimizer.update(grad, state, param)
        param = optax.apply_updates(param, update)
        return (param, state), param

    with jax.enable_x64(start.dtype == np.float64):
        return np.asarray(jax.lax.scan(step, (start, optimizer.init(start)), grads)[1])


PATHS = {"candle": candle_path, "torch": torch_path, "optax": optax_path}
VERSIONS = {
    "candle": originals_client.version("candle-nn"),
    "torch": f"torch {torch.__version__.split('+')[0]}",
    "optax": f"optax {optax.__version__}, jax {jax.__version__}",
}
