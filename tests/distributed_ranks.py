"""What each of two ranks checks, for test_distributed.py. The argument is a scratch folder."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import ferrostep as fs
from ferrostep.models.distributed import Transport
from ferrostep.torch import AdamW, Backprop

from support import MODELS, bits_of, clustered, normal, weights_of


def assert_close(model, expected):
    for ours, theirs in zip(weights_of(model), weights_of(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def models_match_one_process(rank, folder):
    # 65 rows leave a last batch of one, so one rank has none of it.
    data = clustered(65, quality=np.linspace(0, 1, 65), weight=np.arange(65))
    options = {
        "config": fs.TrainingConfig(num_epochs=4),
        "validation": data[:9],
        "max_grad_norm": 0.5,
    }
    for name, make in {**MODELS, "hidden": lambda: fs.Router(hidden=(40, 9))}.items():
        alone, shared, resumed = make(), make(), make()
        expected, history = (
            alone.train(data, **options),
            shared.train(data, distributed=True, **options),
        )
        assert_close(shared, alone)
        assert history.loss + history.validation_loss == pytest.approx(
            expected.loss + expected.validation_loss, rel=1e-5
        )

        def stop_rank_one(epoch):
            if (rank, epoch.epoch) == (1, 2):
                raise RuntimeError("interrupted here")

        own_folder = folder / f"{name}-{rank}"
        with pytest.raises(RuntimeError, match="interrupted"):
            make().train(
                data, distributed=True, checkpoint=own_folder, callback=stop_rank_one, **options
            )
        assert resumed.train(data, distributed=True, checkpoint=own_folder, **options) == history
        assert bits_of(resumed) == bits_of(shared) and own_folder.exists() == (rank == 0)

        by_route = [data.filter(route="a"), data.filter(route=["b", "c"])]
        for shard in (by_route[rank], [data, data[:0]][rank]):
            alone, sharded, whole = make(), make(), fs.BatchConfig(batch_size=65, epochs=5)
            # The scorer's first bias gradient is rounding noise, which a tiny eps would magnify.
            config = fs.TrainingConfig(eps=1e-3)
            alone.train(data, config, batching=whole)
            sharded.train(shard, config, batching=whole, distributed=True, sharded=True)
            assert_close(sharded, alone)


def defaults_match_one_process(rank):
    data = clustered(300, 40, reward=clustered(300, 40).embedding[:, 0] + normal(300))
    shard = [data.filter(route="a"), data.filter(route=["b", "c"])][rank]
    for kind in (fs.Router, fs.Scorer):
        alone, shared = kind(), kind()
        expected = alone.train(data)
        assert shared.train(data, distributed=True).loss == pytest.approx(expected.loss, rel=0.01)
        for own in (shard, [data, data[:0]][rank]):
            sharded = kind()
            sharded.train(own, distributed=True, sharded=True)
            assert len(set(Transport().exchange(bits_of(sharded)))) == 1
            metrics = vars(sharded.evaluate(own, sharded=True))
            assert metrics == pytest.approx(vars(sharded.evaluate(data)), rel=1e-5)
            assert metrics == pytest.approx(vars(alone.evaluate(data)), rel=0.01)


def hidden_layers_stop_themselves_on_shards(rank):
    x = normal(1200, 4)
    data = fs.ExampleSet.from_arrays(x * 100 + 500, route=(x[:, 0] * x[:, 1] > 0) * 1)
    router, own = fs.Router(hidden=(32,)), data[:1000].filter(route=str(rank))
    router.train(own, distributed=True, sharded=True)
    assert len(set(Transport().exchange(bits_of(router)))) == 1
    assert router.evaluate(data[1000:]).accuracy > 0.93


def every_rank_names_the_cause(rank, folder):
    (folder / "file").touch()
    for own, options, cause in [
        ("text", {}, "must be an ExampleSet"),
        (clustered(), {"max_grad_norm": -1}, "max_grad_norm"),
        (fs.ExampleSet.from_arrays(np.full((4, 12), 1e30), route="a"), {}, "overflow"),
        (clustered(), {"checkpoint": folder / "file" / "run"}, "Not a directory"),
    ]:
        data, options = (own, options) if rank == 0 else (clustered(), {})
        with pytest.raises((ValueError, TypeError, OSError), match=cause):
            fs.Router().train(data, distributed=True, sharded=True, **options)
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        fs.Router().train(clustered(), distributed=True, callback=lambda _: 1 / rank)


def disagreement_is_refused(rank):
    with pytest.raises(ValueError, match=r"rank 1.*data"):
        fs.Router().train(clustered(seed=rank), distributed=True)
    with pytest.raises(ValueError, match=r"rank 1.*beta1"):
        fs.Router().train(clustered(), fs.TrainingConfig(beta1=rank / 2), distributed=True)


def the_optimizer_works_under_torchs_wrappers(rank):
    torch.manual_seed(0)
    start, x = (
        torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 1)),
        torch.randn(6, 2, 4, 5),
    )
    options = {"lr": 0.01, "eps": 1e-2, "max_grad_norm": 0.1}

    def train(model, optimizer, batches):
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return [getattr(param, "full_tensor", param.clone)() for param in model.parameters()]

    alone = copy.deepcopy(start)
    expected = train(alone, AdamW(alone.parameters(), **options), x)
    for make in (
        AdamW,
        lambda params, **options: ZeroRedundancyOptimizer(params, AdamW, **options),
    ):
        model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(start))
        torch.testing.assert_close(
            train(model, make(model.parameters(), **options), x[:, rank]), expected
        )

    model = fully_shard(copy.deepcopy(start), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    first, second = (AdamW(model.parameters(), **options) for _ in range(2))
    train(model, first, x[:3, rank])
    first.zero_grad()
    set_optimizer_state_dict(model, second, get_optimizer_state_dict(model, first))
    torch.testing.assert_close(train(model, second, x[3:, rank]), expected)

    for wrapped in (model, torch.nn.parallel.DistributedDataParallel(start)):
        with pytest.raises(NotImplementedError, match="distributed wrapper"):
            Backprop(wrapped, torch.nn.MSELoss())


if __name__ == "__main__":
    scratch, own_rank = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group("gloo", (scratch / "rendezvous").as_uri(), rank=own_rank, world_size=2)
    models_match_one_process(own_rank, scratch)
    defaults_match_one_process(own_rank)
    hidden_layers_stop_themselves_on_shards(own_rank)
    every_rank_names_the_cause(own_rank, scratch)
    disagreement_is_refused(own_rank)
    the_optimizer_works_under_torchs_wrappers(own_rank)
    # FSDP keeps the group alive, and gloo aborts if it is still freeing a tensor as Python exits.
    dist.barrier()
    dist.destroy_process_group()
    print("checked")
