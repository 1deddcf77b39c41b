"""Statements by which other engines read journals' files as a table, with none of our code."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple
from urllib.parse import unquote, urlsplit

import pyarrow as pa

from ..message.arrow.schemas import merge_schemas
from ..protocol.errors import InvalidError
from ..protocol.framing import uuid_field
from ..protocol.framing_json import UUID_FIELD
from ..protocol.specs import CSV, JSON_LINES, Codec
from .options import ReadOptions
from .places import folders_of
from .plan import make_plan
from .sources import Source, list_sources

_CODECS: Final = (Codec.NONE, Codec.GZIP, Codec.ZSTANDARD)


class Table(NamedTuple):
    name: str
    location: str  # A folder's URL, or its path. It ends in a slash.
    fields: pa.Schema
    partitions: Sequence[str]
    is_csv: bool


class Dialect(NamedTuple):
    create: Callable[["Dialect", Table], Iterator[str]]
    quote: str  # Around names.
    backslashes: bool  # Whether they escape in a text.
    types: Mapping[str, str]  # By Arrow's name, where its own is another.
    array: str
    struct: str
    member: str

    def name(self, name: str) -> str:
        if self.create is _bigquery:
            return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"
        return self.quote + name.replace(self.quote, 2 * self.quote) + self.quote

    def text(self, text: str) -> str:
        if self.backslashes:
            return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"
        return "'" + text.replace("'", "''") + "'"

    def type(self, type: Any) -> str:
        if pa.types.is_list(type):
            return self.array.format(self.type(type.value_type))
        if pa.types.is_struct(type):
            members = (self.member.format(self.name(f.name), self.type(f.type)) for f in type)
            return self.struct.format(", ".join(members))
        return (_TYPES | dict(self.types))[str(type)]

    def columns(self, fields: pa.Schema, texts: Sequence[str] = ()) -> str:
        every = [*fields, *(pa.field(name, pa.string()) for name in texts)]
        return _listed([f"{self.name(field.name)} {self.type(field.type)}" for field in every])


def _listed(items: Sequence[str]) -> str:
    return "(\n  " + ",\n  ".join(items) + "\n)"


def _as_texts(table: Table) -> pa.Schema:
    """Hive's and Trino's CSV tables have no other type."""
    if table.is_csv:
        return pa.schema(dict.fromkeys(table.fields.names, pa.string()))
    return table.fields


def _hadoop(table: Table) -> str:
    return re.sub("^s3:", "s3a:", table.location)


def _spark(sql: Dialect, table: Table) -> Iterator[str]:
    name, names = sql.name(table.name), ", ".join(map(sql.name, table.partitions))
    form = "csv OPTIONS (multiLine true, escape '\"')" if table.is_csv else "json"
    yield (
        f"CREATE EXTERNAL TABLE {name} {sql.columns(table.fields, table.partitions)} USING {form}"
        + f"\nPARTITIONED BY ({names})" * bool(names)
        + f"\nLOCATION {sql.text(_hadoop(table))}"
    )
    if names:
        yield f"MSCK REPAIR TABLE {name}"


def _hive(sql: Dialect, table: Table) -> Iterator[str]:
    name = sql.name(table.name)
    serde = "OpenCSVSerde" if table.is_csv else "JsonSerDe"
    yield (
        f"CREATE EXTERNAL TABLE {name} {sql.columns(_as_texts(table))}"
        + f" PARTITIONED BY {sql.columns(pa.schema([]), table.partitions)}" * bool(table.partitions)
        + f"\nROW FORMAT SERDE 'org.apache.hadoop.hive.serde2.{serde}'"
        + f"\nLOCATION {sql.text(_hadoop(table))}"
    )
    if table.partitions:
        yield f"MSCK REPAIR TABLE {name}"


def _trino(sql: Dialect, table: Table) -> Iterator[str]:
    settings = [
        f"external_location = {sql.text(table.location)}",
        f"format = '{'CSV' if table.is_csv else 'JSON'}'",
        f"partitioned_by = ARRAY[{', '.join(map(sql.text, table.partitions))}]",
    ]
    columns = sql.columns(_as_texts(table), table.partitions)
    yield f"CREATE TABLE {sql.name(table.name)} {columns} WITH {_listed(settings)}"
    if table.partitions:
        yield f"CALL system.sync_partition_metadata(current_schema, {sql.text(table.name)}, 'FULL')"


def _bigquery(sql: Dialect, table: Table) -> Iterator[str]:
    settings = [
        "format = 'CSV', allow_quoted_newlines = true" if table.is_csv else "format = 'JSON'",
        f"uris = [{sql.text(table.location + '*')}]",
        *[f"hive_partition_uri_prefix = {sql.text(table.location)}"] * bool(table.partitions),
    ]
    partitions = f" WITH PARTITION COLUMNS {sql.columns(pa.schema([]), table.partitions)}"
    yield (
        f"CREATE EXTERNAL TABLE {sql.name(table.name)} {sql.columns(table.fields)}"
        + partitions * bool(table.partitions)
        + f" OPTIONS {_listed(settings)}"
    )


def _snowflake(sql: Dialect, table: Table) -> Iterator[str]:
    columns = []
    for number, field in enumerate(table.fields, 1):
        key, type = f"c{number}" if table.is_csv else field.name, sql.type(field.type)
        columns.append(f"{sql.name(field.name)} {type} AS (value:{sql.name(key)}::{type})")
    for name in table.partitions:
        after = f"SPLIT_PART(metadata$filename, {sql.text(f'/{name}=')}, 2)"
        columns.append(f"{sql.name(name)} VARCHAR AS SPLIT_PART({after}, '/', 1)")
    stage = "files_" + re.sub("[^A-Za-z0-9]", "_", table.name)  # Quotes differ after an @.
    names = ", ".join(map(sql.name, table.partitions))
    form = "CSV FIELD_OPTIONALLY_ENCLOSED_BY = '\"'" if table.is_csv else "JSON"
    yield f"CREATE STAGE {stage} URL = {sql.text(re.sub('^gs:', 'gcs:', table.location))}"
    yield (
        f"CREATE EXTERNAL TABLE {sql.name(table.name)} {_listed(columns)}"
        + f" PARTITION BY ({names})" * bool(names)
        + f"\nLOCATION = @{stage} AUTO_REFRESH = FALSE FILE_FORMAT = (TYPE = {form})"
    )


def _duckdb(sql: Dialect, table: Table) -> Iterator[str]:
    columns = ", ".join(f"{sql.text(f.name)}: {sql.text(sql.type(f.type))}" for f in table.fields)
    files = re.sub(r"[*?[]", r"[\g<0>]", table.location) + "*=*/" * len(table.partitions)
    arguments = [
        sql.text(files + "[0-9a-f]*-*"),
        "header = false, auto_detect = false" if table.is_csv else "format = 'newline_delimited'",
        f"hive_partitioning = {str(bool(table.partitions)).lower()}",
        f"columns = {{{columns}}}",
    ]
    reader = "read_csv" if table.is_csv else "read_json"
    yield f"CREATE VIEW {sql.name(table.name)} AS SELECT * FROM {reader}{_listed(arguments)}"


_TYPES: Final = {
    "bool": "BOOLEAN",
    "int64": "BIGINT",
    "decimal128(38, 0)": "DECIMAL(38,0)",
    "double": "DOUBLE",
    "string": "STRING",
}
_VARCHAR: Final = {"string": "VARCHAR"}
_GOOGLES: Final = {"double": "FLOAT64", "decimal128(38, 0)": "BIGNUMERIC"}
ENGINES: Final = {
    "spark": Dialect(_spark, "`", True, {}, "ARRAY<{}>", "STRUCT<{}>", "{}: {}"),
    "hive": Dialect(_hive, "`", True, {}, "ARRAY<{}>", "STRUCT<{}>", "{}: {}"),
    "trino": Dialect(_trino, '"', False, _VARCHAR, "ARRAY({})", "ROW({})", "{} {}"),
    "bigquery": Dialect(_bigquery, "`", True, _GOOGLES, "ARRAY<{}>", "STRUCT<{}>", "{} {}"),
    "snowflake": Dialect(_snowflake, '"', True, _VARCHAR, "ARRAY", "OBJECT", ""),
    "duckdb": Dialect(_duckdb, '"', False, _VARCHAR, "{}[]", "STRUCT({})", "{} {}"),
}


def lake_statements(options: ReadOptions, name: str, engine: str) -> list[str]:
    """A table for each journal, and if there are several, a view of them all."""
    sql = ENGINES[engine]
    sources = list_sources(options.address, options.selector, tail=False, skip_gaps=True)
    for source in sources:
        _check_readable(source, engine)
    shapes = make_plan(sources, infer=True).shapes
    fields = merge_schemas([source.spec for source in sources], shapes)
    tables = [
        _table(f"{name}_{number}" if len(sources) > 1 else name, source, fields)
        for number, source in enumerate(sources)
    ]
    if len({(table.fields, *table.partitions) for table in tables}) > 1:
        raise InvalidError("the journals differ in their folders or UUIDs: narrow the selector.")
    statements = [statement for table in tables for statement in sql.create(sql, table)]
    if len(tables) > 1:
        selects = "\nUNION ALL ".join(f"SELECT * FROM {sql.name(t.name)}" for t in tables)
        statements.append(f"CREATE VIEW {sql.name(name)} AS\n{selects}")
    return statements


def _check_readable(source: Source, engine: str) -> None:
    spec, fragments = source.spec, [part.fragment for part in source.parts if part.fragment]
    codecs = {spec.fragment.compression_codec, *(fragment.codec for fragment in fragments)}
    known = _CODECS[:2] if engine == "bigquery" else _CODECS
    if spec.content_type != JSON_LINES and not (spec.content_type == CSV and spec.schema):
        cause = "it is neither JSON lines nor CSV with a schema"
    elif foreign := codecs.difference(known):
        cause = f"its codec is {min(foreign).name}, and not {' or '.join(c.name for c in known)}"
    elif len({fragment.store for fragment in fragments}) > 1:
        cause = "its files are in several stores"
    elif len({_keys(each) for each in (source.postfix, *map(source.postfix_of, source.parts))}) > 1:
        cause = "its files' folders follow several templates"
    elif not fragments:
        cause = "none of its files is in the store yet, though `tidings journals flush` may help"
    else:
        return
    raise InvalidError(
        f"{engine} cannot read journal {spec.name} by itself: {cause}. "
        "`tidings pipeline table` keeps a Parquet copy that any engine reads."
    )


def _keys(postfix: str) -> tuple[str, ...]:
    return tuple(name for name, _ in folders_of(postfix))


def _table(name: str, source: Source, fields: pa.Schema) -> Table:
    spec, partitions, fragment = source.spec, _keys(source.postfix), source.parts[0].fragment
    assert fragment
    if clash := {each.lower() for each in partitions} & {each.lower() for each in fields.names}:
        raise InvalidError(
            f"the records of {spec.name} have a field {min(clash)!r}, and so do its files' "
            "folders, where it means the time of arrival. Use `tidings pipeline table` instead."
        )
    is_csv = spec.content_type == CSV
    uuid = UUID_FIELD if is_csv else uuid_field(spec)
    if uuid not in fields.names:
        fields = fields.insert(0, pa.field(uuid, pa.string()))
    store = urlsplit(fragment.store)
    root = "" if store.scheme == "file" else f"{store.scheme}://{store.netloc}"
    return Table(name, f"{root}{unquote(store.path)}{spec.name}/", fields, partitions, is_csv)
