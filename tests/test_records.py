import copy
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ferrostep as fs

from support import varied_examples

RECORDS = [fs.TrainingConfig(beta1=0.5), fs.BatchConfig.single_pass(), *varied_examples(6)]


def test_json_is_serdes():
    assert fs.TrainingConfig().to_json() == (
        '{"learning_rate":0.001,"weight_decay":0.0001,"beta1":0.9,"beta2":0.999,"eps":1e-8,'
        '"num_epochs":100,"batch_size":32}'
    )
    assert fs.TrainingExample([0.1, 2], 0.9).with_route("small").with_tag("en").to_json() == (
        '{"embedding":[0.1,2.0],"activations":null,"attention":null,"quality":0.9,"reward":null,'
        '"route":"small","context":[],"weight":1.0,"tags":["en"]}'
    )
    assert json.loads(fs.BatchConfig.single_pass().to_json())["batch_size"] == 2**64 - 1


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: type(record).__name__)
def test_round_trips(record):
    kind = type(record)
    copies = [
        kind.from_json(record.to_json()),
        kind.from_json(b"\xef\xbb\xbf" + record.to_json().encode()),
        kind.from_json(record.to_json().encode("utf-16")),
        kind.from_dict(record.to_dict()),
        pickle.loads(pickle.dumps(record)),
        copy.deepcopy(record),
        eval(repr(record), vars(fs)),
    ]
    assert all(other == record and hash(other) == hash(record) for other in copies)


def test_records_are_immutable():
    config, example = fs.TrainingConfig(), fs.TrainingExample([1], 1)
    with pytest.raises(AttributeError):
        config.learning_rate = 1
    assert config.replace(eps=1.0).eps == 1 and config.eps == 1e-8
    assert example.with_context("a").with_context("b").context == ["a", "b"]
    assert example.context == []


def test_fallbacks():
    example = fs.TrainingExample([1, 2], 0.5)
    assert (example.get_activations(), example.get_reward()) == ([1, 2], 0.5)
    assert example.get_attention() == [1 / 64] * 64
    full = example.with_activations([3]).with_attention([4]).with_reward(-5)
    assert (full.get_activations(), full.get_attention(), full.get_reward()) == ([3], [4], -5)


def test_f64_survives_exactly():
    config = fs.TrainingConfig(learning_rate=1.5777777777770001)
    assert fs.TrainingConfig.from_json(config.to_json()).learning_rate == 1.5777777777770001


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1))
def test_any_f32_survives_exactly(values):
    read = fs.TrainingExample.from_json(fs.TrainingExample(values, 1).to_json())
    assert np.float32(read.embedding).tobytes() == np.float32(values).tobytes()


def test_f32_is_not_rounded_through_f64():
    just_above_halfway = '{"embedding":[1.00000005960464477539062500001],"quality":1}'
    assert fs.TrainingExample.from_json(just_above_halfway).embedding == [1 + 2**-23]


def test_partial_records():
    assert fs.BatchConfig.from_json('{"epochs": 3.0, "batch_size": 1e3}') == fs.BatchConfig(
        epochs=3, batch_size=1000
    )
    assert fs.TrainingConfig.from_json('{"eps": 1}') == fs.TrainingConfig(eps=1)
    assert fs.TrainingExample.from_json(
        '{"id":7,"quality":1,"embedding":[1]}'
    ) == fs.TrainingExample([1], 1)
    complete = {**fs.TrainingConfig().to_dict(), "from_a_newer_crate": 1}
    assert fs.TrainingConfig.from_json(json.dumps(complete)) == fs.TrainingConfig()


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (fs.TrainingConfig, {"lr": 1}, 'did you mean "learning_rate"'),
        (fs.TrainingConfig, {"Batch_Size": 1}, 'did you mean "batch_size"'),
        (fs.TrainingConfig, {"beta1": 1}, "beta1"),
        (fs.TrainingConfig, {"eps": -1}, "eps"),
        (fs.TrainingConfig, {"learning_rate": float("nan")}, "learning_rate"),
        (fs.TrainingConfig, {"batch_size": 0}, "batch_size"),
        (fs.TrainingConfig, {"num_epochs": -1}, "num_epochs"),
        (fs.BatchConfig, {"batch_size": 2**64}, "batch_size"),
        (fs.BatchConfig, {"num_epochs": 2}, 'did you mean "epochs"'),
        (fs.TrainingExample, {"embedding": [1], "quality": 1.5}, "quality"),
        (fs.TrainingExample, {"embedding": [1]}, "quality"),
        (fs.TrainingExample, {"embedding": [], "quality": 1}, "embedding"),
        (fs.TrainingExample, {"embedding": [1e39], "quality": 1}, "embedding"),
        (fs.TrainingExample, {"embedding": [1], "quality": 1, "weight": -1}, "weight"),
        (fs.TrainingExample, {"embedding": [1], "quality": 1, "reward": float("inf")}, "reward"),
        (fs.TrainingExample, {"embedding": [1], "quality": 1, " Route": "a"}, 'mean "route"'),
    ],
)
def test_nonsense_is_refused(kind, fields, message):
    with pytest.raises(ValueError, match=message):
        kind.from_dict(fields)
    with pytest.raises(ValueError, match=message):
        kind.from_json(json.dumps(fields))


@pytest.mark.parametrize(
    "text", ["", "[]", "[0.1]", "null", "{} {}", '{"eps":1,"eps":2}', "[" * 9999]
)
def test_other_json_is_refused(text):
    with pytest.raises(ValueError):
        fs.TrainingConfig.from_json(text)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fs.TrainingConfig(batch_size=1.5), "batch_size"),
        (lambda: fs.TrainingConfig(learning_rate="0.1"), "learning_rate"),
        (lambda: fs.TrainingConfig(num_epochs=True), "num_epochs"),
        (lambda: fs.TrainingConfig(lr=0.1), "learning_rate"),
        (lambda: fs.BatchConfig(shuffle="no"), "shuffle"),
        (lambda: fs.TrainingExample("12", 1), "embedding"),
        (lambda: fs.TrainingExample([1], 1, tags="en"), "tags"),
        (lambda: fs.TrainingExample([1], 1).with_route([3]), "route"),
    ],
)
def test_wrong_types_are_refused(make, message):
    with pytest.raises(TypeError, match=message):
        make()


def test_an_example_spells_its_labels_as_every_other_way_in_does():
    example = fs.TrainingExample([1], 1, route=3, tags=[4, "en"], weight=None)
    assert (example.route, example.tags, example.weight) == ("3", ["4", "en"], 1)
    assert example.with_route(2.0).route == "2"


class Interrupted:
    def __iter__(self):
        raise KeyboardInterrupt

    __float__ = __iter__


@pytest.mark.parametrize(
    "use",
    [
        fs.ExampleSet,
        lambda value: fs.TrainingExample([1], 1, tags=value),
        lambda value: fs.TrainingConfig(learning_rate=value),
    ],
)
def test_an_interrupt_while_reading_an_argument_is_not_made_a_type_error(use):
    with pytest.raises(KeyboardInterrupt):
        use(Interrupted())


def test_an_interrupt_while_asking_for_a_length_is_not_lost():
    class Examples(list):
        __len__ = Interrupted.__iter__

    with pytest.raises(KeyboardInterrupt):
        fs.ExampleSet(Examples([fs.TrainingExample([1], 1)]))
