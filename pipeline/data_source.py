"""`spark.read.format("tidings")`: journals as a DataFrame of their committed messages."""

import os
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import ClassVar, Final, NamedTuple

import pyarrow as pa
from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from ..cluster.discovery import find_address
from ..protocol.errors import InvalidError
from ..protocol.framing_json import UUID_FIELD
from ..protocol.records import RecordError
from ..protocol.sequencer import Batch
from .arrow_json import JsonTables
from .plan import Task, group_tasks, make_plan, read_task
from .shapes import FIELDS_MAX, arrow_type
from .sources import list_sources

# Columns that say where a record lies, and are not read from it.
POSITION_FIELDS: Final[dict[str, pa.DataType]] = {"_journal": pa.string(), "_offset": pa.int64()}

_SWITCHES: Final = {"tail": True, "skipGaps": False, "positions": False}


class Options(NamedTuple):
    selector: str
    address: str
    tail: bool
    skip_gaps: bool
    positions: bool


def parse_options(given: Mapping[str, str]) -> Options:
    options = {name.lower(): value for name, value in given.items()}
    selector, address = options.pop("selector", None), options.pop("address", "")
    switches = []
    for name, default in _SWITCHES.items():
        value = options.pop(name.lower(), str(default))
        if value.lower() not in ("true", "false"):
            raise InvalidError(f"option {name} must be true or false, not {value!r}.")
        switches.append(value.lower() == "true")
    if options:
        known = ", ".join(["selector", "address", *_SWITCHES])
        raise InvalidError(f"option {min(options)!r} is unknown. The options are {known}.")
    if selector is None:
        raise InvalidError('say which journals to read, as in .option("selector", "topic=clicks").')
    return Options(selector, address, *switches)


class Journals(DataSource):
    """The journals as they are at `load()`, so that every action sees the same messages."""

    address: ClassVar[str] = ""  # For reads that name none.

    @classmethod
    def name(cls) -> str:
        return "tidings"

    def __init__(self, options: MutableMapping[str, str]) -> None:
        super().__init__(options)
        self._options = chosen = parse_options(options)
        address = find_address(chosen.address or self.address or None)
        self._sources = list_sources(
            address, chosen.selector, tail=chosen.tail, skip_gaps=chosen.skip_gaps
        )
        self._tasks: list[Task] | None = None

    def schema(self) -> StructType:
        self._tasks, shape = make_plan(self._sources, infer=True)
        selector = self._options.selector
        if not isinstance(shape, dict):
            raise InvalidError(
                f"the records of {selector!r} have more than {FIELDS_MAX} different fields. "
                "Give a schema with those that you need."
            )
        shape.pop(UUID_FIELD, None)
        if clash := POSITION_FIELDS.keys() & shape.keys():
            raise InvalidError(
                f"records of {selector!r} have a field {min(clash)}, which is the name of a "
                "position column. Give a schema without it."
            )
        if not shape:
            self._explain_no_fields()
        fields = {name: arrow_type(field) for name, field in shape.items()}
        if self._options.positions:
            fields |= POSITION_FIELDS
        return from_arrow_schema(pa.schema(fields))

    def _explain_no_fields(self) -> None:
        """Raise for a malformed record, if that is why. No records at all make an empty table."""
        tables = JsonTables(pa.schema({UUID_FIELD: pa.string()}))
        for task in self._tasks or ():
            for batch in read_task(task):
                if batch.count:
                    _read_batch(tables, batch)

    def reader(self, schema: StructType) -> "_Reader":
        tasks = make_plan(self._sources, infer=False).tasks if self._tasks is None else self._tasks
        # Spark calls this on a fresh copy, which it then sends along with every task.
        self._sources, self._tasks = [], None
        return _Reader(to_arrow_schema(schema, timezone="UTC"), tasks)


class _Reader(DataSourceReader):
    def __init__(self, schema: pa.Schema, tasks: list[Task]) -> None:
        self._schema = schema
        self._tasks = tasks
        for field in schema:
            if POSITION_FIELDS.get(field.name, field.type) != field.type:
                raise InvalidError("declare position columns as _journal string, _offset bigint.")
        own = [field for field in schema if field.name not in POSITION_FIELDS]
        # Arrow needs a column to count rows by.
        self._tables = JsonTables(pa.schema(own or [pa.field(UUID_FIELD, pa.string())]))

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_tasks": []}  # An executor gets its own in its partition.

    def partitions(self) -> Sequence[InputPartition]:
        groups = group_tasks(self._tasks, os.cpu_count() or 1)
        return [InputPartition(group) for group in groups or [[]]]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        for task in partition.value:
            for batch in read_task(task):
                if batch.count:
                    yield from self._to_arrow(batch)

    def _to_arrow(self, batch: Batch) -> list[pa.RecordBatch]:
        table = _read_batch(self._tables, batch)
        if not self._schema.names:
            return table.select([]).to_batches()
        if "_journal" in self._schema.names:
            table = table.append_column("_journal", pa.repeat(batch.journal, batch.count))
        if "_offset" in self._schema.names:
            table = table.append_column("_offset", pa.array(batch.offsets))
        return table.select(self._schema.names).cast(self._schema).to_batches()


def _read_batch(tables: JsonTables, batch: Batch) -> pa.Table:
    try:
        return tables.read(batch.content)
    except RecordError as error:
        where = f"journal {batch.journal} at offset {batch.offset_of(error.index)}"
        raise InvalidError(f"{where}: {error}") from None
