"""One of two ranks that run the sharding recipes of docs/frameworks.md."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from recipes import OURS, TORCHS, batch, check, loop, network, recipe
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict


def fsdp2(folder, rank):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    def run(is_ours, save=None, resume=None, **options):
        model, kind = network(), OURS if is_ours else TORCHS

        def make(params, **settings):
            return kind(params, **settings, **options)

        optimizer = recipe("FSDP2 with CPU offload", make, model=model, mesh=mesh).optimizer

        def step(number):
            model(batch(number, rank)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        def state():
            return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

        def load(path):
            dcp.load(loaded := state(), checkpoint_id=path)
            parts = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
            set_state_dict(model, optimizer, **parts)

        loop(step, lambda path: dcp.save(state(), checkpoint_id=path), load, save, resume)
        return [param.full_tensor() for param in model.parameters()]

    check(run, folder)
    own = {"moments": "bf16", "max_grad_norm": 0.1}
    unbroken = run(True, save=folder / "own", **own)
    torch.testing.assert_close(run(True, resume=folder / "own", **own), unbroken, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"8bit.*sharded"):
        run(True, moments="8bit")


def zero_offload(folder, rank):
    import deepspeed
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    def stock(params, lr):
        return DeepSpeedCPUAdam(params, lr, weight_decay=0.01)

    def run(is_ours, save=None, resume=None, kind=OURS):
        names = {"model": network(), "deepspeed": deepspeed}
        engine = recipe("DeepSpeed ZeRO-Offload", kind if is_ours else stock, **names).engine

        def step(number):
            engine.backward(engine(batch(number, rank)).square().mean())
            engine.step()

        loop(step, engine.save_checkpoint, engine.load_checkpoint, save, resume)
        return [param.detach().clone() for param in engine.module.parameters()]

    check(run, folder)
    with pytest.raises(ValueError, match=r"DeepSpeed.*gradient_clipping"):
        run(True, kind=lambda params, lr: OURS(params, lr, max_grad_norm=0.1))


if __name__ == "__main__":
    name, scratch, own_rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group("gloo", (scratch / "rendezvous").as_uri(), rank=own_rank, world_size=2)
    {"fsdp2": fsdp2, "zero_offload": zero_offload}[name](scratch, own_rank)
    # FSDP keeps the group alive, and gloo aborts if it is still freeing a tensor as Python exits.
    dist.barrier()
    dist.destroy_process_group()
    print("checked")
