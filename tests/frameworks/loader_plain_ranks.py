"""What each of two ranks checks with no framework, for live_loader.py."""

import lightning  # noqa: F401 (importing it, with no Trainer, must change nothing)
import pytest
import torch.distributed as dist
from loader_support import (
    examples,
    from_all_ranks,
    rows_of,
    rows_of_all_ranks,
    run_checks,
    seed_ranks_apart,
)

from ferrostep.torch import Loader

DATA = examples(16)
EARLY, RESTORED_EARLY = Loader(DATA, batch_size=4, seed=3), Loader(DATA, batch_size=4)
RESTORED_EARLY.load_state_dict(RESTORED_EARLY.state_dict())


def check_the_loader_finds_its_rank():
    told = Loader(DATA, batch_size=4, seed=3, rank=dist.get_rank(), world_size=2)
    assert len(EARLY) == 2 and rows_of(EARLY) == rows_of(told)
    assert len(Loader(DATA, batch_size=4, world_size=1)) == 4
    with pytest.raises(ValueError, match="world_size of 1, which is now 2"):
        list(RESTORED_EARLY)


def check_ranks_with_different_torch_seeds_share_one_order():
    orders = []
    for seed, place in [(0, {}), (1, {}), (2, {"world_size": 2}), (0, {})]:
        seed_ranks_apart(seed)
        loader = Loader(DATA, batch_size=4, **place)
        orders.append(str(rows := rows_of(loader)))
        assert rows_of_all_ranks(rows) == list(range(16))
        assert from_all_ranks(loader.state_dict()) == [loader.state_dict()] * 2
    assert len(set(orders)) == 3 and orders[0] == orders[-1]


def check_one_rank_may_use_a_loader_alone():
    if dist.get_rank() == 1:
        assert Loader(DATA).state_dict()["batch_size"] == 64
        assert len(rows_of(Loader(DATA, batch_size=4, world_size=1))) == 4


if __name__ == "__main__":
    dist.init_process_group("gloo")
    run_checks(globals())
    assert EARLY.state_dict()["batch_size"] == 8
