"""A journal's records as Arrow tables, whatever its format, and the schema of several journals."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from ...protocol.columns import parse_columns
from ...protocol.errors import InvalidError
from ...protocol.framing import framing_for
from ...protocol.framing_csv import Csv
from ...protocol.framing_json import UUID_FIELD
from ...protocol.records import Offsets, RecordError, Records
from ...protocol.sequencer import Batch
from ...protocol.specs import AVRO, CSV, JSON_LINES, PROTOBUF, JournalSpec
from .decode_csv import position_name, read_texts, shape_of_texts
from .decode_json import CAUSE_CHARS_MAX, JsonTables
from .decode_typed import record_column
from .inference import FIELDS_MAX, Shape, arrow_type, infer_shape, merge_shapes

# One row for each record. Raises RecordError if any is malformed.
Read: TypeAlias = Callable[[bytes], pa.Table]

FORMATS: Final = (JSON_LINES, CSV, PROTOBUF, AVRO)

_HAS_ZONE: Final = r":\d\d(\.\d+)?(Z|[-+]\d\d(:?\d\d)?)$"


def check_format(spec: JournalSpec) -> None:
    if spec.content_type not in FORMATS:
        raise InvalidError(
            f"journal {spec.name} has content-type {spec.content_type!r}, and Spark reads only "
            f"{', '.join(FORMATS)}. Narrow the selector, or have a consumer copy its messages to "
            "a journal in one of those."
        )


def reader_for(spec: JournalSpec, schema: pa.Schema, null: str) -> Read:
    """A field that `schema` lacks is left out, and one that the records lack is null."""
    if spec.content_type == JSON_LINES:
        return JsonTables(schema).read
    if spec.content_type == CSV:
        names = _csv_names(spec)
        if not names and not any(re.fullmatch(r"_c\d+", name) for name in schema.names):
            names = _by_position(schema.names)  # As Spark's own reader does.

        def read_csv(content: bytes) -> pa.Table:
            texts = _read_texts(spec, null, content)
            return _conform(
                texts.rename_columns([names.get(x, x) for x in texts.column_names]),
                texts.num_rows,
                schema,
            )

        return read_csv
    record = record_column(spec)

    def read_typed(content: bytes) -> pa.Table:
        messages = framing_for(spec).decode(content)
        try:
            rows: Any = pa.array(list(map(record.convert, messages)), record.type)
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise RecordError(f"Spark has no form for one of its values: {error}") from error
        return _conform(pa.Table.from_struct_array(rows), len(rows), schema)

    return read_typed


def sift(read: Read, content: bytes, bounds: Offsets) -> Iterator[pa.Table | RecordError]:
    """In order, a table for each stretch of sound records and an error for each other one."""
    try:
        yield read(content[bounds[0] : bounds[-1]])
    except RecordError as error:
        if len(bounds) <= 2:
            yield error
        else:
            half = len(bounds) // 2
            yield from sift(read, content, bounds[: half + 1])
            yield from sift(read, content, bounds[half:])


def shape_of(spec: JournalSpec, records: Records | Batch, null: str) -> Shape:
    """Malformed records are passed over: one matters only if it commits."""
    if spec.content_type == JSON_LINES:
        return infer_shape(records)
    shape: Shape = {}
    if spec.content_type == CSV and len(records.offsets):
        read = functools.partial(_read_texts, spec, null)
        for table in sift(read, records.content, records.bounds):
            if isinstance(table, pa.Table):
                shapes: Shape = {name: shape_of_texts(table[name]) for name in table.column_names}
                shape = merge_shapes(shape, shapes)
    return shape


def merge_schemas(
    specs: Sequence[JournalSpec], shapes: Mapping[str, Shape], unknown: pa.DataType | None = None
) -> pa.Schema:
    """The fields of all the journals. `shapes` has what `shape_of` found in each."""
    inferred: Shape = {}
    declared = []
    for spec in specs:
        shape = shapes.get(spec.name, {})
        if spec.content_type in (PROTOBUF, AVRO):
            declared.append(pa.schema(record_column(spec).type))
        elif (names := _csv_names(spec)) and isinstance(shape, dict):
            shape = {name: shape.get(position, "null") for position, name in names.items()}
        inferred = merge_shapes(inferred, shape)
    if not isinstance(inferred, dict):
        raise InvalidError(
            f"the records have more than {FIELDS_MAX} different fields. "
            "Give a schema with those that you need."
        )
    fields = {name: arrow_type(x, unknown) for name, x in inferred.items() if name != UUID_FIELD}
    try:
        return pa.unify_schemas([*declared, pa.schema(fields)], promote_options="permissive")
    except pa.ArrowException as error:
        raise InvalidError(
            f"the journals disagree on a field's type ({error}). Give a schema, or narrow the "
            "selector."
        ) from error


def _csv_names(spec: JournalSpec) -> dict[str, str]:
    columns = parse_columns(spec.schema) if spec.content_type == CSV and spec.schema else ()
    return _by_position(columns)


def _by_position(columns: Sequence[str]) -> dict[str, str]:
    return {position_name(index): name for index, name in enumerate(columns)}


def _read_texts(spec: JournalSpec, null: str, content: bytes) -> pa.Table:
    framing = framing_for(spec)
    assert isinstance(framing, Csv)
    return read_texts(framing, content, len(_csv_names(spec)), null)


def _conform(table: pa.Table, count: int, schema: pa.Schema) -> pa.Table:
    columns = []
    for field in schema:
        if field.name not in table.column_names:
            columns.append(pa.nulls(count, field.type))
            continue
        column = table[field.name]
        try:
            columns.append(_cast(column, field.type))
        except pa.ArrowInvalid as error:
            value = repr(column[0].as_py())[:CAUSE_CHARS_MAX]  # `sift` narrows it to one record.
            raise RecordError(
                f"field {field.name!r} holds {value}, which cannot be read as {field.type}"
            ) from error
        except pa.ArrowException as error:
            raise InvalidError(
                f"field {field.name!r} has type {column.type}, and cannot be read as "
                f"{field.type}. Declare it as it is, and convert it in the query."
            ) from error
    return pa.Table.from_arrays(columns, schema=schema)


def _cast(column: Any, type: Any) -> Any:
    if pa.types.is_string(column.type) and pa.types.is_timestamp(type) and type.tz:
        # As in JSON, a time with no offset is in UTC. Arrow takes either kind, but not both.
        zoned, null = pc.match_substring_regex(column, _HAS_ZONE), pa.scalar(None, pa.string())
        plain = pc.if_else(zoned, null, column).cast(pa.timestamp(type.unit)).cast(type)
        return pc.coalesce(pc.if_else(zoned, column, null).cast(type), plain)
    return column.cast(type)
