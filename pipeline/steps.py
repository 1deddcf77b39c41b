"""A stream's steps through one journal. Each step delivers the messages that commit within it.

So a step needs nothing from later ones. It starts with its producers' states, and a transaction
that was open then is read again from where it began, once it commits.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from ..protocol.errors import GapError
from ..protocol.sequencer_rules import NOTHING_PENDING, ProducerState, advance, first_state
from ..protocol.sequencer_states import Position, ProducerStates
from .plan import Task
from .shapes import Shape
from .sources import Source
from .summaries import Span, Summaries


class Cursor(msgspec.Struct, frozen=True, array_like=True):
    """How far a stream has read a journal. Spark keeps it in the query's checkpoint."""

    origin: int  # Since where it has skipped nothing.
    position: Position


class Step(NamedTuple):
    task: Task
    shape: Shape


def resume(source: Source, cursor: Cursor | None, *, skip_gaps: bool) -> Cursor:
    """The cursor, moved past a hole if it is at one and may be."""
    at = cursor.position.read_through if cursor else 0
    following = next((max(part.begin, at) for part in source.parts if part.end > at), source.head)
    if cursor and following <= at:
        return cursor
    if cursor and not skip_gaps:
        raise GapError(
            f"journal {source.spec.name}: bytes {at} to {following} were pruned or lost before "
            "the stream read them. Restore them, or go on without them by the option "
            "skipGaps=true.",
            following,
        )
    return jump(cursor, following)


def jump(cursor: Cursor | None, origin: int) -> Cursor:
    """What was pending is given up, since the rest of it may have been in the hole."""
    states = cursor.position.producers if cursor else ()
    settled = tuple(ProducerState(state.producer, state.acked, state.acked) for state in states)
    return Cursor(origin, Position(origin, settled))


class Walk:
    """Goes through a source a part at a time, up to `end` or a hole."""

    def __init__(self, source: Source, cursor: Cursor, summaries: Summaries) -> None:
        self._source, self._origin, self._summaries = source, cursor.origin, summaries
        self._through = cursor.position.read_through
        self._states = ProducerStates(cursor.position.producers)

    @property
    def cursor(self) -> Cursor:
        self._states.prune()
        return Cursor(self._origin, self._states.snapshot(self._through)())

    def steps(self, end: int) -> Iterator[Step]:
        reached = self._through
        for part in self._source.narrow(reached, end).parts:
            if part.begin > reached:
                return
            reached = min(part.end, end)
            if step := self._step(Span(self._through, reached)):
                yield step

    def _step(self, span: Span) -> Step | None:
        summary = self._summaries.get(self._source, span)
        if summary.through == span.begin:
            return None
        before = []
        for runs in summary.runs:
            state = self._states.get(runs[0][0].producer) or first_state(runs[0][0])
            before.append(state)
            for run, offset in runs:
                state = advance(state, run, offset)
            self._states.put(state)
        self._through = summary.through
        begins = [state.begin for state in before if state.begin != NOTHING_PENDING]
        source = self._source.narrow(min(begins, default=span.begin), summary.through)
        task = Task(source, span.begin, summary.through, before, {}, summary.clocks)
        return Step(task, summary.shape or {})
