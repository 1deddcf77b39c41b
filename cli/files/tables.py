"""A CSV file or a workbook as typed Arrow batches.

Opening it reads all of it, to check it and to find the types. So no batch fails on its content.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np
import pyarrow as pa

from ...protocol.column_types import parse_schema
from ...protocol.errors import InvalidError
from ...protocol.names import quote
from ...protocol.type_text import DECIMAL_DIGITS_MAX
from .cells import QUOTED, SPACES, Cells, Grid, Row, blank, pc
from .columns import Column, Example, Reading, first_misfit, reading_class
from .csv_cells import CsvGrid, MalformedError
from .layout import find_layout, folded, shown, spelled_as
from .numbers import Numbers, decimal_for
from .options import ESCAPES, ReadOptions
from .rows import TOTAL, Rows
from .text import open_text
from .times import LOCAL
from .workbook import SheetGrid, is_workbook

# Parsed rows are kept while the process holds less than this in Arrow, and else are parsed again.
KEPT_BYTES_MAX: Final = 256 << 20


def open_table(
    path: Path, options: ReadOptions, known: pa.Schema | None = None, names: Sequence[str] = ()
) -> "Table":
    """Columns take the types in `known`, and its spellings or those of `names`.

    A numeric type that is too narrow is widened, and one with no spelling of its own in a file,
    such as an array, is left as text. `names` also name the columns of a file with no header.
    """
    if is_workbook(path):
        return Table(SheetGrid(path, options), path, options, known, names)
    return _open_csv(path, options, known, names, None)


def _open_csv(
    path: Path, options: ReadOptions, known: Any, names: Sequence[str], size: int | None
) -> "Table":
    """Backslashes are escapes only in a file that is malformed if they are not."""
    errors: list[MalformedError] = []
    for escape in [options.escape] if options.escape else ESCAPES:
        try:
            return Table(CsvGrid(path, options, escape, size), path, options, known, names)
        except MalformedError as error:
            errors.append(error)
            if not any("\\" in text for text in open_text(path, options.encoding, size)):
                break
    raise max(errors, key=lambda error: error.line)


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """One column for names that differ only in case, of a type that holds each file's values."""
    fields: dict[str, tuple[str, Any]] = {}
    for schema in schemas:
        for field in schema:
            name, type = fields.get(folded(field.name), (field.name, pa.null()))
            fields[folded(name)] = name, common_type(type, field.type)
    return pa.schema(fields.values())


def common_type(one: Any, other: Any) -> Any:
    types = {one, other} - {pa.null()}
    if len(types) < 2:
        return types.pop() if types else pa.null()
    if types == {pa.date32(), LOCAL}:
        return LOCAL
    if any(reading_class(type) is not Numbers for type in types):
        return pa.string()
    if any(map(pa.types.is_floating, types)):
        return pa.float64()
    if not (decimals := [type for type in types if pa.types.is_decimal(type)]):
        return pa.int64()
    whole = max(t.precision - t.scale if t in decimals else DECIMAL_DIGITS_MAX for t in types)
    return decimal_for(whole, max(type.scale for type in decimals))


class _Plan(NamedTuple):
    """How one column's texts become values."""

    position: int
    name: str
    type: Any
    reading: Reading | None = None
    rounding: bool = False
    nulls: tuple[str, ...] = ()  # In a column of text.


class Table:
    def __init__(
        self, grid: Grid, path: Path, options: ReadOptions, known: Any, names: Sequence[str]
    ) -> None:
        self._grid, self._path, self._options, self._names = grid, path, options, names
        self._given = parse_schema(options.schema) if options.schema else pa.schema([])
        known = pa.schema([]) if known is None else known
        self._layout = find_layout(grid, options, names or known.names or self._given.names)
        self._rows = Rows(grid, self._layout, options)
        self._columns = {
            position: Column(name, options, grid.unit)
            for position, name in enumerate(self._layout.names)
            if name
        }
        self._kept: list[Cells] | None = None
        self._remarks = [*grid.notes, *self._layout.notes]
        self.rows = 0
        last = self._scan()
        self.follow(known)
        if last and options.skip_last is None and not options.text:
            self._check_last(last)

    def batches(self) -> Iterator[pa.RecordBatch]:
        for cells in self._cells():
            columns = [self._values(plan, cells.columns[plan.position]) for plan in self._plans]
            yield pa.RecordBatch.from_arrays(columns, schema=self.schema)

    def place(self, row: int) -> str:
        """Where a row is in the file, counting the rows of all batches from 0."""
        for cells in self._cells():
            if row < len(cells.lines):
                return f"{self._grid.unit} {cells.lines[row]}"
            row -= len(cells.lines)
        raise IndexError(row)

    def follow(self, known: pa.Schema) -> None:
        """Types the columns again, as if the file had been opened with `known`."""
        present = [column.name for column in self._columns.values()]
        given = {spelled_as(field.name, present): field.type for field in self._given}
        if present and (absent := [name for name in given if name not in present]):
            raise InvalidError(f"--schema has {quote(absent[0])}, and the file has no such column")
        types = {field.name: field.type for field in known if field.type != pa.null()}
        spellings = tuple(known.names)
        names = {at: spelled_as(column.name, spellings) for at, column in self._columns.items()}
        sure = [c.sure_of() for at, c in self._columns.items() if at not in self._grid.pointed]
        self.notes, plans, habits = list(self._remarks), [], {each for each in sure if each}
        for at, column in self._columns.items():
            wanted = given.get(column.name, types.get(names[at]))
            if self._options.text and column.name not in given:
                plans.append(_Plan(at, names[at], pa.string()))
                continue
            plans.append(self._plan(at, names[at], wanted, column.name in given, habits))
            self.notes += column.remarks(plans[-1].reading, wanted is None)
        self._plans = self._with_nulls(plans)
        self.schema = pa.schema([(plan.name, plan.type) for plan in self._plans])

    def rows_within(self, size: int) -> int:
        """How many rows the file had at that size. Raises unless they are still read the same."""
        old = _open_csv(self._path, self._options, self.schema, self._names, size)
        ours, rest = self.batches(), None
        for batch in old.batches():
            while len(batch):
                rest = rest if rest is not None and len(rest) else next(ours, None)
                count = 0 if rest is None else min(len(batch), len(rest))
                if rest is None or not _same(batch[:count], rest[:count]):
                    raise InvalidError(
                        "it has grown, and its new rows change how the old ones are read: put the "
                        "new ones in a file of their own"
                    )
                batch, rest = batch[count:], rest[count:]
        return old.rows

    def _cells(self) -> Iterable[Cells]:
        return self._rows if self._kept is None else self._kept

    def _scan(self) -> Row | None:
        """Returns the last row."""
        kept: list[Cells] | None = []
        last, counts_from = None, {0, 1} if self._layout.index else set()
        for cells in self._rows:
            for position, column in self._columns.items():
                if not self._options.text or self._given:
                    column.add(cells.columns[position], cells.lines)
            counts_from = {n for n in counts_from if _counts(cells.columns[0], self.rows + n)}
            self.rows, last = self.rows + len(cells.lines), cells.row(-1)
            if kept is not None and pa.total_allocated_bytes() < KEPT_BYTES_MAX:
                kept.append(cells._replace(columns=[_narrowed(each) for each in cells.columns]))
            else:
                kept = None
        self._kept = kept
        if self._layout.index and self._columns[0].name not in self._names:
            if counts_from:
                self._remarks.append("left out the first column, which only numbers the rows")
            if counts_from or all(blank(cells.columns[0]).all() for cells in self._cells()):
                del self._columns[0]
            else:
                self._remarks.append(f"named the first column {quote(self._columns[0].name)}")
        if empty := self._rows.empty:
            self._remarks.append(f"passed over {empty:,} empty row{'s' * (empty > 1)}")
        return last

    def _plan(self, at: int, name: str, wanted: Any, given: bool, habits: set[str]) -> _Plan:
        column = self._columns[at]
        if wanted is not None and not reading_class(wanted):
            return _Plan(at, name, pa.string())
        if at in self._grid.pointed:
            column.use_point()
        reading = column.reading(wanted, habits, self._grid.separator)
        if not column.first:
            return _Plan(at, name, pa.null() if wanted is None else wanted, reading)
        if reading is None:
            return _Plan(at, name, pa.string())
        plan = _Plan(at, name, reading.type() if wanted is None else wanted, reading, given)
        if isinstance(reading, Numbers) and not given and any(s.padded for s in reading.shapes):
            raise column.misfit(self._misfit(plan, _refuse_padded) or column.first, wanted)
        if reading.holds(plan.type) or not (misfit := self._misfit(plan, reading.convert)):
            return plan
        if isinstance(reading, Numbers) and not given and (own := reading.type()) is not None:
            wider = plan._replace(type=common_type(wanted, own))
            if not self._misfit(wider, reading.convert):
                return wider
        raise column.misfit(misfit, plan.type)

    def _misfit(self, plan: _Plan, convert: Any) -> Example | None:
        attempt = functools.partial(convert, type=plan.type, rounding=plan.rounding)
        for cells in self._cells():
            column = cells.columns[plan.position]
            texts = self._columns[plan.position].values(column.dictionary)
            try:
                attempt(texts)
            except ValueError:
                at = first_misfit(attempt, texts)
                row = pc.index(column.indices, at).as_py()
                return Example(int(cells.lines[row]), texts[at].as_py())
        return None

    def _with_nulls(self, plans: list[_Plan]) -> list[_Plan]:
        """Among text, a word such as NA is missing only if the file shows that it writes so."""
        if self._options.null is not None:
            words = (*self._options.null, *(word + QUOTED for word in self._options.null))
            return [plan._replace(nulls=words) for plan in plans]
        columns = [self._columns[plan.position] for plan in plans]
        used = {"\\N"}.union(
            *(c.words for c, p in zip(columns, plans, strict=True) if p.reading and c.first)
        )
        result = []
        for column, plan in zip(columns, plans, strict=True):
            words = column.words & set(column.missing_words)
            if (self._options.text or plan.type != pa.string()) and plan.type != pa.null():
                result.append(plan)
                continue
            nulls = words & used
            if self._grid.quotes_text or "NA" + QUOTED in column.words:
                nulls |= words & {"NA"}
            elif column.has_codes:
                nulls -= {"NA"}
            if {word for word in column.words if word.strip(SPACES)} - nulls:
                plan = plan._replace(type=pa.string())
            for word in sorted(words & used):
                how = "missing" if word in nulls else "text, like its other codes"
                self.notes.append(f"column {quote(plan.name)} takes {word} for {how}: see --null")
            result.append(plan._replace(nulls=tuple(nulls)))
        return result

    def _values(self, plan: _Plan, column: Any) -> Any:
        texts, source = column.dictionary, self._columns[plan.position]
        if plan.type != pa.string():
            if not plan.reading or not source.first:
                return pa.nulls(len(column), plan.type)
            values = plan.reading.convert(source.values(texts), plan.type, plan.rounding)
            return values.take(column.indices)
        if plan.nulls:
            texts = pc.if_else(pc.is_in(texts, pa.array(plan.nulls)), None, texts)
        texts = pc.replace_substring(texts, QUOTED, "")
        if self._options.text:
            return texts.take(column.indices) if plan.nulls else _filled(texts, column)
        return texts.take(column.indices)

    def _check_last(self, row: Row) -> None:
        """Refuses a row of totals, or a note, under typed columns."""
        if self.rows < 2 or len(self._columns) < 2:
            return
        at, first = min(row.filled), min(self._columns)
        column = self._columns.get(at)
        spoils = bool(
            column and column.nearly_typed and max(column.misfits.values())[0] == row.line
        )
        labelled = TOTAL.match(row.cells[at])
        if (
            (spoils and (labelled or row.filled == {first}))
            or (labelled and self._adds_up(1))
            or (at != first and self._adds_up(3))
        ):
            raise InvalidError(
                f"{self._grid.unit} {row.line} is a total or a note, unlike the rows above it: "
                f"{shown(row)}. Give --skip-last 1 to leave it out, or --skip-last 0 if it is data"
            )

    def _adds_up(self, least: int) -> bool:
        """Whether some last number is the sum of at least so many others above it, zeros aside."""
        plans = [plan for plan in self._plans if isinstance(plan.reading, Numbers)]
        sums, lasts, counts = np.zeros((3, len(plans)))
        for cells in self._cells() if plans else ():
            for index, plan in enumerate(plans):
                values = self._values(plan, cells.columns[plan.position])
                floats = values.cast(pa.float64(), safe=False).fill_null(0).to_numpy()
                sums[index] += floats.sum()
                lasts[index], counts[index] = floats[-1], counts[index] + np.count_nonzero(floats)
        return bool((np.isclose(sums, 2 * lasts, 1e-9) & (lasts != 0) & (counts > least)).any())


def _filled(texts: Any, column: Any) -> Any:
    return texts.take(column.indices).fill_null("")


def _refuse_padded(texts: Any, type: Any, rounding: bool) -> None:
    if pc.match_substring_regex(texts, r"^\D?0\d").true_count:
        raise ValueError("a number would lose its leading zeros")


def _counts(column: Any, start: int) -> bool:
    numbers = pa.array(np.arange(start, start + len(column))).cast(pa.string())
    return bool(column.dictionary_decode().equals(numbers))


def _narrowed(column: Any) -> Any:
    if len(column.dictionary) >= 1 << 15:
        return column
    indices = column.indices.cast(pa.int16(), safe=False)
    return pa.DictionaryArray.from_arrays(indices, column.dictionary, safe=False)


def _same(old: Any, new: Any) -> bool:
    def comparable(values: Any) -> Any:  # NaN is unequal to itself.
        return values.cast(pa.string()) if pa.types.is_floating(values.type) else values

    return all(
        name in new.schema.names and comparable(old[name]).equals(comparable(new[name]))
        for name in old.schema.names
    )
