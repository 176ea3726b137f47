"""Sets of training examples."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, Self, TypeAlias, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from .. import _core
from .._arrays import Floats, read_only
from .._config import resolve
from .._core import BatchConfig, TrainingExample
from .._files import StrPath
from ..batches import Batches, BatchOptions, Sampling
from . import columns as _columns
from . import files, pickles, tensors
from .formats import find_files
from .loading import Loading, OnError, Storage
from .selection import FIELDS, VECTOR_FIELDS, ColumnNames, ExtraNames, Selection, check_extra_name

Label: TypeAlias = str | int
#: An array, a list, or a column of pandas, polars or Arrow, with one entry for each row.
PerRow: TypeAlias = ArrayLike | Iterable[Any]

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


class Spread(TypedDict):
    """How a number varies over the rows that have it."""

    rows: int
    min: float
    median: float
    mean: float
    max: float


class Widths(TypedDict):
    """The lengths of a vector, on the rows that have their own."""

    rows: int
    min_width: int
    max_width: int


class Summary(TypedDict):
    """What `ExampleSet.summary` returns."""

    rows: int
    embedding_width: int
    activations: Widths | None
    attention: Widths | None
    quality: Spread | None
    reward: Spread | None
    weight: Spread | None
    routes: dict[str, int]
    rows_without_route: int
    tags: dict[str, int]
    rows_with_context: int
    extras: NotRequired[dict[str, str]]


def _as_list(labels: Label | Iterable[Label] | None) -> Any:
    return [labels] if isinstance(labels, (str, *_INTEGERS)) else labels


def _are_equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list) or isinstance(theirs, list):
        return type(ours) is type(theirs) and ours == theirs
    return np.array_equal(ours, theirs, equal_nan=True)


class ExampleSet:
    """Examples stored by column, all with embeddings of one width. A set never changes.

    Make one from `TrainingExample` objects, or with `read`, `from_arrays`, `from_arrow` or
    `from_outcomes`. `data[i]` is an example, and `data["name"]` a field or an extra, which is a
    column of your own. A slice, a list of rows or a boolean mask gives a view.

    Example:
        >>> import ferrostep as fs
        >>> x = [[0.0, 1.0], [1.0, 0.0], [1.0, 1.0]]
        >>> data = fs.ExampleSet.from_arrays(x, route=["a", "b", "a"], extras={"id": [7, 8, 9]})
        >>> data.filter(route="a")["id"].tolist()
        [7, 9]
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
        columns: ColumnNames | None = None,
        extras: ExtraNames | None = None,
        storage: Storage = "auto",
        on_error: OnError = "raise",
    ) -> Self:
        """Read .jsonl or .json (either gzipped), .parquet or .arrow files.

        Args:
            paths: Files, folders, or patterns such as `logs/*.parquet`.
            columns: The column or key of each field that is not under its own name, as in
                `{"embedding": "vector"}`. None leaves a field at its default, which for quality
                is 1.
            extras: Further columns to keep. A dict maps new names to the source's.
            storage: "memory" and "disk" keep a copy there, and "auto" chooses between them by
                size. "shared" uses an uncompressed Arrow file in place, so it must not change.
            on_error: With "skip", bad rows are left out and listed in `skipped`.

        Example:
            >>> import ferrostep as fs, pathlib
            >>> _ = pathlib.Path("a.jsonl").write_text('{"id": 7, "vector": [0.5, 1]}')
            >>> columns = {"embedding": "vector", "quality": None}
            >>> data = fs.ExampleSet.read("a.jsonl", columns=columns, extras=["id"])
            >>> data.embedding.tolist(), data["id"].tolist()
            ([[0.5, 1.0]], [7])
        """
        selection, found = Selection(columns, extras), find_files(paths)
        with Loading(storage, on_error, selection.extras) as loading:
            files.load(loading, selection, found)
            return cls._wrap(*loading.intake.finish())

    @classmethod
    def from_arrays(
        cls,
        embedding: ArrayLike,
        quality: PerRow = 1.0,
        route: PerRow | None = None,
        weight: PerRow | None = 1.0,
        *,
        reward: PerRow | None = None,
        activations: PerRow | None = None,
        attention: PerRow | None = None,
        context: PerRow | None = None,
        tags: PerRow | None = None,
        extras: Mapping[str, PerRow] | None = None,
        storage: Storage = "auto",
        on_error: OnError = "raise",
    ) -> Self:
        """From a (rows, width) array and, for each other field, one entry a row.

        One number or route stands for all rows, and None for a row that lacks an optional field.

        Args:
            extras: Your own columns by name: text, or numbers with one shape for every row.
            storage: As for `read`. "shared" uses float32 matrices and extras in place,
                `np.memmap` included, so they must not change.
            on_error: As for `read`.

        Example:
            >>> import ferrostep as fs
            >>> data = fs.ExampleSet.from_arrays([[0.0], [1.0]], route=[3, None], weight=[2, None])
            >>> data.route, data.weight.tolist()
            (['3', None], [2.0, 1.0])
        """
        given = embedding, activations, attention, quality, reward, route, context, weight, tags
        if extras is not None and not hasattr(extras, "items"):
            raise TypeError(f"extras must map names to columns, not be {type(extras).__name__}")
        own = {} if extras is None else dict(extras.items())
        for name in own:
            check_extra_name(name)
        with Loading(storage, on_error, own) as loading:
            _columns.load(loading, dict(zip(FIELDS, given, strict=True)), own)
            return cls._wrap(*loading.intake.finish())

    @classmethod
    def from_outcomes(
        cls,
        embedding: ArrayLike,
        outcomes: Mapping[str, PerRow] | Mapping[int, PerRow],
        *,
        extras: Mapping[str, PerRow] | None = None,
        storage: Storage = "auto",
    ) -> Self:
        """One example for each input and each route that was tried on it, input by input.

        Args:
            embedding: The inputs, (rows, width). They are stored once, for any number of routes.
            outcomes: Each route's reward on each input, with NaN where it was not tried.
            extras: Your own columns, with one entry for each input.
            storage: As for `from_arrays`.

        Example:
            >>> import ferrostep as fs
            >>> outcomes = {"weak": [0, float("nan")], "strong": [1, 0.5]}
            >>> data = fs.ExampleSet.from_outcomes([[0.0], [1.0]], outcomes)
            >>> data.route, data.reward.tolist()
            (['weak', 'strong', 'strong'], [0.0, 1.0, 0.5])
        """
        if not hasattr(outcomes, "items"):
            raise TypeError(
                f"outcomes must map routes to rewards, not be {type(outcomes).__name__}"
            )
        inputs = cls.from_arrays(embedding, extras=extras, storage=storage)
        rewards = [
            (route, _columns.numbers(f"outcomes[{route!r}]", values, len(inputs))[0])
            for route, values in outcomes.items()
        ]
        return cls._wrap(inputs._examples.with_outcomes(rewards))

    @classmethod
    def from_arrow(
        cls,
        table: object,
        *,
        columns: ColumnNames | None = None,
        extras: ExtraNames | None = None,
        storage: Storage = "auto",
        on_error: OnError = "raise",
    ) -> Self:
        """From an Arrow, pandas, polars, DuckDB or Hugging Face table.

        The options are as for `read`. With `storage="shared"`, float32 vectors stay in the table.

        Example:
            >>> import ferrostep as fs, pyarrow as pa
            >>> table = pa.table({"embedding": [[0.0], [1.0]], "label": [4, None]})
            >>> fs.ExampleSet.from_arrow(table, columns={"route": "label", "quality": None}).route
            ['4', None]
        """
        from . import frames

        selection = Selection(columns, extras)
        with Loading(storage, on_error, selection.extras) as loading:
            frames.load(loading, selection, table)
            return cls._wrap(*loading.intake.finish())

    @classmethod
    def concat(cls, sets: Iterable["ExampleSet"]) -> Self:
        """The sets one after another, with no vector copied. They must have the same extras."""
        parts = list(sets)
        if not all(isinstance(part, ExampleSet) for part in parts):
            raise TypeError("concat takes a list of ExampleSet")
        return cls._wrap(_core.Examples.concat([part._examples for part in parts]))

    def to_arrow(self) -> Any:
        """A `pyarrow.Table` of the nine fields and the extras, with nulls where a row lacks one."""
        from . import to_arrow

        return to_arrow.to_table(self._examples)

    def write(self, path: StrPath) -> None:
        """Replace `path`, atomically, in the format that its name gives; see `read`."""
        files.write(self._examples, path)

    @property
    def skipped(self) -> Skipped:
        """The rows that `on_error="skip"` left out when this set was read."""
        return self._skipped

    @property
    def width(self) -> int:
        """The number of values in each embedding."""
        return self._examples.width()

    @property
    def extras(self) -> tuple[str, ...]:
        """The names of your own columns."""
        return tuple(self._examples.extras())

    def _kept(self, name: str) -> Any:
        """An array is built once, so that `data.quality[i]` in a loop is not quadratic."""
        kept, examples = vars(self).setdefault("_columns", {}), self._examples
        if name not in kept:
            if name in VECTOR_FIELDS:
                column = examples.matrix(name)
            else:
                column = getattr(examples, name)() if name in FIELDS else examples.extra(name)
            if isinstance(column, list):
                return column
            kept[name] = read_only(column)
        # A view, so that nobody can reshape the kept array.
        return kept[name].view()

    @property
    def embedding(self) -> Floats:
        """Read-only, (rows, width). A copy for a view, or a set in several pieces."""
        return self["embedding"]

    @property
    def activations(self) -> Floats:
        """Each row's activations, or else its embedding. The rows must have one length."""
        return self["activations"]

    @property
    def attention(self) -> Floats:
        """Each row's attention, or else 64 values of 1/64. The rows must have one length."""
        return self["attention"]

    @property
    def quality(self) -> Floats:
        """Each row's quality."""
        return self["quality"]

    @property
    def reward(self) -> Floats:
        """Each row's reward, or else its quality."""
        return self["reward"]

    @property
    def weight(self) -> Floats:
        """Each row's weight."""
        return self["weight"]

    @property
    def route(self) -> list[str | None]:
        """Each row's route, or None."""
        return self._examples.route()

    def summary(self) -> Summary:
        """Counts, widths, routes, tags, extras, and the spread of quality, reward and weight."""
        summary: Summary = json.loads(self._examples.summary())
        return summary

    def filter(
        self,
        mask: ArrayLike | None = None,
        *,
        tags: Label | Iterable[Label] | None = None,
        route: Label | Iterable[Label] | None = None,
        context: Label | Iterable[Label] | None = None,
        min_quality: float | None = None,
        max_quality: float | None = None,
    ) -> Self:
        """A view of the rows that meet every condition given.

        A row must have all of `tags` and of `context`, and any one of `route`. The quality bounds
        are inclusive. `mask` has one bool a row.

        Example:
            >>> import ferrostep as fs
            >>> data = fs.ExampleSet.from_arrays([[0], [1], [2]], [0.2, 0.9, 1], route=[1, 1, 2])
            >>> data.filter(route=1, min_quality=0.5).embedding.tolist()
            [[1.0]]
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

        Example:
            >>> import ferrostep as fs
            >>> data = fs.ExampleSet.from_arrays([[0.0]] * 10, route=["a", "b"] * 5)
            >>> train, test = data.split(0.2, stratify=True)
            >>> len(train), sorted(test.route)
            (8, ['a', 'b'])
        """
        rest, held_out = self._examples.split(fraction, seed, stratify)
        return self._wrap(rest), self._wrap(held_out)

    def batches(
        self,
        config: BatchConfig | None = None,
        *,
        seed: int = 0,
        sampling: Sampling = "uniform",
        rank: int = 0,
        world_size: int = 1,
        **options: Unpack[BatchOptions],
    ) -> Batches:
        """Batches of this set, shuffled unless the config says otherwise.

        `sampling="weighted"` draws `len(self)` rows with replacement in proportion to weight, and
        "balanced" also gives each route an equal share. Ranks deal out the rows of each batch, so
        `batch_size` is the total over `world_size` processes.

        Example:
            >>> import ferrostep as fs
            >>> data = fs.ExampleSet.from_arrays([[0.0], [1.0], [2.0]], extras={"y": [7, 8, 9]})
            >>> [batch["y"].tolist() for batch in data.batches(batch_size=2, shuffle=False)]
            [[7, 8], [9]]
        """
        config = resolve(BatchConfig, "config", config, **options)
        return Batches(self, config, seed, sampling, rank, world_size)

    def __len__(self) -> int:
        return len(self._examples)

    @overload
    def __getitem__(self, rows: int | np.integer[Any]) -> TrainingExample: ...
    @overload
    def __getitem__(self, rows: slice | Sequence[int] | np.ndarray[Any, Any]) -> Self: ...
    @overload
    def __getitem__(
        self, rows: Literal["embedding", "activations", "attention", "quality", "reward", "weight"]
    ) -> Floats: ...
    @overload
    def __getitem__(self, rows: str) -> Any: ...
    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, _INTEGERS) and not isinstance(rows, bool):
            return self._examples.get(rows)
        if isinstance(rows, str):
            return self._examples.lists(rows) if rows in ("context", "tags") else self._kept(rows)
        if isinstance(rows, slice) and rows.step is None:
            return self._wrap(self._examples.slice(*rows.indices(len(self))[:2]))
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

    def __getitems__(self, rows: Sequence[int]) -> list[tensors.Row]:
        """What torch's `DataLoader` calls. Its batches are those of `ferrostep.torch.Loader`."""
        return tensors.rows_of(self._examples, rows)

    def __contains__(self, item: object) -> bool:
        return item in ((*FIELDS, *self.extras) if isinstance(item, str) else iter(self))

    def __iter__(self) -> Iterator[TrainingExample]:
        return map(self._examples.get, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ExampleSet):
            return NotImplemented
        return (
            len(self) == len(other)
            and self._examples.fingerprint() == other._examples.fingerprint()
            and {*self.extras} == {*other.extras}
            and all(_are_equal(self[:][name], other[:][name]) for name in self.extras)
        )

    def __repr__(self) -> str:
        extras = f", with {', '.join(self.extras)}" if self.extras else ""
        return f"<ExampleSet of {len(self):,} rows, {self.width} wide{extras}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**pickles.state_of(self._examples), "skipped": self._skipped}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._examples, self._skipped = pickles.examples_of(saved), saved["skipped"]
