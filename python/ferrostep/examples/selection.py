"""Which of a source's columns hold which fields and extras."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias, get_args

from .. import _core

Field: TypeAlias = Literal[
    "embedding",
    "activations",
    "attention",
    "quality",
    "reward",
    "route",
    "context",
    "weight",
    "tags",
]
FIELDS: tuple[Field, ...] = get_args(Field)
VECTOR_FIELDS = FIELDS[:3]
ColumnNames: TypeAlias = Mapping[Field, str | None] | Mapping[str, str | None]
ExtraNames: TypeAlias = str | Iterable[str] | Mapping[str, str]

# What a batch of tensors has beside the fields.
_BATCH_KEYS = ("index", "activations_length", "attention_length")


def _plain(name: object) -> str:
    return "".join(str(name).split()).lower()


def check_extra_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"an extra's name must be a string, not {type(name).__name__}")
    if _plain(name) in FIELDS or name in _BATCH_KEYS:
        raise ValueError(
            f"{name!r} cannot name an extra, since examples or batches have such a field; "
            f"give it another name, as in extras={{'my_{_plain(name)}': ...}}"
        )


class Selection:
    """The `columns` and `extras` of a read."""

    def __init__(self, columns: ColumnNames | None, extras: ExtraNames | None) -> None:
        if columns is not None and not isinstance(columns, Mapping):
            raise TypeError(f"columns must map fields to names, not be {type(columns).__name__}")
        # A frame's columns may be named by numbers.
        self.columns: dict[str, str | None] = {
            field: None if name is None else str(name) for field, name in (columns or {}).items()
        }
        for field in self.columns:
            if field not in FIELDS:
                raise ValueError(f"columns: {_core.unknown_field_message(str(field), [*FIELDS])}")
        if self.columns.get("embedding", "") is None:
            raise ValueError("columns: embedding has no default, so it needs a column")
        names = [extras] if isinstance(extras, str) else () if extras is None else extras
        pairs = names.items() if isinstance(names, Mapping) else ((name, name) for name in names)
        #: Each extra's column.
        self.extras = {extra: str(name) for extra, name in pairs}
        for name in self.extras:
            check_extra_name(name)
        wanted = {field: self.columns.get(field, field) for field in FIELDS}
        #: The column of each field that is read, if the source has it.
        self.fields = {field: name for field, name in wanted.items() if name is not None}
        #: The columns that the user has named, which must exist, and what each is for.
        self.named = {
            name: use for use, name in (self.columns | self.extras).items() if name is not None
        }

    def choose(self, names: list[Any]) -> list[Any]:
        """Those of a table's columns that are read."""
        for name, use in self.named.items():
            if name not in names:
                raise ValueError(f"there is no column {name!r} for {use}; the columns are {names}")
        for name in names:
            plain = _plain(name)
            is_placed = plain in self.columns or name in self.named
            if plain in FIELDS and name != plain and not is_placed:
                raise ValueError(f"unknown column {name!r}; did you mean {plain!r}?")
        for field in ("embedding", "quality"):
            if field not in self.columns and field not in names:
                hint = ", or {'quality': None} for all 1" if field == "quality" else ""
                raise ValueError(
                    f"there is no {field} column among {names}; "
                    f"name one with columns={{{field!r}: ...}}{hint}"
                )
        wanted = dict.fromkeys([*self.fields.values(), *self.extras.values()])
        if repeated := [name for name in wanted if names.count(name) > 1]:
            raise ValueError(f"there are two columns named {repeated[0]!r}")
        return [name for name in wanted if name in names]
