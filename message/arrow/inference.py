"""Infers a schema from JSON records: from all of them, so that no late field is missed.

A shape is a type in a form that can be merged and stored: a scalar's name, a list of one shape
for an array, or a dict of shapes for an object. Where records disagree the shape is "string",
and values that are not strings are read as their JSON text.
"""

import contextlib
from typing import Any, Final, TypeAlias

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from ...protocol.records import Records
from .decode_json import parse_lines

Shape: TypeAlias = "str | list[Shape] | dict[str, Shape]"

# An object with more keys is a map in all but name. It is kept as text, as is a deeper value.
FIELDS_MAX: Final = 2000
DEPTH_MAX: Final = 24
PROBE_RECORDS: Final = 128

_NUMBERS: Final = ("bigint", "decimal", "double")  # Each gives way to the next.
_SCALARS: Final[dict[str, pa.DataType]] = {
    "boolean": pa.bool_(),
    "bigint": pa.int64(),
    "decimal": pa.decimal128(38, 0),
    "double": pa.float64(),
}


def merge_shapes(shape: Shape, other: Shape) -> Shape:
    """The narrowest shape that holds both."""
    if shape == other or other == "null":
        return shape
    if shape == "null":
        return other
    if isinstance(shape, dict) and isinstance(other, dict):
        merged = shape | {k: merge_shapes(shape.get(k, "null"), v) for k, v in other.items()}
        return merged if len(merged) <= FIELDS_MAX else "string"
    if isinstance(shape, list) and isinstance(other, list):
        return [merge_shapes(shape[0], other[0])]
    if shape in _NUMBERS and other in _NUMBERS:
        return max(shape, other, key=_NUMBERS.index)
    return "string"


def arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, str):
        return _SCALARS.get(shape, pa.string())
    if isinstance(shape, list):
        return pa.list_(arrow_type(shape[0]))
    fields = [pa.field(name, arrow_type(field)) for name, field in shape.items()]
    return pa.struct(fields) if fields else pa.string()


def infer_shape(records: Records) -> Shape:
    """Malformed records are passed over: one matters only if it commits, and then reading fails."""
    with contextlib.suppress(pa.ArrowException, OverflowError):
        if not _keeps_growing(records):
            table = parse_lines(records.content, None)
            return _shape_of_array(table.to_struct_array().combine_chunks(), 0)
    shape: Shape = {}
    for line in records.content.split(b"\n"):
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            if isinstance(value := msgspec.json.decode(line), dict):
                shape = merge_shapes(shape, _shape_of_value(value, 0))
    return shape


def _keeps_growing(records: Records) -> bool:
    """Whether keys look like data. Arrow would make a column of each, and fill it with nulls."""
    if len(records.offsets) <= 2 * PROBE_RECORDS:
        return False
    heads = (records.content[: records.bounds[n * PROBE_RECORDS]] for n in (1, 2))
    few, more = (parse_lines(head, None).schema for head in heads)
    return _count_fields(pa.struct(more)) - _count_fields(pa.struct(few)) > PROBE_RECORDS // 8


def _count_fields(type: Any) -> int:
    return 1 + sum(_count_fields(type.field(index).type) for index in range(type.num_fields))


def _shape_of_array(array: Any, depth: int) -> Shape:
    if pa.types.is_null(array.type):
        return "null"
    if pa.types.is_struct(array.type) and depth < DEPTH_MAX:
        fields = zip(array.type, array.flatten(), strict=True)
        shapes = {field.name: _shape_of_array(values, depth + 1) for field, values in fields}
        return shapes if len(shapes) <= FIELDS_MAX else "string"
    if pa.types.is_list(array.type) and depth < DEPTH_MAX:
        return [_shape_of_array(array.values, depth + 1)]
    if pa.types.is_floating(array.type) and (pc.max(pc.abs(array)).as_py() or 0) >= 2**63:
        raise OverflowError("perhaps an integer that Arrow has rounded")
    return next((name for name, type in _SCALARS.items() if type == array.type), "string")


def _shape_of_value(value: object, depth: int) -> Shape:
    match value:
        case None:
            return "null"
        case bool():
            return "boolean"
        case int() if abs(value) < 10**38:
            return "bigint" if -(2**63) <= value < 2**63 else "decimal"
        case float():
            return "double"
        case dict() if depth < DEPTH_MAX and len(value) <= FIELDS_MAX:
            return {name: _shape_of_value(field, depth + 1) for name, field in value.items()}
        case list() if depth < DEPTH_MAX:
            shape: Shape = "null"
            for item in value:
                shape = merge_shapes(shape, _shape_of_value(item, depth + 1))
            return [shape]
    return "string"
