"""One of two ranks that run the sharding recipes of docs/frameworks.md."""

import itertools
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from recipes import OURS, TORCHS, batch, check, loop, network, recipe
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard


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


def first_fsdp(folder, rank):
    def wrapped(model, **options):
        cpu = torch.device("cpu")
        return FullyShardedDataParallel(model, device_id=cpu, ignored_modules=[model[0]], **options)

    def refusal():
        return pytest.raises(ValueError, match=r"FullyShardedDataParallel.*clip_grad_norm_")

    for use_orig_params in (False, True):
        with refusal():
            params = wrapped(network(), use_orig_params=use_orig_params).parameters()
            OURS(sorted(params, key=lambda param: -param.ndim), max_grad_norm=0.1)

    # The wrapper may also come after the optimizer, or after its first step.
    for has_stepped in (False, True):
        model = network()
        optimizer = OURS(model.parameters(), max_grad_norm=0.1)
        if has_stepped:
            model(batch(0)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        wrapped(model, use_orig_params=True)(batch(0, rank)).sum().backward()
        with refusal():
            optimizer.step()


def full_state_dicts(folder, rank):
    """State of every format reaches both ranks, as replicas and as shards."""
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    def train(model, optimizer):
        for number in range(3):
            model(batch(number).to(model[0].weight.dtype)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    formats, flags = (None, "bf16", "8bit"), (False, True)
    for source, target, is_sharded, is_sent in itertools.product(formats, formats, flags, flags):
        # torch cannot broadcast int16, which is the type of 8-bit codes and of residuals.
        if (is_sharded and target == "8bit") or (is_sent and source == "8bit"):
            continue
        dtype = torch.float32 if is_sent and source else torch.bfloat16
        trained = network().to(dtype)
        train(trained, first := OURS(trained.parameters(), moments=source))
        expected = OURS(trained.parameters(), moments=target)
        expected.load_state_dict(first.state_dict())

        model = network().to(dtype)
        model.load_state_dict(trained.state_dict())
        model = fully_shard(model, mesh=mesh) if is_sharded else model
        optimizer = OURS(model.parameters(), moments=target)
        saved = {} if is_sent and rank else get_optimizer_state_dict(trained, first)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=is_sent)
        set_optimizer_state_dict(model, optimizer, saved, options=options)
        for found, whole in zip(optimizer.state.values(), expected.state.values(), strict=True):
            assert found.keys() == whole.keys() and found.pop("step") == whole.pop("step")
            for name, value in found.items():
                if is_sharded:
                    assert torch.equal(value.to_local(), whole[name].chunk(2)[rank])
                else:
                    assert torch.equal(value, whole[name])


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

    def clipped_step(stage):
        optimizer = OURS((model := network()).parameters(), max_grad_norm=0.1)
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "zero_optimization": {"stage": stage},
            "zero_allow_untested_optimizer": True,
        }
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(batch(0, rank)).square().mean())
        engine.step()
        return optimizer.grad_norm

    assert clipped_step(0) > 0
    for stage in (1, 3):
        with pytest.raises(ValueError, match=r"DeepSpeed.*gradient_clipping"):
            clipped_step(stage)


if __name__ == "__main__":
    name, scratch, own_rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group("gloo", (scratch / "rendezvous").as_uri(), rank=own_rank, world_size=2)
    globals()[name](scratch, own_rank)
    # FSDP keeps the group alive, and gloo aborts if it is still freeing a tensor as Python exits.
    dist.barrier()
    dist.destroy_process_group()
    print("checked")
