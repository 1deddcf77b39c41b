"""How a CSV file separates, quotes and escapes its fields, and how to tell from its start."""

import functools
import itertools
import re
from collections import Counter
from dataclasses import dataclass
from typing import Final

import pyarrow as pa

from ...protocol.errors import InvalidError
from .cells import HEAD_ROWS, Row, pc

SEPARATORS: Final = ",;\t|"
SPACING_CHARS: Final = 1 << 16
LINE_END: Final = r"(?:\r\n|\n|\r)"
LINE: Final = re.compile(rf"[^\r\n]*+{LINE_END}")

_NEEDS_QUOTES: Final = re.compile(r'[",\r\n]')


@dataclass(frozen=True)
class Dialect:
    separator: str
    escape: str = "quote"
    spaced: bool = False  # A space follows each separator, as people type it.

    @functools.cached_property
    def _field(self) -> str:
        ends, indent = re.escape(self.separator) + r"\r\n", " " * self.spaced
        quoted = r'"[^"]*+(?>""[^"]*+)*+"'
        if self.escape != "quote":
            quoted = r'"[^"\\]*+(?>(?:\\.|"")[^"\\]*+)*+"'
        bare = rf'[^"{indent}{ends}][^{ends}]*+'
        if self.escape == "backslash":
            bare = rf'(?:\\.|[^"\\{indent}{ends}])(?>\\.|[^\\{ends}])*+'
        if self.escape == "none":
            quoted = bare = rf"[^{indent}{ends}][^{ends}]*+"
        return rf"{' *+' * self.spaced}({quoted}|{bare}|)"

    @functools.cached_property
    def record(self) -> re.Pattern[str]:
        field = self._field.replace("(", "(?:", 1)
        return re.compile(rf"(?s:{field}(?>{re.escape(self.separator)}{field})*+{LINE_END})")

    @functools.cached_property
    def _fields(self) -> re.Pattern[str]:
        return re.compile(rf"(?s:{self._field}(?:{re.escape(self.separator)}|{LINE_END}))")

    def whole(self, lines: str) -> int:
        """The length of the well-formed records at the start. Arrow's parser would take any."""
        if '"' not in lines and self.escape != "backslash":
            return len(lines)
        # RE2 never backtracks, so it has no way to forbid that.
        pattern = rf"\A{self.record.pattern}*\z".replace("*+", "*").replace("(?>", "(?:")
        if pc.match_substring_regex(pa.scalar(lines), pattern).as_py():
            return len(lines)
        end = 0
        while found := self.record.match(lines, end):
            end = found.end()
        return end

    def is_standard(self, lines: str) -> bool:
        """Whether Arrow's parser reads them rightly as they are."""
        special = {"quote": "", "none": '"'}.get(self.escape, "\\")
        return self.separator.isascii() and not self.spaced and not (special and special in lines)

    def fields(self, record: str) -> list[str]:
        """Each as RFC 4180 writes it, to be joined by commas. One that had quotes keeps them."""
        return [self._standard(field) for field in self._fields.findall(record)]

    def _standard(self, field: str) -> str:
        if quoted := field.startswith('"') and self.escape != "none":
            if self.escape == "quote":
                return field
            field = re.sub(r'\\([\\"\r\n])|"(")', r"\1\2", field[1:-1])
        elif self.escape in ("spark", "backslash") and "\\" in field:
            escaped = rf"\\\r\n{re.escape(self.separator)}" if self.escape == "backslash" else ""
            field = re.sub(rf'\\(["{escaped}])', r"\1", field)
        if quoted or _NEEDS_QUOTES.search(field):
            return '"' + field.replace('"', '""') + '"'
        return field

    def head(self, lines: str, line: int) -> list[tuple[int, list[str]]]:
        """The first records that are not empty, with their lines.

        A malformed line, as a title can be, is one field.
        """
        rows: list[tuple[int, list[str]]] = []
        start = 0
        while len(rows) < HEAD_ROWS and start < len(lines):
            record = self.record.match(lines, start)
            found = record or LINE.match(lines, start)
            assert found, "the text ends with a line end"
            fields = self.fields(found[0]) if record else [found[0]]
            if any(unquoted(field).strip() for field in fields):
                rows.append((line, fields))
            line, start = line + count_lines(found[0]), found.end()
        return rows


def count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def unquoted(field: str) -> str:
    return field[1:-1].replace('""', '"') if field.startswith('"') else field


def as_row(line: int, fields: list[str]) -> Row:
    return Row(line, [unquoted(field).strip() for field in fields])


def find_dialect(lines: str, line: int, separator: str | None, escape: str) -> Dialect:
    """The separator is the one that gives the most rows the same number of fields."""
    choices = [separator] if separator else [each for each in SEPARATORS if each in lines]
    scores = {}
    for choice in choices:
        dialect = _with_spacing(Dialect(choice, escape), lines)
        widths = [len(fields) for _, fields in dialect.head(lines, line)] or [1]
        table = list(itertools.dropwhile(lambda width: width == 1, widths))
        most = max(Counter(width for width in table if width > 1).values(), default=0)
        # Under a line without it, an irregular one is only a character in one column's values.
        regular = most > 1 and 3 * most >= 2 * len(table)
        if separator or widths[0] > 1 or regular:
            scores[dialect] = (most + (widths[0] > 1), choice == "\t")
    best = [dialect for dialect, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        spelled = " or ".join(repr(dialect.separator) for dialect in best)
        raise InvalidError(f"line {line} may be separated by {spelled}: give --separator")
    return best[0] if best else Dialect(",", escape)


def _with_spacing(dialect: Dialect, lines: str) -> Dialect:
    """The first of the widest lines decides, since a title may come before it."""
    mark = dialect.separator
    start = re.sub(r'"[^"]*(?:"|$)', '""', lines[:SPACING_CHARS])
    bare = [text.rstrip(mark) for text in re.split(LINE_END, start)]
    widest = max(bare, key=lambda text: text.count(mark))
    spaced = mark == " " or widest.count(f"{mark} ") == widest.count(mark) > 0
    return Dialect(mark, dialect.escape, spaced)
