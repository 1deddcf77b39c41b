"""Keeps an apply from taking away the means to read what a journal already holds."""

import json
from typing import Any

from msgspec.structs import replace

from .columns import parse_columns
from .errors import InvalidError
from .names import quote
from .specs import AVRO, CSV, PROTOBUF, JournalSpec, validate_spec


def carry_schema(before: JournalSpec, after: JournalSpec) -> JournalSpec:
    """`after`, with what it left out of the earlier schema. gazctl leaves out all of it."""
    if not before.schema:
        return after
    fault = ""
    if after.content_type != before.content_type:
        fault = f"its content-type is {before.content_type}"
    elif after.schema in ("", before.schema):
        after = replace(after, schema=before.schema)
    elif after.content_type == CSV:
        fault = _moved_column(parse_columns(before.schema), parse_columns(after.schema))
    elif after.content_type == AVRO:
        after = replace(after, schema=_with_versions(before.schema, after.schema))
    elif after.content_type == PROTOBUF:
        from .schema_protobuf import changed_field  # Few specs need this library.

        fault = changed_field(before.schema, after.schema)
    if fault:
        raise InvalidError(
            f"journal {before.name}: {fault}, and its records would be misread otherwise: keep "
            "that, or use another journal. If it holds none, delete it and create it again"
        )
    validate_spec(after)
    return after


def _moved_column(old: tuple[str, ...], new: tuple[str, ...]) -> str:
    if len(old) != len(new):
        return f"it has {len(old)} columns"
    for place, name in enumerate(old):
        if name in new and new[place] != name:
            return f"its column {place + 1} is {quote(name)}"
    return ""


def _with_versions(old: str, new: str) -> str:
    from .schema_avro import parse_versions

    listed = {version.stamped_lead for version in parse_versions(new)}
    earlier = zip(_as_list(old), parse_versions(old), strict=True)
    missing = [schema for schema, version in earlier if version.stamped_lead not in listed]
    return json.dumps([*_as_list(new), *missing], separators=(",", ":")) if missing else new


def _as_list(schema: str) -> list[Any]:
    given = json.loads(schema)
    return given if isinstance(given, list) else [given]
