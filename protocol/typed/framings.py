"""The framings of JSON lines and CSV whose columns have types."""

import builtins
import contextlib
import functools
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import msgspec

from ..framing_csv import Csv, is_positional, quoted_blanks
from ..framing_json import DECODE_ERRORS, JsonLines, explain
from ..model_readers import uses_pydantic
from ..records import Draft, RecordError, convert_each, without_models
from ..type_text import Columns, Type, spell
from .rows import Reader, Writer, by_halves, holds_decimals, plain_rows
from .scalars import MisfitError


class TypedJson(JsonLines):
    """With `exact`, a number that its float or double would round is malformed."""

    def __init__(self, uuid_field: str, columns: Columns, *, exact: bool = False) -> None:
        super().__init__(uuid_field)
        self.identity += f" {spell(columns)}"
        self._type = Type("struct", columns)
        decimals = holds_decimals(self._type)
        self._reader = Reader(decimals=decimals, exact=exact)
        self._decoder = msgspec.json.Decoder(
            dict[str, Any], float_hook=Decimal if decimals else None
        )

    def encode(self, messages: Sequence[object]) -> Draft:
        plain = without_models(messages)
        writer = Writer(models=plain is not messages)

        def write(some: Sequence[object]) -> list[Any]:
            rows = plain_rows(some)
            if set(map(builtins.type, rows)) - {dict}:
                rows = list(map(_parsed, rows))
                if not all(isinstance(row, dict) for row in rows):
                    raise TypeError("it is no JSON object: publish a dict, dataclass or struct")
            return writer.column(self._type, rows)

        return self._draft(by_halves(write, plain))

    def decode(self, content: bytes, type: Any = Any) -> list[Any]:
        lines = self._lines(content, type)
        rows = by_halves(self._rows, lines)
        if type is Any or type is dict:
            return rows

        def convert(indexes: range) -> list[Any]:
            return convert_each(rows[indexes.start : indexes.stop], type, str_keys=True)

        def parse(indexes: range) -> list[Any]:
            return list(map(_decoder(type).decode, lines[indexes.start : indexes.stop]))

        if uses_pydantic(type):
            return convert(range(len(rows)))
        # Parsing lets a field take a date as text, say. Only converting gives it NaN, or gives
        # a date to one that takes anything.
        first, second = (convert, parse) if _takes_anything(type) else (parse, convert)
        return _either(first, second, len(rows))

    def _rows(self, lines: list[bytes]) -> list[Any]:
        try:
            rows = list(map(self._decoder.decode, lines))
        except DECODE_ERRORS as error:
            raise ValueError(explain(lines[0], error)) from error
        except ArithmeticError:
            raise ValueError("a number in it is out of range") from None
        return self._reader.column(self._type, rows)


class TypedCsv(Csv):
    """With `exact`, a number that its float or double would round is malformed."""

    def __init__(self, columns: Columns, *, exact: bool = False) -> None:
        super().__init__(tuple(name for name, _ in columns))
        self.identity += f" {spell(columns)}"
        self._typed, self._reader = columns, Reader(exact=exact)

    def encode(self, messages: Sequence[object]) -> Draft:
        plain = without_models(messages)
        writer = Writer(models=plain is not messages)

        def texts(some: Sequence[object]) -> list[Any]:
            rows = [_parsed(each) for each in plain_rows(some)]
            return self._by_column(writer.texts, list(map(self._in_order, rows)))

        return self._draft(by_halves(texts, plain), lambda row: row)

    def decode(self, content: bytes, type: Any = Any) -> list[Any]:
        texts, bounds, stamped = self._texts(content)
        for row in texts:
            if "" in row:
                row[:] = [text or None for text in row]
        for index, place in quoted_blanks(content, bounds, stamped):
            if self._typed[place][1].name in ("string", "binary"):
                texts[index][place] = ""
        rows = by_halves(functools.partial(self._by_column, self._reader.texts), texts)
        if is_positional(type):
            rows = list(map(list, rows))
        else:
            rows = [dict(zip(self._columns, row, strict=True)) for row in rows]
        return convert_each(rows, type, strict=False)

    def _by_column(self, convert: Callable[[Type, list[Any]], Any], rows: list[Any]) -> list[Any]:
        columns = []
        for (name, type), values in zip(self._typed, zip(*rows, strict=True), strict=False):
            try:
                columns.append(convert(type, list(values)))
            except MisfitError as error:
                error.path.insert(0, name)
                raise
        return list(zip(*columns, strict=True))


def as_json(columns: Columns, rows: list[Any]) -> list[Any]:
    """Rows that were read, as what msgspec writes in the stored forms of JSON."""
    return Writer(strict=False).column(Type("struct", columns), rows)


def _parsed(row: Any) -> Any:
    """A message that is JSON text, with each of its fields still so."""
    if isinstance(row, msgspec.Raw):
        return _decoder(dict[str, msgspec.Raw] | list[msgspec.Raw]).decode(row)
    return row


def _either(
    first: Callable[[range], list[Any]], second: Callable[[range], list[Any]], count: int
) -> list[Any]:
    """Each record by the first that can read it, whatever else is in its batch."""
    with contextlib.suppress(RecordError, *DECODE_ERRORS):
        return first(range(count))
    messages = []
    for index in range(count):
        try:
            messages += first(range(index, index + 1))
        except (RecordError, *DECODE_ERRORS) as error:
            try:
                messages += second(range(index, index + 1))
            except (RecordError, *DECODE_ERRORS):
                raise RecordError(str(error), index) from error
    return messages


@functools.lru_cache(maxsize=256)
def _decoder(type: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(type)


@functools.lru_cache(maxsize=256)
def _takes_anything(type: Any) -> bool:
    """Whether `Any` is anywhere within it."""
    kinds = msgspec.inspect
    waiting: list[Any] = [kinds.type_info(type)]
    seen: dict[int, object] = {}  # A type may contain itself.
    while waiting:
        if isinstance(part := waiting.pop(), kinds.AnyType | kinds.CustomType):
            return True
        if isinstance(part, tuple):
            waiting += part
        elif isinstance(part, kinds.Type | kinds.Field) and id(part) not in seen:
            seen[id(part)] = part
            waiting += msgspec.structs.astuple(part)
    return False
