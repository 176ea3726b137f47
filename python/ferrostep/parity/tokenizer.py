"""The tokenizer's training against kizzasi-tokenizer's."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from .._core import BatchConfig, TrainingConfig
from ..models import ContinuousTokenizer
from ..reference import Array
from . import recordings
from .results import Result

# The two sides add up their float32 matrix products in different orders.
TOLERANCE = 1e-4


def in_file_order(config: TrainingConfig) -> BatchConfig:
    """The batching with which `train` follows the original, which never shuffles."""
    return BatchConfig(batch_size=config.batch_size, epochs=config.num_epochs, shuffle=False)


def compare(
    model: ContinuousTokenizer,
    rows: Array,
    config: TrainingConfig,
    original: Mapping[str, Array],
    version: str,
) -> Iterator[Result]:
    """Train `model`, and set it beside the `original`'s loss, metrics, encoder and decoder."""
    history = model.train(rows, config, batching=in_file_order(config), progress=False)
    metrics = dataclasses.astuple(model.evaluate(rows))
    for name, found, scale in [
        ("loss", history.loss, original["loss"]),
        # Decibels are relative already, and may be near 0.
        ("metrics", metrics, np.maximum(np.abs(original["metrics"]), [0, 0, 1, 0])),
        ("encoder", model.encoder, np.abs(original["encoder"]).max()),
        ("decoder", model.decoder, np.abs(original["decoder"]).max()),
    ]:
        error = np.abs(np.asarray(found, np.float64).ravel() - original[name].ravel()) / scale
        where = f"worst at index {error.argmax()}"
        yield Result(f"tokenizer {name}", version, float(error.max()), TOLERANCE, where)


def against_recording() -> Iterator[Result]:
    """The recorded run, from the same starting weights."""
    about, arrays = recordings.load("tokenizer")
    model = ContinuousTokenizer.from_weights(arrays["start_encoder"], arrays["start_decoder"])
    config = TrainingConfig.from_dict(about["config"])
    return compare(model, arrays["rows"], config, arrays, about["version"])
