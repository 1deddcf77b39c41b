"""What planning needs to know of a range of a journal, found in one pass.

A producer's first acknowledgement in a window sets its state whatever came before. So for each
window a summary keeps its runs up to there, and for all the rest only the state that they leave.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import msgspec

from ..message.arrow.inference import Shape, merge_shapes
from ..message.arrow.schemas import shape_of
from ..protocol.records import OverlongError, Records
from ..protocol.sequencer_rules import (
    NOTHING_PENDING,
    ProducerState,
    Run,
    advance,
    commits,
    find_runs,
    first_state,
    window_of,
)
from ..protocol.sequencer_states import ProducerStates
from ..protocol.specs import JournalSpec
from ..protocol.uuids import Flag
from .sources import Source, read_records

Runs: TypeAlias = tuple[tuple[Run, int], ...]  # Of one producer, each with its offset.
Window: TypeAlias = tuple[Runs, ...]  # They change any state just as the real messages do.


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
    runs: Window  # The first in which a producer writes.
    clocks: tuple[int, int]  # The least and the greatest, or zeros.
    shape: Any = None  # Of all records, committed or not; None if it was not asked for.
    # Why the range cannot be read. That is no fault if it turns out to begin inside a record.
    overlong: str = ""
    later: tuple[Window, ...] = ()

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
    windows: dict[int, _WindowRuns] = {}
    for records in batches:
        through = records.end
        if infer:
            shape = merge_shapes(shape, shape_of(spec, records, null))
        if len(clocks := records.stamps.clocks[records.stamps.clocks != 0]):
            first, last = int(clocks.min()), int(clocks.max())
            least, greatest = min(least or first, first), max(greatest, last)
        for run, index, _ in find_runs(records):
            if run.first:
                offset = records.offsets.item(index)
                if (window := window_of(offset)) not in windows:
                    windows[window] = _WindowRuns(offset)
                windows[window].add(run, offset)
    runs, *later = [each.finish() for each in windows.values()] or [()]
    return Summary(through, runs, (least, greatest), shape if infer else None, later=tuple(later))


class _WindowRuns:
    def __init__(self, begin: int) -> None:
        self._begin = begin
        self._runs: dict[bytes, list[tuple[Run, int]]] = {}
        self._known: dict[bytes, ProducerState] = {}

    def add(self, run: Run, offset: int) -> None:
        if run.producer in self._known:
            self._known[run.producer] = advance(self._known[run.producer], run, offset)
        else:
            _extend(self._runs.setdefault(run.producer, []), run, offset)
            if run.flag == Flag.ACK_TXN:
                self._known[run.producer] = ProducerState(run.producer, run.last, run.last)

    def finish(self) -> Window:
        for producer, state in self._known.items():
            runs = self._runs[producer]
            runs.append((Run(producer, Flag.ACK_TXN, state.acked, state.acked), self._begin))
            if state.high > state.acked:
                runs.append((Run(producer, Flag.CONTINUE_TXN, state.high, state.high), state.begin))
        return tuple(map(tuple, self._runs.values()))


def _extend(runs: list[tuple[Run, int]], run: Run, offset: int) -> None:
    if runs and (last := runs[-1][0]).flag == run.flag and last.last < run.first:
        runs[-1] = Run(run.producer, run.flag, last.first, run.last), runs[-1][1]
    else:
        runs.append((run, offset))


class Passage(NamedTuple):
    """What a range does to the producers that a reader remembers."""

    before: dict[bytes, ProducerState]  # Of each that writes in it, on reaching its first record.
    forgets: dict[int, list[bytes]]  # Those of them that go afterwards, on entering each window.
    # For what was pending before the range, if that ends: the clock that commits it, or else 0.
    fates: dict[bytes, int]


def pass_over(
    states: ProducerStates,
    summary: Summary,
    meet: Callable[[ProducerState], ProducerState] = lambda state: state,
) -> Passage:
    """Bring `states` to the end of a range. `meet` may amend each state that it begins with."""
    passage = before, forgets, fates = Passage({}, {}, {})
    for runs_of_each in filter(None, (summary.runs, *summary.later)):
        window = window_of(runs_of_each[0][0][1])
        for producer in states.enter(window):
            fates.setdefault(producer, 0)
            if producer in before:
                forgets.setdefault(window, []).append(producer)
        for runs in runs_of_each:
            producer = runs[0][0].producer
            state = states.get(producer) or first_state(runs[0][0])
            if producer not in before:
                state = before[producer] = meet(state)
            for run, offset in runs:
                clock = run.last if commits(state, run) else 0
                state = advance(state, run, offset)
                if state.begin == NOTHING_PENDING:
                    fates.setdefault(producer, clock)
            states.put(state)
    return passage
