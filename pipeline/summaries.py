"""What planning needs to know of a range of a journal, found in one pass.

A producer's first acknowledgement in a range sets its state whatever came before. So a summary
keeps its runs up to there, and for all the rest only the state that they leave.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

import msgspec

from ..protocol.records import OverlongError, Records
from ..protocol.sequencer_rules import (
    NOTHING_PENDING,
    ProducerState,
    Run,
    advance,
    commits,
    find_runs,
    first_state,
)
from ..protocol.specs import JournalSpec
from ..protocol.uuids import Flag
from .formats import shape_of
from .shapes import Shape, merge_shapes
from .sources import Source, read_records

Runs: TypeAlias = tuple[tuple[Run, int], ...]  # Of one producer, each with its offset.


class Span(msgspec.Struct, frozen=True, gc=False):
    """A range to summarise, taken to begin with a record."""

    begin: int
    end: int
    finish: bool = False  # Nothing follows, so a last record may lack its line end.


class Request(msgspec.Struct, frozen=True, gc=False):
    """All that it takes to make a summary, in any process."""

    source: Source  # Narrowed to the span.
    span: Span
    infer: bool
    null: str


class Summary(msgspec.Struct, frozen=True, gc=False):
    through: int  # Where the last whole record ends.
    runs: tuple[Runs, ...]  # They change any state just as the producers' real messages do.
    clocks: tuple[int, int]  # The least and the greatest, or zeros.
    shape: Any = None  # Of all records, committed or not; None if it was not asked for.
    # Why the range cannot be read. That is no fault if it turns out to begin inside a record.
    overlong: str = ""

    def check(self) -> None:
        if self.overlong:
            raise OverlongError(self.overlong)


def make_summary(request: Request) -> Summary:
    source, span = request.source, request.span
    batches = read_records(source, span.begin, span.end, finish=span.finish)
    try:
        return summarise(source.spec, span.begin, batches, infer=request.infer, null=request.null)
    except OverlongError as error:
        return Summary(span.begin, (), (0, 0), {}, str(error))


def summarise(
    spec: JournalSpec, begin: int, batches: Iterable[Records], *, infer: bool, null: str = ""
) -> Summary:
    through, least, greatest = begin, 0, 0
    shape: Shape = {}
    runs: dict[bytes, list[tuple[Run, int]]] = {}
    known: dict[bytes, ProducerState] = {}
    for records in batches:
        through = records.end
        if infer:
            shape = merge_shapes(shape, shape_of(spec, records, null))
        for run, index, _ in find_runs(records.stamps):
            if not run.first:
                continue
            least, greatest = min(least or run.first, run.first), max(greatest, run.last)
            offset = int(records.offsets[index])
            if run.producer in known:
                known[run.producer] = advance(known[run.producer], run, offset)
            else:
                _extend(runs.setdefault(run.producer, []), run, offset)
                if run.flag == Flag.ACK_TXN:
                    known[run.producer] = ProducerState(run.producer, run.last, run.last)
    for producer, state in known.items():
        runs[producer].append((Run(producer, Flag.ACK_TXN, state.acked, state.acked), begin))
        if state.high > state.acked:
            pending = Run(producer, Flag.CONTINUE_TXN, state.high, state.high)
            runs[producer].append((pending, state.begin))
    all_runs = tuple(map(tuple, runs.values()))
    return Summary(through, all_runs, (least, greatest), shape if infer else None)


def _extend(runs: list[tuple[Run, int]], run: Run, offset: int) -> None:
    if runs and (last := runs[-1][0]).flag == run.flag and last.last < run.first:
        runs[-1] = Run(run.producer, run.flag, last.first, run.last), runs[-1][1]
    else:
        runs.append((run, offset))


def advance_over(
    state: ProducerState | None, runs: Runs
) -> tuple[ProducerState, ProducerState, int | None]:
    """A producer's states before and after a summary's runs, and the fate of what was pending.

    That is the clock that commits it, or 0 if it is rolled back, or None if it is pending still.
    """
    before = after = state or first_state(runs[0][0])
    fate = None
    for run, offset in runs:
        clock = run.last if commits(after, run) else 0
        after = advance(after, run, offset)
        if fate is None and after.begin == NOTHING_PENDING:
            fate = clock
    return before, after, fate


def settled(state: ProducerState) -> ProducerState:
    """Past a hole, which may have held the rollback of what was pending."""
    return ProducerState(state.producer, state.acked, state.acked)
