"""What the loader's tests in frameworks share. It imports none of them."""

import itertools

import numpy as np
import torch
import torch.distributed as dist

import ferrostep as fs

from support import normal


def examples(rows):
    extras = {"y": np.float32(range(rows)), "text": [str(row) for row in range(rows)]}
    return fs.ExampleSet.from_arrays(normal(rows, 3), route="a", extras=extras)


def rows_of(batches):
    return [batch["index"].tolist() for batch in batches]


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def rows_of_all_ranks(rows):
    """The sorted rows of every rank's batches."""
    return sorted(itertools.chain(*itertools.chain(*from_all_ranks(rows))))


def seed_ranks_apart(seed):
    torch.manual_seed(seed + 100 * dist.get_rank())


def run_checks(checks, *arguments):
    for name, check in checks.items():
        if name.startswith("check_"):
            check(*arguments)
    dist.barrier()
    dist.destroy_process_group()
    print("checked")
