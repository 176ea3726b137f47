"""A set's rows as torch's tensors. torch is loaded only when they are asked for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .. import _core


def default_keys(examples: _core.Examples) -> list[str]:
    """The keys of a batch. The embedding is first, since Lightning takes the size from that."""
    keys = ["embedding", "quality", "reward", "weight", "index"]
    for field in ("activations", "attention"):
        if examples.stores(field):
            keys += [field, f"{field}_length"]
    return [*keys, *examples.extras(), *(["route"] if examples.has_routes() else [])]


class Row(Mapping[str, Any]):
    """One row, for a `DataLoader`. It holds no values, so that a batch is gathered all at once.

    A `collate_fn` of your own can read a batch's keys from it, or an example's attributes.
    """

    __slots__ = ("_examples", "_tensors", "_values", "index")

    def __init__(self, examples: _core.Examples, tensors: _core.Tensors, index: int) -> None:
        self._examples, self._tensors, self.index = examples, tensors, index
        self._values: dict[str, Any] | None = None

    def _loaded(self) -> dict[str, Any]:
        if self._values is None:
            self._values = {key: it[0] for key, it in self._tensors.of([self.index]).items()}
        return self._values

    def __getitem__(self, key: str) -> Any:
        return self._loaded()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded())

    def __len__(self) -> int:
        return len(self._loaded())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._examples.get(self.index), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._loaded(),)


def _collate(rows: Sequence[Row], *, collate_fn_map: Any = None) -> dict[str, Any]:
    return rows[0]._tensors.of([row.index for row in rows])


def rows_of(examples: _core.Examples, indices: Sequence[int]) -> list[Row]:
    import torch
    from torch.utils.data._utils.collate import default_collate_fn_map

    # This table is torch's documented way to teach `default_collate` a type.
    default_collate_fn_map[Row] = _collate
    tensors = _core.Tensors(examples, default_keys(examples), torch.Tensor, None)
    return [Row(examples, tensors, index) for index in indices]
