"""What each of two ranks checks under Lightning and Fabric, for live_loader.py."""

import itertools
import sys

import lightning
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from loader_programs import Model, fit, new_trainer, train_and_predict
from loader_support import (
    examples,
    from_all_ranks,
    rows_of,
    rows_of_all_ranks,
    run_checks,
    seed_ranks_apart,
)
from torch.utils.data import DataLoader

from ferrostep.torch import Loader

DDP = {"strategy": "ddp", "devices": 2}


def check_a_program_sees_what_it_sees_with_a_data_loader(_):
    for options in [
        {"rows": 9},
        {"rows": 11, "in_hooks": True},
        {"rows": 15, "drop_last": True},
        {"rows": 9, "batch_size": 1, "overfit_batches": 1},
    ]:
        ours, theirs = (train_and_predict(kind, **options, **DDP) for kind in (Loader, DataLoader))
        assert ours == theirs, (options, ours, theirs)
        assert sum(from_all_ranks(ours["shuffled count"])) == options["rows"]


def check_shuffled_predictions_cover_each_row_once(_):
    seed_ranks_apart(0)
    predicted = new_trainer(**DDP).predict(Model(), Loader(examples(9), batch_size=4))
    assert rows_of_all_ranks(predicted) == list("012345678")


def check_a_rank_keeps_all_of_its_own_rows(_):
    own = examples(20)[dist.get_rank() :: 2]
    for kind in Loader, DataLoader:
        loader = kind(own, batch_size=4, shuffle=False)
        seen, _ = fit(lambda it=loader: it, use_distributed_sampler=False, max_epochs=1, **DDP)
        assert seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def check_tensor_parallel_ranks_share_each_batch(_):
    def seen(kind, **options):
        seed_ranks_apart(0)
        strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
        loader = kind(examples(17), batch_size=4, shuffle=True, **options)
        return fit(lambda: loader, strategy=strategy, devices=2)[0]

    assert seen(Loader) == seen(DataLoader)
    for options in {}, {"seed": 1}, {"sampling": "weighted"}:
        first, second = from_all_ranks(seen(Loader, **options))
        assert first == second and len(first) == 15


def check_a_given_seed_or_rank_keeps_its_order(_):
    rank = {"rank": dist.get_rank(), "world_size": 2}
    for place, sampling in [({}, "uniform"), ({}, "weighted"), (rank, "uniform")]:
        options = {"batch_size": 4, "seed": 3, "sampling": sampling}
        loader, own = (Loader(examples(17), **options, **where) for where in (place, rank))
        assert fit(lambda it=loader: it, **DDP)[0] == rows_of(itertools.chain(own, own, own))


def check_resuming(folder):
    def one(**options):
        return lambda: Loader(examples(17), batch_size=4, **options)

    def two():
        return {"long": one()(), "short": Loader(examples(9), batch_size=4)}

    def own_rows():
        seed_ranks_apart(0)
        return Loader(examples(20)[dist.get_rank() :: 2], batch_size=4)

    for number, (make, options) in enumerate(
        [
            (one(), {"estimates": True, "validation": "same"}),
            (one(seed=3), {}),
            (one(sampling="weighted"), {}),
            (two, {}),
            (own_rows, {"use_distributed_sampler": False}),
        ]
    ):
        saved = f"{folder}/{number}"
        checkpoints = ModelCheckpoint(saved, "{step}", save_top_k=-1, every_n_train_steps=1)
        unbroken, _ = fit(make, checkpoints=checkpoints, **options, **DDP)
        dist.barrier()
        for step in range(1, 7):
            seen, _ = fit(make, f"{saved}/step={step}.ckpt", **options, **DDP)
            assert seen == unbroken[step:], (number, step)


def check_fabric(folder):
    fabric = lightning.Fabric(accelerator="cpu", **DDP)
    fabric.launch()

    def seen(kind, shuffle, shards):
        loader = kind(examples(11), batch_size=4, shuffle=shuffle)
        ready = fabric.setup_dataloaders(loader, use_distributed_sampler=shards)
        return len(loader), len(ready), rows_of(ready), rows_of(ready)

    for case in (True, True), (False, True), (False, False):
        assert seen(Loader, *case) == seen(DataLoader, *case), case

    first, resumed = fabric.setup_dataloaders(*(Loader(examples(17), batch_size=4) for _ in "ab"))
    list(first)
    epoch = iter(first)
    next(epoch)
    fabric.save(f"{folder}/fabric.ckpt", {"loader": first})
    fabric.load(f"{folder}/fabric.ckpt", {"loader": resumed})
    assert rows_of(resumed) + rows_of(resumed) == rows_of(epoch) + rows_of(first)


if __name__ == "__main__":
    run_checks(globals(), sys.argv[1])
