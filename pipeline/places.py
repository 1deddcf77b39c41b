"""Columns that say where a record lies: its journal's labels, its file's folders, its position."""

import datetime
import re
from collections.abc import Iterable, Sequence
from typing import Any, Final

import pyarrow as pa

from ..message.arrow.decode_typed import TIMESTAMP
from ..protocol.errors import InvalidError
from ..protocol.specs import JournalSpec
from .options import ReadOptions
from .sources import Part, Source

JOURNAL, OFFSET, PUBLISHED = "_journal", "_offset", "_published"
POSITIONS: Final[dict[str, pa.DataType]] = {
    JOURNAL: pa.string(),
    OFFSET: pa.int64(),
    PUBLISHED: TIMESTAMP,
}

_FORMAT_LABELS: Final = ("content-type", "uuid-field")


class Places:
    """The label and folder columns of some journals. A label gives way to a record's own field."""

    def __init__(self, sources: Sequence[Source], options: ReadOptions) -> None:
        self._prefix = options.column_prefix
        self.labels: dict[str, pa.DataType] = {}
        found: dict[str, set[str]] = {}
        for source in sources:
            for name, values in self._labels(source.spec).items():
                if len(values) > 1:
                    self.labels[name] = pa.list_(pa.string())
                self.labels.setdefault(name, pa.string())
            for postfix in {source.postfix, *map(source.postfix_of, source.parts)}:
                for name, value in self._folders(postfix).items():
                    found.setdefault(name, set()).add(value)
        self.folders = {name: _folder_type(values) for name, values in sorted(found.items())}
        self.labels = _without(self.labels, self.folders)

    @property
    def types(self) -> dict[str, pa.DataType]:
        return self.labels | self.folders

    def yield_to(self, fields: Iterable[str]) -> None:
        """Take note of the records' own fields. Spark tells no names apart by case."""
        own = {name.lower() for name in fields}
        self.labels = _without(self.labels, own)
        if clash := [name for name in self.folders if name.lower() in own]:
            raise InvalidError(
                f"the records have a field {clash[0]!r}, and so do their files' folders, where it "
                'means the time of arrival. Set the option columnPrefix, say to "_", to have both.'
            )

    def values(self, source: Source, part: Part, schema: pa.Schema) -> dict[str, Any]:
        """What the schema's columns hold for all records that begin in the part."""
        labels = self._labels(source.spec)
        given: dict[str, object] = {JOURNAL: source.spec.name}
        for name, type in self.labels.items():
            values = labels.get(name)
            given[name] = values if pa.types.is_list(type) or not values else values[0]
        folders = self._folders(source.postfix_of(part))
        given |= {name: folders.get(name) for name in self.folders}
        return {
            field.name: _scalar(given[field.name], field) for field in schema if field.name in given
        }

    def _labels(self, spec: JournalSpec) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, value in spec.labels:
            if name not in _FORMAT_LABELS:
                found.setdefault(self._prefix + name, []).append(value)
        return found

    def _folders(self, postfix: str) -> dict[str, str]:
        return {self._prefix + name: value for name, value in folders_of(postfix)}


def folders_of(postfix: str) -> tuple[tuple[str, str], ...]:
    levels = (level.partition("=") for level in postfix.split("/"))
    return tuple((name, value) for name, equals, value in levels if name and equals)


def _without(types: dict[str, pa.DataType], names: Iterable[str]) -> dict[str, pa.DataType]:
    taken = {name.lower() for name in names}
    return {name: type for name, type in types.items() if name.lower() not in taken}


def _folder_type(values: set[str]) -> pa.DataType:
    """As Spark's own readers type a partition column."""
    if all(re.fullmatch(r"[0-9]{1,9}", value) for value in values):
        return pa.int32()
    try:
        is_date = all(datetime.date.fromisoformat(each).isoformat() == each for each in values)
    except ValueError:
        is_date = False
    return pa.date32() if is_date else pa.string()


def _scalar(value: Any, field: Any) -> Any:
    try:
        return pa.array([value]).cast(field.type)[0]
    except pa.ArrowException as error:
        raise InvalidError(
            f"column {field.name!r} is a label or a folder, whose value {value!r} cannot be read "
            f"as {field.type}. Declare it a string."
        ) from error
