"""Finds the header among a file's first rows, and names the columns.

A row is passed over only on positive signs that it is a title, and a note then says so. Where
the signs are weak, the user is asked.
"""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Final, NamedTuple

from ...protocol.columns import COLUMNS_MAX
from ...protocol.errors import InvalidError
from ...protocol.names import quote
from .cells import MISSING, Grid, Row
from .numbers import is_number
from .options import ReadOptions
from .times import is_time

TITLE_ROWS_MAX: Final = 30
JUDGED_ROWS: Final = 12  # Under a row, to see what kinds of values its columns have.

_USUAL_NAME: Final = re.compile(
    r"(?:^|[ _])(?:id|key|name|date|time|timestamp|amount|price|cost|quantity|qty|value|count|"
    r"code|type|item|product|description|status|category)$",
    re.IGNORECASE,
)
_UNIT: Final = re.compile(
    r"[(\[].*[)\]]|.*[%°$€£¥µ²³].*|[A-Z]{3}|[kcm]?[glms](?:/[a-z]+)?|h|min|pcs|units?"
)
_ADDRESS: Final = re.compile(r"https?://|[\w.+-]+@[\w-]+\.\w")
_YEAR: Final = re.compile(r"(?:19|20)\d\d")


class Layout(NamedTuple):
    names: list[str]  # By position. Empty for a column that must have no values.
    header: Row | None
    start: int  # The line from which rows are read. The header is the first of them.
    width: int  # Of most rows, with their padding.
    indexed: bool  # Whether the first column had no name, as pandas writes its index.
    notes: list[str]


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def spelled_as(name: str, known: Sequence[str]) -> str:
    return name if name in known else _spellings(tuple(known)).get(folded(name), name)


@functools.lru_cache(maxsize=4)
def _spellings(known: tuple[str, ...]) -> dict[str, str]:
    return {folded(name): name for name in reversed(known)}


def shown(row: Row) -> str:
    return quote(", ".join(cell for cell in row.cells if cell))


def find_layout(grid: Grid, options: ReadOptions, known: Sequence[str]) -> Layout:
    """`known` are the names that the columns are likely to have."""
    rows = grid.head
    if options.header_line and (not rows or rows[0].line != options.header_line):
        raise InvalidError(f"{grid.unit} {options.header_line} is empty: correct --header-line")
    if not rows:
        return Layout([], None, 1, 0, False, [])
    signs = _Signs(rows, known)
    at = signs.header() if options.headed and not options.header_line else 0
    header, body = (rows[at], rows[at + 1 :]) if options.headed else (None, rows)
    place, notes = f"{grid.unit} {rows[at].line}", []
    if at and signs.follows_data(at):
        raise InvalidError(
            f"both {grid.unit} {rows[0].line} and {place} may be the header: give --header-line"
        )
    if at:
        notes.append(f"passed over what is above the header on {place}: {shown(rows[0])}")
    if header and len(header.filled) == 1 and body and body[0].cells[0].startswith('{"'):
        raise InvalidError(f"{grid.unit} {body[0].line} is JSON, but {place} is not: remove that")
    if header and not options.header_line and signs.is_data(at):
        raise InvalidError(
            f"{place} looks like data, not a header: {shown(header)}. Name the columns with "
            f"--columns, or give --no-header, or --header-line {header.line} if it is the header"
        )
    width = Counter(len(row.cells) for row in body or rows[at:]).most_common(1)[0][0]
    if options.columns or not header:
        names = list(options.columns or known) or [f"column_{n + 1}" for n in range(width)]
    else:
        names = header.cells[: max(header.filled) + 1]
    if index := bool(header and not options.columns and not names[0]):
        taken = {folded(name) for name in names}
        choices = ["index", *(f"index_{number + 1}" for number in range(len(names)))]
        names[0] = next(name for name in choices if name not in taken)
    names = [name and spelled_as(name, known) for name in names]
    _check_names(names, "--columns" if options.columns else place, known, options.text)
    skipped = options.skip_first or 0
    if options.skip_first != 0 and not options.text and signs.is_units(at + bool(header) + skipped):
        row = body[skipped]
        raise InvalidError(
            f"{grid.unit} {row.line} has units or names where the rows under it have values: "
            f"{shown(row)}. Give --skip-first {skipped + 1} to leave it out, --header-line "
            f"{row.line} if it is the header, or --skip-first 0 if it is data"
        )
    return Layout(names, header, rows[at].line, max(width, len(names)), index, notes)


def _kind(text: str) -> str:
    """Empty for words."""
    if text.lower() in ("true", "false"):
        return "boolean"
    return "number" if is_number(text) else "time" if is_time(text) else ""


def _check_names(names: list[str], place: str, known: Sequence[str], text: bool) -> None:
    if len(names) > COLUMNS_MAX:
        raise InvalidError(f"{place} names over {COLUMNS_MAX} columns: load fewer")
    counts = Counter(name if text or name in known else folded(name) for name in names if name)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise InvalidError(
            f"{place} must name each column once, in whatever case, but has {quote(twice[0])} "
            "twice: correct it, or rename the columns with --columns and --header-line"
        )


class _Signs:
    """Judges the first rows that are not empty, each by its position among them."""

    def __init__(self, rows: list[Row], known: Sequence[str]) -> None:
        self._rows, self._known = rows, {folded(name) for name in known}
        self._kind = functools.cache(_kind)
        self._typed = functools.cache(self._typed_under)

    def header(self) -> int:
        rows = self._rows
        if self._is_known(0):
            return 0
        fits = self._covers(0)
        if fits and self._is_words(0) and self._usual(0) and not self._set_apart(1):
            return 0
        for at in range(1, min(len(rows), TITLE_ROWS_MAX)):
            if not (self._covers(at) and self._is_words(at)) or rows[at].cells == rows[0].cells:
                continue
            if fits and not (self._usual(at) or self._is_known(at) or self._set_apart(at)):
                continue
            typed, filled = len(self._heads(at)), len(rows[at].filled)
            if self._is_known(at) or (filled > 1 and self._usual(at) == filled and typed):
                return at
            if fits:
                wider = filled > len(rows[0].filled)
                if typed and (wider or (typed > 1 and not self._usual(0))) and self._usual(at):
                    return at
                if typed and self._set_apart(at) and not self._is_words(0):
                    return at
            elif typed or self._set_apart(at) or (filled > 1 and self._usual(at)):
                return at
            else:
                break
        return 0

    def follows_data(self, at: int) -> bool:
        """Whether it could as well be the header of a second table."""
        kinds = self._typed(at).items()
        above = [row.cells for row in self._rows[1:at] if row.filled >= self._rows[at].filled]
        return self._covers(0) and any(
            all(self._kind(cells[index]) == kind for index, kind in kinds) for cells in above
        )

    def is_data(self, at: int) -> bool:
        """Whether it has values like those under it, and no name above a column of values."""
        row, typed = self._rows[at], self._typed(at)
        if self._is_known(at) or self._heads(at):
            return False
        if row.cells == ["", *map(str, range(len(row.cells) - 1))]:
            return False  # pandas numbers the columns that have no names.
        for index, cell in enumerate(row.cells):
            under = self._under(at, index)
            if _YEAR.fullmatch(cell) and (self._usual(at) or not all(map(_YEAR.fullmatch, under))):
                return False  # A column for each year.
        others = [each for each in self._rows[at + 1 :] if each.cells != row.cells]
        recurs = any(
            cell and cell == name
            for each in others
            for cell, name in zip(each.cells, row.cells, strict=False)
        )
        if (recurs and not self._usual(at)) or any(map(_ADDRESS.match, row.cells)):
            return True
        alone = at == len(self._rows) - 1
        kinds = {index: self._kind(row.cells[index]) for index in row.filled}
        return any(kind and (alone or typed.get(index) == kind) for index, kind in kinds.items())

    def is_units(self, at: int) -> bool:
        """Whether it has words above values, and no value of its own."""
        if at >= len(self._rows) or not (heads := self._heads(at)) or not self._is_words(at):
            return False
        row = self._rows[at]
        only = row.filled == set(heads) and len(row.cells) > len(heads)
        return only or len(heads) > 1 or bool(_UNIT.fullmatch(row.cells[heads[0]]))

    def _under(self, at: int, index: int) -> list[str]:
        rows = self._rows[at + 1 : at + 1 + JUDGED_ROWS]
        cells = [row.cells[index] for row in rows if index < len(row.cells)]
        return [cell for cell in cells if cell and cell not in MISSING]

    def _typed_under(self, at: int) -> dict[int, str]:
        found = {}
        for index in self._rows[at].filled:
            cells = self._under(at, index)
            kind = self._kind(cells[0]) if cells else None
            # One other may be the label of a total.
            if kind and sum(self._kind(cell) != kind for cell in cells) <= (len(cells) > 2):
                found[index] = kind
        return found

    def _heads(self, at: int) -> list[int]:
        """The columns in which it has a word above values."""
        cells = self._rows[at].cells
        return [
            index
            for index in self._typed(at)
            if cells[index] not in MISSING
            and cells[index].lower() not in ("-", "?", "nan", "inf")
            and not self._kind(cells[index])
        ]

    def _covers(self, at: int) -> bool:
        """Whether it could name the columns of most of the rows under it."""
        named, under = self._rows[at].filled | {0}, self._rows[at + 1 :]
        return 2 * sum(row.filled <= named for row in under) > len(under) or not under

    def _is_words(self, at: int) -> bool:
        return not any(self._kind(cell) for cell in self._rows[at].cells)

    def _is_known(self, at: int) -> bool:
        row = self._rows[at]
        return all(folded(cell) in self._known for cell in row.cells if cell) and self._covers(at)

    def _usual(self, at: int) -> int:
        return sum(bool(_USUAL_NAME.search(cell)) for cell in self._rows[at].cells)

    def _set_apart(self, at: int) -> bool:
        """Whether an empty line is above it, in a file that has none after each row."""
        lines = [row.line for row in self._rows[at - 1 : at + 2]]
        gaps = [below > above + 1 for above, below in itertools.pairwise(lines)]
        return gaps in ([True], [True, False])
