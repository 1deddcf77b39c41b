"""A stream's steps through one journal. Each step delivers the messages that commit within it.

So a step needs nothing from later ones. It starts with its producers' states, and a transaction
that was open then is read again from where it began, once it commits.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from ..protocol.errors import GapError
from ..protocol.sequencer_rules import NOTHING_PENDING, ProducerState
from ..protocol.sequencer_states import Position, ProducerStates
from .plan import Task
from .shapes import Shape
from .sources import Part, Source
from .summaries import Span, Summary, advance_over, settled


class Cursor(msgspec.Struct, frozen=True, array_like=True):
    """How far a stream has read a journal. Spark keeps it in the query's checkpoint."""

    origin: int  # Where it began.
    position: Position

    @classmethod
    def at(cls, origin: int) -> "Cursor":
        return cls(origin, Position(origin))


class Step(NamedTuple):
    task: Task
    shape: Shape


class Walk:
    """Goes through a source a part at a time."""

    def __init__(
        self,
        source: Source,
        cursor: Cursor,
        summarise: Callable[[Source, Span], Summary],
        *,
        skip_gaps: bool = False,
    ) -> None:
        self.source, self._origin, self._summarise = source, cursor.origin, summarise
        self._skip_gaps = skip_gaps
        self._through = cursor.position.read_through
        self._states = ProducerStates(cursor.position.producers)

    @property
    def cursor(self) -> Cursor:
        self._states.prune()
        return Cursor(self._origin, self._states.snapshot(self._through)())

    def spans(self, end: int, bytes_max: float) -> Iterator[Span]:
        """What the steps for so many bytes will summarise, if no part ends inside a record."""
        for part in self.source.narrow(self._through, end).parts:
            span = Span(max(part.begin, self._through), min(part.end, end))
            if span.begin < span.end:
                yield span
            if (bytes_max := bytes_max - (span.end - span.begin)) <= 0:
                return

    def steps(self, end: int) -> Iterator[Step]:
        reached = self._through
        for part in (*self.source.narrow(reached, end).parts, Part(end, end)):
            if part.begin > reached:
                self._pass(reached, part.begin)
                self._states = ProducerStates(map(settled, self.cursor.position.producers))
                self._through = part.begin
            reached = min(part.end, end)
            if part.begin < reached and (step := self._step(Span(self._through, reached))):
                yield step

    def _pass(self, begin: int, end: int) -> None:
        if not self._skip_gaps:
            raise GapError(
                f"journal {self.source.spec.name}: bytes {begin} to {end} were pruned or lost, "
                "and the stream needs them. Restore them, or go on without them by the option "
                "skipGaps=true.",
                end,
            )

    def _step(self, span: Span) -> Step | None:
        summary = self._summarise(self.source, span)
        summary.check()
        if summary.through == span.begin:
            return None
        before = []
        for runs in summary.runs:
            known = self._states.get(runs[0][0].producer)
            start, after, _ = advance_over(known and self._replayable(known, span.begin), runs)
            before.append(start)
            self._states.put(after)
        self._through = summary.through
        pending = [state for state in before if state.begin != NOTHING_PENDING]
        begin = min((state.begin for state in pending), default=span.begin)
        clocks = min([summary.clocks[0], *(state.acked for state in pending)]), summary.clocks[1]
        source = self.source.narrow(begin, summary.through)
        task = Task(source, span.begin, summary.through, tuple(before), {}, clocks)
        return Step(task, summary.shape or {})

    def _replayable(self, state: ProducerState, end: int) -> ProducerState:
        """The state, less its open transaction if some of that is gone."""
        if state.begin == NOTHING_PENDING:
            return state
        parts = (Part(0, state.begin), *self.source.narrow(state.begin, end).parts, Part(end, end))
        for part, after in itertools.pairwise(parts):
            if after.begin > part.end:
                self._pass(part.end, after.begin)
                return settled(state)
        return state
