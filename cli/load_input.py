"""Reads a CSV or JSON-lines file, however it was saved, as messages with their line numbers."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO, Final, NamedTuple

import msgspec

from ..protocol.columns import COLUMNS_MAX
from ..protocol.errors import InvalidError
from ..protocol.framing_csv import read_rows
from ..protocol.names import quote
from ..protocol.records import RECORD_BYTES_MAX
from ..protocol.yaml_tree import wide_encoding

SEPARATORS: Final = ",;\t|"

_HINT: Final = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # A first line that Excel understands.
_QUOTED: Final = re.compile(r'"[^"]*(?:"|$)')
_UNDECODED: Final = re.compile("[\udc80-\udcff]")
_FIELDS: Final = msgspec.json.Decoder(dict[str, msgspec.Raw])

Numbered = Iterator[tuple[int, dict[str, Any]]]


class Dialect(NamedTuple):
    encoding: str | None = None
    separator: str | None = None
    header: bool = True


def read_messages(
    file: BinaryIO,
    columns: tuple[str, ...],
    dialect: Dialect,
    optional: frozenset[str] = frozenset(),
) -> Numbered:
    """CSV gives texts, and JSON its values unparsed.

    `columns` are the journals', if any, and a header may lack those that are `optional`.
    """
    lines = _lines(file, dialect.encoding)
    first = next((pair for pair in lines if pair[1].strip()), None)
    if first is None:
        return iter(())
    if first[1].lstrip().startswith(("{", "[")) and not dialect.separator:
        return _from_json(chain([first], lines))
    return _from_csv(first, lines, columns, optional, dialect)


def _lines(file: BinaryIO, legacy: str | None) -> Iterator[tuple[int, str]]:
    file.seek(0)
    start = file.read(4)
    marked = "utf-8" if start.startswith(codecs.BOM_UTF8) else wide_encoding(start)
    encoding = marked or legacy or "utf-8"
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
    number = 0
    try:
        for number, line in enumerate(iter(lambda: text.readline(RECORD_BYTES_MAX), ""), 1):
            if len(line) >= RECORD_BYTES_MAX:
                raise InvalidError(f"line {number} is over {RECORD_BYTES_MAX >> 20} MiB: split it")
            if "\0" in line:
                raise InvalidError(f"line {number} has a zero byte: remove it, if this is text")
            if _UNDECODED.search(line):
                raise InvalidError(
                    f"line {number} is not {encoding} text: save the file as UTF-8, or name its "
                    "encoding, as in --encoding cp1252"
                )
            yield number, line.removeprefix("\ufeff")  # Files joined by `cat` have one each.
    except UnicodeError:
        raise InvalidError(f"past line {number} it is not {encoding}: save it as UTF-8") from None
    finally:
        if not file.closed:
            text.detach()


def _from_json(lines: Iterator[tuple[int, str]]) -> Numbered:
    for number, line in lines:
        try:
            if line.strip():
                yield number, _FIELDS.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidError(
                f"line {number}: {error}. Put one whole JSON object on each line, as `jq -c` does"
            ) from None


def _from_csv(
    first: tuple[int, str],
    rest: Iterator[tuple[int, str]],
    columns: tuple[str, ...],
    optional: frozenset[str],
    given: Dialect,
) -> Numbered:
    hint = _HINT.fullmatch(first[1])
    separator = given.separator or (hint[1] if hint else _separator(*first))
    bare = _QUOTED.sub("", first[1])
    spaced = bare.count(f"{separator} ") == bare.count(separator) > 0  # As people type it.
    rows = _rows(rest if hint else chain([first], rest), separator, spaced)
    if not given.header and not columns:
        raise InvalidError("--no-header needs journals whose schema names their columns")
    names, header = list(columns), None
    if given.header and (found := next(rows, None)):
        header = _trimmed(found[1])
        names = _names(found[0], header, columns, optional)
    for number, row in rows:
        if len(names) == 1 and row[0].startswith('{"'):
            raise InvalidError(f"line {number} is JSON, but line {first[0]} is not: remove that")
        if len(row) < len(names) or any(row[len(names) :]):
            raise InvalidError(
                f"line {number} has {len(row)} fields for {len(names)} columns: quote a field that "
                f"holds a {separator!r}, and remove any title or note"
            )
        if header and row[0].strip() == header[0] and _trimmed(row) == header:
            raise InvalidError(f"line {number} repeats the header: remove it, or split the file")
        yield number, dict(zip(names, row, strict=False))


def _trimmed(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:  # Spreadsheets pad their rows.
        cells.pop()
    return cells


def _separator(number: int, line: str) -> str:
    bare = _QUOTED.sub("", line)
    found = [separator for separator in SEPARATORS if separator in bare]
    if len(found) > 1:
        choices = " or ".join(map(repr, found))
        raise InvalidError(f"line {number} may be separated by {choices}: give --separator")
    return found[0] if found else ","


def _rows(
    lines: Iterator[tuple[int, str]], separator: str, spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    numbers: list[int] = []  # Of the lines of the row being read.

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line

    try:
        for row in read_rows(texts(), delimiter=separator, skipinitialspace=spaced):
            if any(cell.strip() for cell in row):
                yield numbers[0], row
            numbers.clear()
    except csv.Error as error:
        raise InvalidError(
            f'line {numbers[0]}: {error}. Close each quote, and write one inside a field as ""'
        ) from None


def _names(
    number: int, names: list[str], columns: tuple[str, ...], optional: frozenset[str]
) -> list[str]:
    if columns:
        folded = {column.casefold(): column for column in columns}
        names = [name if name in columns else folded.get(name.casefold(), name) for name in names]
        strangers = [name for name in names if name not in columns]
        needed = [column for column in columns if column not in optional]
        if absent := strangers or [column for column in needed if column not in names]:
            raise InvalidError(
                f"line {number}, the header, and the schema differ in {quote(absent[0])}: "
                "correct one, or give --no-header if that line is data"
            )
    if len(names) > COLUMNS_MAX or not all(names) or len(set(names)) < len(names):
        raise InvalidError(
            f"line {number} must name each column once, and at most {COLUMNS_MAX}: correct it"
        )
    return names
