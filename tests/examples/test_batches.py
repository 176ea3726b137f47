import copy
import json
import pickle

import numpy as np
import pytest
import torch

import ferrostep as fs

from support import clustered, normal, python, varied_examples

SAMPLINGS = ["uniform", "weighted", "balanced"]
DATA = clustered(23, weight=np.arange(23))


def indices(batches):
    return [batch.index.tolist() for batch in batches]


def drawn(batches, epochs=1):
    return np.concatenate([batch.index for _ in range(epochs) for batch in batches])


@pytest.mark.parametrize(
    ("rows", "width", "size"), [(50, 3, 7), (5000, 384, 32), (5000, 100, 3000), (9, 2, 2**64 - 1)]
)
def test_an_epoch_holds_each_row_once_and_kept_batches_stay(rows, width, size):
    data = clustered(
        rows, width, quality=np.linspace(0, 1, rows), weight=np.arange(rows), reward=normal(rows)
    )[::-1]
    batches = data.batches(batch_size=size)
    kept = [(batch.index, batch.embedding, batch) for batch in batches]
    list(batches)
    assert len(kept) == len(batches) and sorted(drawn(batch for *_, batch in kept)) == list(
        range(rows)
    )
    index = drawn(batch for *_, batch in kept)
    assert (np.concatenate([embedding for _, embedding, _ in kept]) == data.embedding[index]).all()
    for field in ("quality", "reward", "weight", "route", "activations"):
        assert (
            np.concatenate([getattr(batch, field) for *_, batch in kept])
            == np.array(getattr(data, field))[index]
        ).all()


def test_order_and_the_last_batch():
    assert indices(DATA[:5].batches(batch_size=2, shuffle=False)) == [[0, 1], [2, 3], [4]]
    assert indices(
        DATA[:5].batches(fs.BatchConfig(drop_last=True, shuffle=False), batch_size=2)
    ) == [[0, 1], [2, 3]]


def test_epochs_and_seeds_differ_and_repeat():
    first, again, other = (DATA.batches(seed=seed) for seed in (0, 0, 1))
    orders = [indices(first), indices(first)]
    assert orders == [indices(again), indices(again)]
    assert orders[0] != orders[1] != indices(other)


def test_leaving_an_epoch_early_moves_on_to_the_next():
    left, finished = DATA.batches(batch_size=4), DATA.batches(batch_size=4)
    next(iter(left))
    list(finished)
    assert indices(left) == indices(finished)


def test_shuffles_are_uniform():
    batches = DATA[:3].batches()
    _, counts = np.unique(drawn(batches, 6000).reshape(-1, 3), axis=0, return_counts=True)
    assert counts == pytest.approx([1000] * 6, abs=100)


def test_weighted_sampling():
    batches = clustered(4, weight=[0, 5, 2, 0]).batches(sampling="weighted")
    counts = np.bincount(drawn(batches, 3500), minlength=4)
    assert counts[[0, 3]].tolist() == [0, 0] and counts[1] == pytest.approx(10_000, rel=0.02)
    assert next(iter(batches)).weight.tolist() == [1] * 4


def test_weighted_sampling_reaches_past_2_to_the_24_rows():
    weight = np.zeros(2**24 + 2, np.float32)
    weight[-1] = 1
    data = fs.ExampleSet.from_arrays(weight[:, None], weight=weight)
    assert set(next(iter(data.batches(sampling="weighted"))).index) == {2**24 + 1}


def test_balanced_sampling():
    data = clustered(100, route=["A"] * 20 + ["B"] * 80, weight=[0] + [1] * 19 + [9] * 80)
    rows = drawn(data.batches(sampling="balanced"), 100)
    assert (rows < 20).mean() == pytest.approx(0.5, abs=0.02) and 0 not in rows


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (clustered(weight=0), {"sampling": "weighted"}, "weight is 0"),
        (clustered(route=None), {"sampling": "balanced"}, "route"),
        (DATA, {"sampling": "random"}, "uniform"),
        (DATA, {"rank": 2, "world_size": 2}, "rank"),
        (DATA, {"seed": -1}, "seed"),
        (DATA[:0], {}, "no examples"),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(ValueError, match=message):
        data.batches(**options)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("size", [1, 4, 32])
def test_ranks_deal_out_each_batch(sampling, size):
    data = DATA[:10]
    whole = indices(data.batches(batch_size=size, sampling=sampling))
    ranks = [
        indices(data.batches(batch_size=size, sampling=sampling, rank=rank, world_size=3))
        for rank in range(3)
    ]
    assert [sum(map(len, batches)) for batches in ranks] == [4, 3, 3]
    assert [sorted(a + b + c) for a, b, c in zip(*ranks, strict=True)] == list(map(sorted, whole))


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("taken", range(7))
def test_resuming_at_every_cut(sampling, taken):
    batches, restored = (DATA.batches(batch_size=5, sampling=sampling) for _ in range(2))
    list(batches)
    epoch = iter(batches)
    for _ in range(taken):
        next(epoch, None)
    restored.load_state_dict(json.loads(json.dumps(batches.state_dict())))
    copies = [restored, pickle.loads(pickle.dumps(batches)), copy.deepcopy(batches)]
    expected = [indices(epoch if taken <= 5 else batches), indices(batches)]
    assert all([indices(other), indices(other)] == expected for other in copies)


def test_resuming_in_a_new_process(tmp_path):
    DATA.write(tmp_path / "data.jsonl")
    batches = DATA.batches(batch_size=5, sampling="weighted")
    epoch = iter(batches)
    next(epoch)
    code = """
        import json, sys, ferrostep as fs
        batches = fs.ExampleSet.read(sys.argv[1]).batches(batch_size=5, sampling="weighted")
        batches.load_state_dict(json.loads(sys.argv[2]))
        print([[batch.index.tolist() for batch in batches] for _ in range(2)])
    """
    printed = python(code, tmp_path / "data.jsonl", json.dumps(batches.state_dict()))
    assert printed == str([indices(epoch), indices(batches)])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA[::-1], {}, "data"),
        (DATA, {"seed": 1}, "seed was 0 and is now 1"),
        (DATA, {"batch_size": 3}, "batch_size"),
    ],
)
def test_another_position_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        data.batches(**options).load_state_dict(DATA.batches().state_dict())


def test_fallbacks_and_ragged_columns():
    examples = varied_examples(6)
    (batch,) = fs.ExampleSet(examples).batches(shuffle=False)
    with pytest.raises(ValueError, match="attention differs in length"):
        _ = batch.attention
    for each in (batch, pickle.loads(pickle.dumps(batch))):
        padded, lengths = each.padded("attention")
        assert [row[:length].tolist() for row, length in zip(padded, lengths, strict=True)] == [
            e.get_attention() for e in examples
        ]
        assert not padded[1, 1:].any() and each.route == [e.route for e in examples]
        assert each.reward.tolist() == [e.get_reward() for e in examples]


@pytest.mark.filterwarnings("error")
def test_batches_go_to_torch_without_a_copy():
    batch = next(iter(DATA.batches()))
    for convert in (torch.from_numpy, torch.from_dlpack):
        assert convert(batch.embedding).data_ptr() == batch.embedding.ctypes.data
    torch.from_numpy(batch.embedding).zero_()
    assert DATA.embedding.all()


def test_a_batch_is_changed_in_place_and_never_replaced():
    data = fs.ExampleSet.from_arrays(np.ones((4, 3), np.float32))
    batch = next(iter(data.batches()))
    batch.embedding *= 2
    batch.weight /= 4
    batch.activations[0] = 7
    for each in batch, pickle.loads(pickle.dumps(batch)):
        assert (each.embedding == 2).all() and (each.weight == 0.25).all()
        assert each.activations[:, 0].tolist() == [7, 1, 1, 1] and each.route == [None] * 4
    assert (data.embedding == 1).all() and (data.activations == 1).all()
    for other in batch.embedding[:2], batch.embedding.copy():
        with pytest.raises(AttributeError, match="in place"):
            batch.embedding = other


@pytest.mark.parametrize("width", [1535, 1536, 1541, 9001])
def test_wide_rows_arrive_whole(width):
    x = normal(23, width)
    attention = [row[: width - (at == 9)] for at, row in enumerate(x)]
    for batch in fs.ExampleSet.from_arrays(x, attention=attention).batches(batch_size=10):
        expected = x[batch.index]
        assert (batch.embedding == expected).all()
        expected[batch.index == 9, -1] = 0
        assert (batch.padded("attention")[0] == expected).all()
