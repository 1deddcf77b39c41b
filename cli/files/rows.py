"""The rows that hold a table's data, without its header, its empty rows and any that flags skip."""

import functools
from collections import deque
from collections.abc import Iterator

import numpy as np

from ...protocol.errors import InvalidError
from .cells import Cells, Grid, blank, pc, trimmed
from .csv_cells import MalformedError
from .layout import Layout
from .options import ReadOptions


class Rows:
    def __init__(self, grid: Grid, layout: Layout, options: ReadOptions) -> None:
        self._grid, self._layout = grid, layout
        self._first = bool(layout.header) + (options.skip_first or 0)
        self._last = options.skip_last or 0
        self.empty = 0  # How many rows were, in the last reading.

    def __iter__(self) -> Iterator[Cells]:
        held: deque[Cells] = deque()  # Until it is known that they are not the last.
        first, count = self._first, 0
        for cells in self._filled():
            size = len(cells.lines)
            if first:
                cells, first = cells.only(np.arange(size) >= first), max(first - size, 0)
            held.append(cells)
            count += len(cells.lines)
            while held and count - len(held[0].lines) >= self._last:
                count -= len(held[0].lines)
                yield from self._checked(held.popleft())
        if count > self._last:
            yield from self._checked(
                held[0].only(np.arange(len(held[0].lines)) < count - self._last)
            )

    def _filled(self) -> Iterator[Cells]:
        layout, self.empty = self._layout, 0
        if not layout.names:
            return
        for cells in self._grid.cells(layout.start, layout.width, len(layout.names)):
            empty = np.ones(len(cells.lines), bool)
            for column in cells.columns:
                if not (empty := empty & blank(column)).any():
                    break
            self.empty += int(empty.sum())
            yield cells.only(~empty) if empty.any() else cells

    def _checked(self, cells: Cells) -> Iterator[Cells]:
        if not len(cells.lines):
            return
        names, unit = self._layout.names, self._grid.unit
        if cells.ragged and len(lines := np.intersect1d(cells.lines, list(cells.ragged))):
            raise self._ragged(int(lines[0]), cells.ragged[int(lines[0])])
        for index, column in enumerate(cells.columns):
            if (index >= len(names) or not names[index]) and not (empty := blank(column)).all():
                row = cells.row(int(empty.argmin()))
                if index >= len(names):
                    raise self._ragged(row.line, max(row.filled) + 1)
                raise InvalidError(
                    f"{unit} {row.line} has a value in column {index + 1}, which has no name: "
                    "name it in the header, or give --header-line, with --columns to name them all"
                )
        if (line := self._repeated_header(cells)) is not None:
            raise InvalidError(f"{unit} {line} repeats the header: remove it, or split the file")
        yield cells

    def _repeated_header(self, cells: Cells) -> int | None:
        if not (header := self._layout.header):
            return None
        matches = []
        for column, name in zip(cells.columns, header.cells, strict=False):
            if name:
                if not (same := pc.equal(trimmed(column.dictionary), name)).true_count:
                    return None
                matches.append(same.take(column.indices))
        row = pc.index(functools.reduce(pc.and_, matches), True).as_py() if matches else -1
        return int(cells.lines[row]) if row >= 0 else None

    def _ragged(self, line: int, fields: int) -> InvalidError:
        separator = self._grid.separator
        quoting = f"quote a field that holds a {separator!r}, or " if separator else ""
        if separator and len(self._layout.names) == 1:
            quoting += "give another --separator if there is one column, or "
        return MalformedError(
            f"{self._grid.unit} {line} has {fields} fields for {len(self._layout.names)} columns: "
            f"{quoting}give --header-line for a title above the header, or --skip-last for a note "
            "under the rows",
            line,
        )
