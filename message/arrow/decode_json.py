"""JSON lines as Arrow tables. Arrow parses them; Python steps in only for a batch it refuses."""

import io
import re
from typing import Any, Final

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json

from ...protocol.errors import InvalidError
from ...protocol.framing_json import DECODE_ERRORS, explain
from ...protocol.records import Offsets, RecordError

CAUSE_CHARS_MAX: Final = 300  # Arrow quotes the value, which may be huge.

_OBJECT: Final = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ARRAY: Final = msgspec.json.Decoder(list[msgspec.Raw])
_BELOW_MICROSECONDS: Final = re.compile(rb"(?<=\.\d{6})\d+")
_SCALAR_TESTS: Final = (
    pa.types.is_boolean,
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_string,
    pa.types.is_timestamp,
)


def begin_with_braces(content: bytes, starts: Offsets) -> bool:
    """Arrow does not go by lines. It takes `null` for a row, or crashes on it."""
    return bool((np.frombuffer(content, np.uint8)[starts] == ord("{")).all())


def parse_lines(content: bytes, schema: pa.Schema | None) -> pa.Table:
    """Arrow's own reading, with the types that it infers if there is no schema."""
    options = pyarrow.json.ParseOptions(
        explicit_schema=schema, unexpected_field_behavior="infer" if schema is None else "ignore"
    )
    # One block, since a record cannot be longer than a block.
    whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    return pyarrow.json.read_json(io.BytesIO(content), whole, options)


class JsonTables:
    """Reads records into one schema. A field that it lacks is left out, and a missing one is null.

    A string column takes any other value as its JSON text.
    """

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        self._parsed = pa.schema([field.with_type(_parsed_type(field)) for field in schema])
        self._record = pa.struct(self._parsed)
        self._has_decimals = "decimal" in str(self._record)

    def read(self, content: bytes) -> pa.Table:
        """One row for each line. Raises RecordError if any is malformed; `sift` finds which."""
        array = np.frombuffer(content, np.uint8)
        ends = np.flatnonzero(array == ord("\n"))
        # Arrow does not go by lines: it takes `null` for a row, and two objects for two.
        if content.startswith(b"{") and (array[ends[:-1] + 1] == ord("{")).all():
            try:
                if (table := self._parse(content)).num_rows == len(ends):
                    return table
            except pa.ArrowInvalid:
                pass
        lines = list(map(self._rewrite, content.split(b"\n")[:-1]))
        try:
            return self._parse(b"\n".join(lines))
        except pa.ArrowInvalid as error:
            cause = self._explain(lines[0], error) if len(lines) == 1 else "a record is malformed"
            raise RecordError(cause) from error

    def _parse(self, content: bytes) -> pa.Table:
        table = parse_lines(content, self._parsed)
        if self._has_decimals:  # Arrow's parser lets too many digits through.
            table.validate(full=True)
        return table if self._parsed == self._schema else table.cast(self._schema)

    def _rewrite(self, line: bytes) -> bytes:
        try:
            line.decode()
            return msgspec.json.encode(_fit_fields(_OBJECT.decode(line), self._record))
        except DECODE_ERRORS as error:
            raise RecordError(explain(line, error)) from error

    def _explain(self, line: bytes, error: pa.ArrowInvalid) -> str:
        for field in self._schema:
            alone = JsonTables(pa.schema([field]))
            try:
                alone._parse(line)
            except pa.ArrowInvalid:
                value = bytes(_OBJECT.decode(line).get(field.name, b"nothing")).decode()
                return (
                    f"field {field.name!r} holds {value[:CAUSE_CHARS_MAX]}, which cannot be read "
                    f"as {field.type}. As a string, the column would take any value"
                )
        return str(error)[:CAUSE_CHARS_MAX]


def _parsed_type(field: Any) -> pa.DataType:
    """The type for Arrow to parse a field as, which can be cast to the field's own."""
    type: pa.DataType = field.type
    if pa.types.is_struct(type):
        return pa.struct([child.with_type(_parsed_type(child)) for child in field.type])
    if pa.types.is_list(type):
        item = field.type.value_field
        return pa.list_(item.with_type(_parsed_type(item.with_name(field.name))))
    if pa.types.is_date(type):
        return pa.string()
    if any(test(type) for test in _SCALAR_TESTS):
        return type
    raise InvalidError(
        f"field {field.name!r} has type {type}, which is not read from JSON directly. Declare it "
        "a string, which gives its JSON text, and convert that with from_json or unbase64."
    )


def _fit_fields(fields: dict[str, msgspec.Raw], type: Any) -> dict[str, object]:
    return {
        name: _fit(value, type.field(index).type)
        for name, value in fields.items()
        if (index := type.get_field_index(name)) >= 0
    }


def _fit(value: msgspec.Raw, type: Any) -> object:
    """The value as Arrow can read it into `type`, if that loses nothing but nanoseconds."""
    text = bytes(value)
    if pa.types.is_string(type) and not text.startswith((b'"', b"null")):
        return text.decode()
    if pa.types.is_struct(type) and text.startswith(b"{"):
        return _fit_fields(_OBJECT.decode(text), type)
    if pa.types.is_list(type) and text.startswith(b"["):
        item_type = type.value_type
        return [_fit(item, item_type) for item in _ARRAY.decode(text)]
    if text.removeprefix(b"-").isdigit():  # Arrow refuses an integer of more than 64 bits.
        if pa.types.is_decimal(type):
            return text.decode()
        if pa.types.is_floating(type):
            return msgspec.Raw(text + b".0")
    if pa.types.is_timestamp(type) and text.startswith(b'"'):
        return msgspec.Raw(_BELOW_MICROSECONDS.sub(b"", text))
    return value
