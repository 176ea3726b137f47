"""The `config=None, **fields` convention."""

from typing import Any, TypeVar

from ._core import BatchConfig, TrainingConfig

Config = TypeVar("Config", TrainingConfig, BatchConfig)


def resolve(kind: type[Config], name: str, config: Config | None, /, **fields: Any) -> Config:
    """`config`, or the default one, with `fields` changed."""
    if not isinstance(config, kind | None):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(config).__name__}")
    return kind(**fields) if config is None else config.replace(**fields)
