import copy
import gc
import itertools
import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, random_split

import ferrostep as fs
from ferrostep.torch.loader import Loader

from support import clustered, normal, python, varied_examples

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
    plain, told = (Loader(DATA, batch_size=5, seed=0) for _ in range(2))
    orders = [rows_of(plain) for _ in range(3)]
    for epoch in 2, 2, 0:
        told.set_epoch(epoch)
        assert rows_of(told) == orders[epoch]


@pytest.mark.parametrize("sampling", ["uniform", "weighted"])
def test_with_no_seed_the_order_follows_torchs(sampling):
    def two_new_loaders(seed):
        early = Loader(DATA, sampling=sampling)
        torch.manual_seed(seed)
        return str(rows_of(early)), str(rows_of(Loader(DATA, sampling=sampling)))

    runs = [two_new_loaders(seed) for seed in range(5)]
    assert len({*itertools.chain(*runs)}) == 10 and two_new_loaders(3) == runs[3]
    own = [Loader(DATA, generator=torch.Generator().manual_seed(seed)) for seed in (1, 1, 2)]
    assert rows_of(own[0]) == rows_of(own[1]) != rows_of(own[2])


def test_only_drawing_a_seed_moves_torchs_generator():
    position, before = Loader(DATA).state_dict(), torch.get_rng_state()
    resumed = Loader(DATA)
    resumed.load_state_dict(position)
    for loader in resumed, Loader(DATA, seed=1), Loader(DATA, shuffle=False):
        list(loader), loader.state_dict()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_position_brings_its_seed_unless_one_was_given():
    first, resumed = Loader(DATA, batch_size=5), Loader(DATA, batch_size=5)
    epoch = iter(first)
    next(epoch)
    position = json.loads(json.dumps(first.state_dict()))
    resumed.load_state_dict(position)
    with pytest.raises(ValueError, match="drop_last was true and is now false"):
        resumed.load_state_dict({**position, "seed": 1, "drop_last": True})
    copies, expected = [copy.deepcopy(first), resumed], [rows_of(epoch), rows_of(first)]
    assert all([rows_of(other), rows_of(other)] == expected for other in copies)
    with pytest.raises(ValueError, match=r"seed was \d+ and is now 7"):
        Loader(DATA, batch_size=5, seed=7).load_state_dict(position)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version was 2"),
        ({"seed": -1}, "seed was -1"),
        ({"batch": 2}, "past the end"),
        ({"epoch": -1}, "saved epoch"),
        ({"batch": None}, "saved batch"),
    ],
)
def test_a_damaged_position_is_refused(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Loader(DATA).load_state_dict({**Loader(DATA).state_dict(), **change})


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_loaders_and_positions_go_on(version):
    """Each was saved after a whole epoch and one more batch."""
    sample = Path(__file__).parent / "samples" / version / "loader.pickle"
    pickled, position = pickle.loads(sample.read_bytes())
    restored = Loader(pickled.dataset, batch_size=2, rank=1, world_size=2)
    restored.load_state_dict(position)
    for loader in pickled, restored:
        seen = [batch["y"].tolist() for _ in range(2) for batch in loader]
        assert seen == [[4, 0], [3], [8, 4], [9, 6], [2]]


@pytest.mark.parametrize("source", ["Loader(data, batch_size=32)", "data.batches(batch_size=32)"])
def test_a_kept_embedding_holds_only_its_own_batch(source):
    code = f"""
        import numpy as np, psutil, ferrostep as fs
        from ferrostep.torch import Loader
        data = fs.ExampleSet.from_arrays(np.ones((20_000, 384), np.float32))
        batches, process = {source}, psutil.Process()
        sum(1 for _ in batches)
        before = process.memory_info().rss
        kept = [b["embedding"] for _ in range(10) for at, b in enumerate(batches) if at % 16 == 0]
        print((process.memory_info().rss - before) / sum(each.nbytes for each in kept))
    """
    assert float(python(code)) < 1.5


@pytest.mark.parametrize("sampling", ["uniform", "weighted"])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("place", [{}, {"rank": 2, "world_size": 3}])
def test_torchs_own_path_through_its_samplers_gives_the_same_batches(sampling, drop_last, place):
    options = {"batch_size": 4, "seed": 1, "sampling": sampling, "drop_last": drop_last, **place}
    fast, lender = (Loader(DATA, keys=["weight", "index"], **options) for _ in range(2))
    slow = DataLoader(DATA, batch_sampler=lender.batch_sampler, collate_fn=lender.collate_fn)
    assert isinstance(fast, DataLoader) and len(slow) == len(fast)
    torch.testing.assert_close([*slow, *slow], [*fast, *fast], rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="position is unknown"):
        lender.state_dict()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    "options", [{"num_workers": 2}, {"collate_fn": torch.utils.data.default_collate}]
)
def test_a_data_loaders_options_keep_the_order_and_the_position(options):
    plain, other = Loader(DATA, batch_size=5, seed=1), Loader(DATA, batch_size=5, seed=1, **options)
    for loader in plain, other:
        check(next(iter(loader)))
        loader.load_state_dict(loader.state_dict())
    assert other.state_dict() == plain.state_dict()
    assert [rows_of(other), rows_of(other)] == [rows_of(plain), rows_of(plain)]


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": [5, 3, 3, 22, 0], "batch_size": 2},
        {"sampler": range(9), "batch_size": 2, "drop_last": True},
        {"batch_sampler": [[1], [4, 2, 0]]},
    ],
)
def test_a_given_sampler_chooses_the_rows(options):
    loader, plain = Loader(DATA, **options), DataLoader(DATA, **options)
    assert (len(loader), rows_of(loader)) == (len(plain), rows_of(plain))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [0], "sampling": "weighted"}, "both choose the rows"),
        ({"batch_sampler": [[0]], "sampling": "wieghted"}, "weighted"),
        ({"sampler": [0], "shuffle": True}, "mutually exclusive"),
        ({"batch_sampler": [[0]], "batch_size": 3}, "mutually exclusive"),
        ({"seed": -1}, "seed"),
        ({"bacth_size": 3}, "bacth_size"),
    ],
)
def test_options_that_cannot_hold_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Loader(DATA, **options)


@pytest.mark.parametrize("seed", [None, 3])
def test_a_distributed_sampler_orders_the_rows_unless_a_seed_was_given(seed):
    def new(sampler_seed=0):
        sampler = DistributedSampler(DATA, 2, 1, seed=sampler_seed)
        return Loader(DATA, batch_size=4, seed=seed, sampler=sampler)

    loader, resumed = new(), new(sampler_seed=9)
    expected = Loader(DATA, batch_size=4, seed=seed, rank=1, world_size=2)
    if seed is None:
        expected = DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 2, 1))
    for epoch in 2, 0, 5:
        loader.sampler.set_epoch(epoch), expected.sampler.set_epoch(epoch)
        assert rows_of(loader) == (rows := rows_of(expected))
    loader.set_epoch(5)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert rows_of(resumed) == rows[1:]


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"sampling": "balanced"}])
def test_a_position_in_our_order_goes_on_under_a_distributed_sampler(options):
    saved = Loader(DATA, batch_size=4, seed=0, rank=1, world_size=2, **options)
    epoch = iter(saved)
    next(epoch)
    sampler = DistributedSampler(DATA, 2, 1, seed=42)
    resumed = Loader(DATA, batch_size=4, sampler=sampler, **options)
    resumed.load_state_dict(saved.state_dict())
    assert [rows_of(resumed), rows_of(resumed)] == [rows_of(epoch), rows_of(saved)]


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
