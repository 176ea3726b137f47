"""The records against the running crates, in both directions."""

import json

import numpy as np
import pytest
import record_cases
from originals_client import Refused, ask

import ferrostep as fs


def read_by_original(record_type, text):
    return ask("read", kind=record_type.__name__, text=text)


@pytest.mark.parametrize("kind", record_cases.BUILDERS)
def test_the_same_calls_give_the_same_bytes_and_we_read_theirs(kind):
    for arguments in record_cases.generate(kind, count=2000, seed=1):
        record_cases.assert_same_record(kind, arguments, ask(f"build_{kind}", **arguments))


def test_defaults_and_presets():
    record_cases.assert_same_presets(ask("presets"))


@pytest.mark.parametrize("kind", ["example", "batch_config"])
def test_the_original_reads_ours(kind):
    for arguments in record_cases.generate(kind, count=2000, seed=2):
        ours = record_cases.BUILDERS[kind](**arguments)
        assert read_by_original(type(ours), ours.to_json()) == ours.to_json()


def test_the_original_reads_our_training_config_to_its_own_precision():
    """Without serde_json's float_roundtrip feature, it misreads the last bits of some f64."""
    for arguments in record_cases.generate("training_config", count=2000, seed=2):
        ours = fs.TrainingConfig(**arguments)
        theirs = json.loads(read_by_original(fs.TrainingConfig, ours.to_json()))
        assert list(theirs) == list(ours.to_dict())
        for name, value in ours.to_dict().items():
            allowed = 2 * np.spacing(value) if isinstance(value, float) else 0
            assert abs(theirs[name] - value) <= allowed, name


def test_example_files_in_both_directions(tmp_path):
    draw = record_cases.Draw(seed=3)
    lines = []
    for arguments in record_cases.generate("example", count=500, seed=3):
        # A set needs one width for each vector.
        calls = [
            {name: [draw.signed() for _ in range(4)] if isinstance(value, list) else value}
            for call in arguments["calls"]
            for name, value in call.items()
        ]
        arguments |= {"embedding": [draw.signed() for _ in range(4)], "calls": calls}
        lines.append(ask("build_example", **arguments)["json"] + "\n")
    text = "".join(lines).encode()
    for spelling in (text, text.replace(b"e+", b"e")):
        (tmp_path / "theirs.jsonl").write_bytes(spelling)
        fs.ExampleSet.read(tmp_path / "theirs.jsonl").write(tmp_path / "ours.jsonl")
        assert (tmp_path / "ours.jsonl").read_bytes() == text


def test_both_ignore_an_unknown_key_and_fill_in_absent_options():
    text = '{"embedding":[1,2.5],"quality":1,"context":[],"weight":1,"tags":[],"id":{"a":[7]}}'
    assert fs.TrainingExample.from_json(text).to_json() == read_by_original(
        fs.TrainingExample, text
    )


@pytest.mark.parametrize(
    ("record_type", "text"),
    [
        (fs.TrainingExample, '{"embedding":[1],"quality":1}'),
        (fs.TrainingConfig, '{"beta1":0.5}'),
        (fs.BatchConfig, '{"epochs":2}'),
    ],
)
def test_only_we_read_a_partial_record(record_type, text):
    assert json.loads(text).items() <= record_type.from_json(text).to_dict().items()
    with pytest.raises(Refused, match="missing field"):
        read_by_original(record_type, text)


@pytest.mark.parametrize(
    ("record", "field", "value"),
    [
        (fs.TrainingExample([1.0], 1.0), "quality", 1.5),
        (fs.TrainingExample([1.0], 1.0), "weight", -1.0),
        (fs.TrainingExample([1.0], 1.0), "embedding", []),
        (fs.TrainingConfig(), "beta1", 1.0),
        (fs.TrainingConfig(), "learning_rate", -0.1),
        (fs.TrainingConfig(), "num_epochs", 0),
        (fs.BatchConfig(), "batch_size", 0),
    ],
)
def test_only_the_original_reads_a_senseless_value(record, field, value):
    text = json.dumps({**record.to_dict(), field: value})
    assert json.loads(read_by_original(type(record), text))[field] == value
    with pytest.raises(ValueError, match=field):
        type(record).from_json(text)
