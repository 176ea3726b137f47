"""Sets of training examples."""

import functools
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, overload

import numpy as np

from .. import _core
from .._arrays import Floats, read_only
from .._config import resolve
from .._core import BatchConfig, TrainingExample
from .._files import StrPath
from ..batches import Batches
from . import columns as _columns
from . import formats

_PICKLE_VERSION = 1
_INTEGERS = (int, np.integer)


@dataclass(frozen=True)
class Skipped:
    """What `on_error="skip"` left out: how many rows, and where and why for the first 1,000."""

    count: int = 0
    reasons: tuple[str, ...] = ()

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        return iter(self.reasons)


def _as_list(names: str | Iterable[str] | None) -> Any:
    return [names] if isinstance(names, str) else names


def _kept(build: Callable[["ExampleSet"], Floats]) -> Callable[["ExampleSet"], Floats]:
    """Build a column once, so that `data.quality[i]` in a loop is not quadratic."""

    @functools.wraps(build)
    def get(data: "ExampleSet") -> Floats:
        key = f"_{build.__name__}"
        if key not in vars(data):
            vars(data)[key] = build(data)
        # A view, so that nobody can reshape the kept array.
        column: Floats = vars(data)[key].view()
        return column

    return get


class ExampleSet:
    """Examples stored by column, all with embeddings of one width. Immutable.

    Make one from `TrainingExample` objects, or with `read`, `from_arrays` or `from_arrow`.
    `data[i]` is an example; a slice, a list of rows or a boolean mask gives a view.
    """

    def __init__(self, examples: Iterable[TrainingExample]) -> None:
        self._examples = _core.Examples(examples)
        self._skipped = Skipped()

    @classmethod
    def _wrap(cls, examples: _core.Examples, count: int = 0, reasons: Sequence[str] = ()) -> Self:
        data = cls.__new__(cls)
        data._examples, data._skipped = examples, Skipped(count, tuple(reasons))
        if count:
            shown = "; ".join(reasons[:3]) + ("; the rest are in .skipped" if count > 3 else "")
            warnings.warn(f"skipped {count} bad example(s): {shown}", stacklevel=3)
        return data

    @classmethod
    def read(
        cls,
        paths: StrPath | Iterable[StrPath],
        *,
        columns: Mapping[str, str | None] | None = None,
        on_error: str = "raise",
    ) -> Self:
        """Read .jsonl or .json (either gzipped), .parquet or .arrow files, or folders of them.

        An Arrow file is mapped, not loaded, so it may be larger than memory. `columns` is as for
        `from_arrow`. With `on_error="skip"`, bad rows are left out and listed in `skipped`.
        """
        return cls._wrap(*formats.read(formats.find_files(paths), columns, on_error))

    @classmethod
    def from_arrays(
        cls,
        embedding: Any,
        quality: Any = 1.0,
        route: Any = None,
        weight: Any = 1.0,
        *,
        reward: Any = None,
        activations: Any = None,
        attention: Any = None,
        context: Any = None,
        tags: Any = None,
    ) -> Self:
        """From a (rows, width) array and, for each other field, one entry a row.

        One number or route stands for all rows, and None for a row that lacks an optional field.
        float32 matrices, `np.memmap` included, are used in place: do not change them afterwards.
        """
        matrix = _columns.matrix("embedding", embedding)
        rows = len(matrix)
        if rows == 0:
            raise ValueError("there are no examples: embedding has no rows")
        flat = {
            "embedding": [matrix],
            "activations": [_columns.optional_vectors("activations", activations, rows)],
            "attention": [_columns.optional_vectors("attention", attention, rows)],
            "quality": _columns.scalars("quality", quality, rows),
            "reward": _columns.rewards(reward, rows),
            "weight": _columns.scalars("weight", weight, rows),
            "route": _columns.routes(route, rows),
            "context": _columns.string_lists("context", context, rows),
            "tags": _columns.string_lists("tags", tags, rows),
        }
        return cls._wrap(*_core.Examples.from_columns(flat, "raise"))

    @classmethod
    def from_outcomes(cls, embedding: Any, outcomes: Mapping[Any, Any]) -> Self:
        """One example for each input and each route that was tried on it, input by input.

        `outcomes` maps each route to one reward for each row of `embedding`, with NaN where the
        route was not tried. The embeddings are stored once, however many routes there are.
        """
        matrix = _columns.matrix("embedding", embedding)
        parts, tried = [], []
        for route, values in outcomes.items():
            rewards = _columns.scalars(f"outcomes[{route!r}]", values, len(matrix))
            tried.append(~np.isnan(rewards))
            reward = np.where(tried[-1], rewards, 0)
            parts.append(cls.from_arrays(matrix, route=str(route), reward=reward))
        rows, routes = np.nonzero(np.transpose(tried).reshape(len(matrix), -1))
        if not len(rows):
            raise ValueError("there are no examples: no route has an outcome")
        return cls.concat(parts)[routes * len(matrix) + rows]

    @classmethod
    def from_arrow(
        cls, table: Any, *, columns: Mapping[str, str | None] | None = None, on_error: str = "raise"
    ) -> Self:
        """From an Arrow, pandas, polars or Hugging Face table. float32 vectors are not copied.

        `columns` maps fields to the table's names, as in `{"embedding": "vector"}`. None leaves a
        field at its default, which for quality is 1.
        """
        from . import arrow

        flat = arrow.to_columns(arrow.as_table(table), columns)
        return cls._wrap(*_core.Examples.from_columns(flat, on_error))

    @classmethod
    def concat(cls, sets: Iterable["ExampleSet"]) -> Self:
        """The sets one after another, with no vector copied."""
        parts = list(sets)
        if not all(isinstance(part, ExampleSet) for part in parts):
            raise TypeError("concat takes a list of ExampleSet")
        return cls._wrap(_core.Examples.concat([part._examples for part in parts]))

    def to_arrow(self) -> Any:
        """A `pyarrow.Table` with all nine fields, and nulls where a row lacks one."""
        from . import arrow

        return arrow.to_table(self._examples.to_columns())

    def write(self, path: StrPath) -> None:
        """Replace `path`, atomically, in the format that its name gives; see `read`."""
        formats.write(self._examples, path)

    @property
    def skipped(self) -> Skipped:
        """The rows that `on_error="skip"` left out when this set was read."""
        return self._skipped

    @property
    def width(self) -> int:
        """The number of values in each embedding."""
        return self._examples.width()

    @property
    @_kept
    def embedding(self) -> Floats:
        """Read-only, (rows, width). A copy for a view, or a set in several pieces."""
        return read_only(self._examples.matrix("embedding"))

    @property
    @_kept
    def activations(self) -> Floats:
        """Each row's activations, or else its embedding. The rows must have one length."""
        return read_only(self._examples.matrix("activations"))

    @property
    @_kept
    def attention(self) -> Floats:
        """Each row's attention, or else 64 values of 1/64. The rows must have one length."""
        return read_only(self._examples.matrix("attention"))

    @property
    @_kept
    def quality(self) -> Floats:
        """Each row's quality."""
        return read_only(self._examples.quality())

    @property
    @_kept
    def reward(self) -> Floats:
        """Each row's reward, or else its quality."""
        return read_only(self._examples.reward())

    @property
    @_kept
    def weight(self) -> Floats:
        """Each row's weight."""
        return read_only(self._examples.weight())

    @property
    def route(self) -> list[str | None]:
        """Each row's route, or None."""
        return self._examples.route()

    def summary(self) -> dict[str, Any]:
        """Row counts, widths, routes, tags, and the spread of quality, reward and weight."""
        summary: dict[str, Any] = json.loads(self._examples.summary())
        return summary

    def filter(
        self,
        mask: Any = None,
        *,
        tags: str | Iterable[str] | None = None,
        route: str | Iterable[str] | None = None,
        context: str | Iterable[str] | None = None,
        min_quality: float | None = None,
        max_quality: float | None = None,
    ) -> Self:
        """A view of the rows that meet every condition given.

        A row must have all of `tags` and of `context`, and any one of `route`. The quality bounds
        are inclusive. `mask` has one bool a row.
        """
        if mask is not None:
            mask = np.asarray(mask)
            if mask.dtype != bool or mask.ndim != 1:
                raise TypeError(
                    f"mask must hold one bool for each row, not {mask.dtype} of shape {mask.shape}"
                )
            mask = mask.view(np.uint8) != 0
        labels = [_as_list(() if names is None else names) for names in (tags, context)]
        return self._wrap(
            self._examples.filter([*labels, _as_list(route)], [min_quality, max_quality], mask)
        )

    def split(self, fraction: float, seed: int = 0, *, stratify: bool = False) -> tuple[Self, Self]:
        """Two views: the rest, and a random `fraction` of the rows. Both keep their order.

        With `stratify`, each route is split in that proportion.
        """
        rest, held_out = self._examples.split(fraction, seed, stratify)
        return self._wrap(rest), self._wrap(held_out)

    def batches(
        self,
        config: BatchConfig | None = None,
        *,
        seed: int = 0,
        sampling: str = "uniform",
        rank: int = 0,
        world_size: int = 1,
        **batch_config_fields: Any,
    ) -> Batches:
        """Batches of this set, shuffled unless the config says otherwise.

        `sampling="weighted"` draws `len(self)` rows with replacement in proportion to weight, and
        "balanced" also gives each route an equal share. Ranks deal out the rows of each batch, so
        `batch_size` is the total over `world_size` processes.
        """
        config = resolve(BatchConfig, "config", config, **batch_config_fields)
        return Batches(self, config, seed, sampling, rank, world_size)

    def __len__(self) -> int:
        return len(self._examples)

    @overload
    def __getitem__(self, rows: int | np.integer[Any]) -> TrainingExample: ...
    @overload
    def __getitem__(self, rows: slice | Sequence[int] | np.ndarray[Any, Any]) -> Self: ...
    def __getitem__(self, rows: Any) -> TrainingExample | Self:
        if isinstance(rows, _INTEGERS) and not isinstance(rows, bool):
            return self._examples.get(rows)
        chosen = (
            np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        )
        if chosen.dtype == bool and chosen.ndim:
            return self.filter(chosen)
        if chosen.ndim == 0 and chosen.dtype.kind in "iu":
            return self._examples.get(int(chosen))
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
            raise TypeError(
                "rows must be an integer, a slice, a list of integers or a boolean mask"
            )
        if chosen.dtype == np.uint64:
            # The cast would wrap the largest values round to rows counted from the end.
            chosen = np.minimum(chosen, np.uint64(2**63 - 1))
        return self._wrap(self._examples.take(np.array(chosen, np.int64)))

    def __iter__(self) -> Iterator[TrainingExample]:
        return map(self._examples.get, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ExampleSet):
            return NotImplemented
        return (
            len(self) == len(other)
            and self._examples.fingerprint() == other._examples.fingerprint()
        )

    def __repr__(self) -> str:
        return f"<ExampleSet of {len(self):,} rows, {self.width} wide>"

    def __getstate__(self) -> dict[str, Any]:
        columns = self._examples.to_columns() if len(self) else None
        return {
            "version": _PICKLE_VERSION,
            "columns": columns,
            "width": self.width,
            "skipped": self._skipped,
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        if saved["version"] != _PICKLE_VERSION:
            raise ValueError(
                f"this ExampleSet was pickled by a newer ferrostep (version {saved['version']})"
            )
        columns, self._skipped = saved["columns"], saved["skipped"]
        self._examples = (
            _core.Examples.from_columns(columns, "raise")[0]
            if columns
            else _core.Examples.empty(saved["width"])
        )
