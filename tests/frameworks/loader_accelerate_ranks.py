"""What each of two ranks checks under accelerate, for live_loader.py."""

import itertools
import sys

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from loader_support import examples, rows_of, rows_of_all_ranks, run_checks, seed_ranks_apart
from torch.utils.data import DataLoader

import ferrostep as fs
from ferrostep.torch import Loader

from support import normal


def new_accelerator(**settings):
    config = DataLoaderConfiguration(**settings)
    return Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=config)


def train(kind, rows, drop_last, settings):
    """What a program sees whose schedule is sized before `prepare`."""
    accelerator = new_accelerator(**settings)
    # Dispatching cannot send text.
    data = fs.ExampleSet.from_arrays(normal(rows, 3))
    loader = kind(data, batch_size=4, shuffle=False, drop_last=drop_last)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 2 * len(loader))
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    steps, gathered = [], []
    for batch in itertools.chain(loader, loader):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch["embedding"]).mean())
            optimizer.step()
            schedule.step()
        steps.append((batch["index"].tolist(), accelerator.sync_gradients, schedule.get_last_lr()))
        gathered += accelerator.gather_for_metrics(batch["index"]).tolist()
    return len(loader), steps, gathered


def check_a_program_sees_what_it_sees_with_a_data_loader(_):
    all_settings = [{}, {"split_batches": True}, {"dispatch_batches": True}]
    for case in itertools.product([11, 17, 32], [False, True], all_settings):
        ours = train(Loader, *case)
        assert ours == train(DataLoader, *case), case
        assert case[1] or ours[2] == 2 * list(range(case[0]))


def check_ranks_with_different_torch_seeds_share_one_order(_):
    orders, seedable = [], {"use_seedable_sampler": True, "data_seed": 2}
    for seed, settings in [(0, {}), (1, {}), (2, seedable), (0, {})]:
        seed_ranks_apart(seed)
        loader = new_accelerator(**settings).prepare(Loader(examples(16), batch_size=4))
        for _ in range(2):
            orders.append(str(rows := rows_of(loader)))
            assert rows_of_all_ranks(rows) == list(range(16))
    assert len(set(orders)) == 6 and orders[:2] == orders[-2:]


def check_a_given_seed_keeps_the_rows_of_each_step(_):
    data = fs.ExampleSet.from_arrays(normal(16, 3), weight=range(16))
    for sampling in "uniform", "weighted":
        accelerator, options = new_accelerator(), {"seed": 5, "sampling": sampling}
        loader = accelerator.prepare(Loader(data, batch_size=4, **options))
        whole = data.batches(batch_size=8, **options)
        # The first loop is left early, and the next is still a new epoch.
        for count in 1, 2, 2:
            for ours, expected in itertools.islice(zip(loader, whole, strict=True), count):
                for key in "index", "weight":
                    assert accelerator.gather(ours[key]).tolist() == expected[key].tolist()


def check_skipping_resumes_with_no_seed(folder):
    def start():
        seed_ranks_apart(0)
        accelerator = new_accelerator()
        return accelerator, accelerator.prepare(Loader(examples(30), batch_size=4))

    (accelerator, loader), unbroken = start(), []
    for batch in itertools.chain(loader, loader, loader):
        unbroken.append(batch["index"].tolist())
        if len(unbroken) == 5:
            accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator, loader = start()
    accelerator.load_state(folder, map_location="cpu")
    loader.set_epoch(1)
    rest = accelerator.skip_first_batches(loader, 1)
    assert rows_of(rest) + rows_of(loader) == unbroken[5:]


def check_what_would_be_wrong_is_refused(_):
    accelerator, loader = new_accelerator(), Loader(examples(16), batch_size=4)
    next(iter(accelerator.prepare(loader)))
    with pytest.raises(RuntimeError, match="skip_first_batches"):
        loader.state_dict()
    with pytest.raises(ValueError, match="divide them again"):
        accelerator.prepare(Loader(examples(16), world_size=2))


if __name__ == "__main__":
    run_checks(globals(), sys.argv[1])
