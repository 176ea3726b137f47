import copy
import gc
import itertools
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, random_split

import ferrostep as fs
from ferrostep.torch.loader import Loader

from support import clustered, normal, varied_examples

ROWS = np.arange(23)
EXTRAS = {"y": ROWS, "text": [None if row % 2 else str(row) for row in ROWS]}
DATA = clustered(23, weight=ROWS + 1, reward=-ROWS, extras=EXTRAS)


def rows_of(batches):
    return [batch["index"].tolist() for batch in batches]


def check(batch, data=DATA):
    rows = batch["index"].numpy()
    assert type(batch) is dict
    for key in batch.keys() - {"index"}:
        if isinstance(batch[key], list):
            assert batch[key] == data[rows][key]
        else:
            np.testing.assert_array_equal(batch[key].numpy(), data[key][rows], strict=True)


@pytest.mark.parametrize("sampling", ["uniform", "weighted", "balanced"])
def test_the_order_is_that_of_batches(sampling):
    options = {"batch_size": 5, "seed": 3, "sampling": sampling}
    loader, batches = Loader(DATA, **options), DATA.batches(**options)
    assert len(loader) == 5 and all(rows_of(loader) == rows_of(batches) for _ in range(3))
    assert loader.state_dict() == batches.state_dict()


@pytest.mark.parametrize("size", [1, 32, 1000])
def test_kept_batches_stay_and_are_the_callers_own(size):
    data = clustered(2500, 384, extras={"y": np.arange(2500), "v": normal(2500, 2, 70)})[::-1]
    loader = Loader(data, batch_size=size)
    kept = list(loader)
    for batch in loader:
        batch["embedding"].zero_(), batch["y"].zero_()
    del loader
    gc.collect()
    assert list(kept[0]) == ["embedding", "quality", "reward", "weight", "index", "y", "v", "route"]
    for batch in kept[:: 1 + len(kept) // 50]:
        check(batch, data)


@pytest.mark.parametrize(
    "dtype",
    ["bool", "uint8", "int16", "uint64", "float16", "complex64", ml_dtypes.bfloat16],
    ids=str,
)
def test_extras_keep_their_type(dtype):
    data = fs.ExampleSet.from_arrays([[0], [1]], extras={"y": np.array([0, 1], dtype)})
    (batch,) = Loader(data, shuffle=False)
    assert batch["y"].dtype == getattr(torch, np.dtype(dtype).name) and batch["y"].tolist() == [
        0,
        1,
    ]


def test_keys_and_vectors_of_any_length():
    examples = varied_examples(6)
    (batch,) = Loader(fs.ExampleSet(examples), shuffle=False)
    rows = zip(batch["attention"], batch["attention_length"], strict=True)
    assert [row[:length].tolist() for row, length in rows] == [e.get_attention() for e in examples]
    (batch,) = Loader(fs.ExampleSet(examples), shuffle=False, keys=["tags"])
    assert batch == {"tags": [example.tags for example in examples]}
    with pytest.raises(ValueError, match='did you mean "text"'):
        Loader(DATA, keys=["txet"])
    with pytest.raises(ValueError, match="needs a rank"):
        Loader(DATA, world_size=2)


@pytest.mark.parametrize("rows", [1, 2, 7, 12, 13, 23])
@pytest.mark.parametrize("size", [1, 2, 4, 32])
@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_get_equal_batches(rows, size, drop_last):
    data, options = DATA[:rows], {"drop_last": drop_last, "batch_size": size}
    loaders = [Loader(data, rank=rank, world_size=3, **options) for rank in range(3)]
    whole = rows_of(data.batches(drop_last=drop_last, batch_size=3 * size))
    assert [len(loader) for loader in loaders] == [len(whole)] * 3
    for expected, *parts in zip(whole, *map(rows_of, loaders), strict=True):
        assert [len(part) for part in parts] == [-(-len(expected) // 3)] * 3
        joined = list(itertools.chain(*parts))
        assert sorted(joined[: len(expected)]) == sorted(expected)


@pytest.mark.parametrize("step", range(10))
@pytest.mark.parametrize("counting", ["none", "saved epoch", "from the step"])
def test_a_resumed_run_sees_the_remaining_batches(step, counting):
    def new():
        return Loader(DATA, batch_size=4, rank=1, world_size=2)

    first, resumed, unbroken = new(), new(), new()
    for _ in itertools.islice(itertools.chain(first, first, first), step):
        pass
    state = json.loads(json.dumps(first.state_dict()))
    resumed.load_state_dict(state)
    expected = rows_of(itertools.chain(unbroken, unbroken, unbroken))[step:]
    for loader in pickle.loads(pickle.dumps(resumed)), copy.deepcopy(resumed), resumed:
        seen = []
        for epoch in range(step // 3 if counting == "from the step" else state["epoch"], 3):
            if counting != "none":
                loader.sampler.set_epoch(epoch)
            seen += rows_of(loader)
        assert seen == expected


def test_set_epoch_chooses_the_order():
    plain, told = Loader(DATA, batch_size=5), Loader(DATA, batch_size=5)
    orders = [rows_of(plain) for _ in range(3)]
    for epoch in 2, 2, 0:
        told.set_epoch(epoch)
        assert rows_of(told) == orders[epoch]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 5, "shuffle": True}, {"batch_size": 5, "num_workers": 2}]
)
def test_a_plain_data_loader_gives_each_row_once(options):
    batches = list(DataLoader(DATA, **options))
    assert sorted(itertools.chain(*rows_of(batches))) == ROWS.tolist()
    for batch in batches:
        check(batch)


def test_a_plain_data_loader_with_subsets_and_a_collate_fn():
    part, _ = random_split(DATA, [5, 18])
    assert rows_of(DataLoader(part, batch_size=5)) == [part.indices]
    own = DataLoader(DATA, 23, collate_fn=lambda rows: [(int(r["y"]), r.route) for r in rows])
    assert list(own) == [list(enumerate(DATA.route))]
