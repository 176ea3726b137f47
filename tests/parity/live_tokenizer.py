"""The tokenizer against the running kizzasi-tokenizer."""

import math
from pathlib import Path

import numpy as np
import pytest
from originals_client import ask_for_arrays, training_arguments

import ferrostep as fs
from ferrostep import reference
from ferrostep.parity import tokenizer

DIGITS = Path(__file__).parents[2] / "examples" / "digits.jsonl"


def assert_same_weights(model, original):
    assert model.encoder.tobytes() == original["encoder"].tobytes()
    assert model.decoder.tobytes() == original["decoder"].tobytes()


def train_both(folder, rows, embed_dim, config):
    model = fs.ContinuousTokenizer(rows.shape[1], embed_dim)
    model.export_kizzasi(folder / "start")
    arguments = training_arguments(folder / "start", rows, config)
    original = ask_for_arrays("train_tokenizer", **arguments, out=folder / "trained")
    assert_same_weights(fs.load(folder / "trained"), original)
    return list(tokenizer.compare(model, rows, config, original, "live"))


@pytest.mark.parametrize(
    ("count", "input_dim", "embed_dim", "fields"),
    [
        (64, 16, 4, {}),
        (5, 3, 1, {"batch_size": 1, "num_epochs": 20}),
        (20, 7, 11, {"batch_size": 1000, "learning_rate": 0.01, "num_epochs": 30}),
        (101, 33, 17, {"weight_decay": 0.3, "beta1": 0.5, "beta2": 0.9, "eps": 1e-4}),
        (700, 384, 64, {"batch_size": 256, "num_epochs": 10}),
    ],
)
def test_training_on_generated_rows(tmp_path, count, input_dim, embed_dim, fields):
    rows = np.random.default_rng(count).standard_normal((count, input_dim), np.float32)
    for result in train_both(tmp_path, rows, embed_dim, fs.TrainingConfig(**fields)):
        assert result.passed, result


def test_a_long_run_on_the_digits_without_decay(tmp_path):
    rows = fs.ExampleSet.read(DIGITS).embedding
    for result in train_both(tmp_path, rows, 16, fs.TrainingConfig(weight_decay=0)):
        assert result.passed, result


def test_a_long_run_with_the_default_decay_drifts_by_its_rounding_in_the_weights_only(tmp_path):
    """A decay of 1e-7 a step is one or two units in the last place; the sides round it apart."""
    rows, config = fs.ExampleSet.read(DIGITS).embedding, fs.TrainingConfig()
    loss, metrics, *weights = train_both(tmp_path, rows, 16, config)
    assert loss.passed, loss
    assert metrics.passed, metrics
    steps = config.num_epochs * math.ceil(len(rows) / config.batch_size)
    for result in weights:
        assert result.largest_error <= reference.default_tolerance(np.float32, steps), result


@pytest.mark.parametrize("shape", [(1, 1), (5, 9), (384, 64)])
def test_each_side_opens_the_checkpoint_of_the_other(tmp_path, shape):
    theirs = ask_for_arrays(
        "new_tokenizer", input_dim=shape[0], embed_dim=shape[1], out=tmp_path / "theirs"
    )
    assert_same_weights(fs.load(tmp_path / "theirs"), theirs)
    ours = fs.ContinuousTokenizer(*shape, seed=1)
    ours.export_kizzasi(tmp_path / "ours")
    assert_same_weights(ours, ask_for_arrays("open_tokenizer", checkpoint=tmp_path / "ours"))


def test_a_perfect_reconstruction_has_infinite_snr_and_we_open_its_checkpoint(tmp_path):
    rows = np.eye(3, dtype=np.float32)
    model = fs.ContinuousTokenizer.from_weights(rows, rows)
    model.export_kizzasi(tmp_path / "start")
    arguments = training_arguments(tmp_path / "start", rows, fs.TrainingConfig(weight_decay=0))
    original = ask_for_arrays("train_tokenizer", **arguments, out=tmp_path / "trained")
    assert model.evaluate(rows) == fs.ReconstructionMetrics(*original["metrics"])
    assert b'"snr_db":null' in (tmp_path / "trained").read_bytes()
    assert_same_weights(fs.load(tmp_path / "trained"), original)
