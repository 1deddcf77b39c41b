"""Cuts journals into tasks that each read their own committed messages, in any order.

A transaction can span fragments, so a task must be told two things: each producer's state where
it begins, and what later becomes of the messages that are still pending where it ends. Both come
from folding the fragments' summaries in order.
"""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Final, NamedTuple

import msgspec

from ..protocol.sequencer import HELD_BYTES_MAX, Batch, Replay, Sequencer
from ..protocol.sequencer_rules import (
    NOTHING_PENDING,
    ProducerState,
    advance,
    commits,
    first_state,
)
from ..protocol.sequencer_states import Position
from .shapes import Shape, merge_shapes
from .sources import Source, read_records
from .summaries import Span, Summaries, Summary

log = logging.getLogger(__name__)

# Hashing, decompression, NumPy and Arrow all let go of the GIL. Each thread holds one fragment.
SUMMARY_THREADS_MAX: Final = 8
# Spark takes some tens of milliseconds to start a Python task, so small ones are run together.
GROUP_BYTES_MIN: Final = 4 << 20
GROUP_BYTES_MAX: Final = 128 << 20


class Task(msgspec.Struct, frozen=True):
    source: Source
    begin: int
    end: int
    producers: list[ProducerState]  # At `begin`, for those that write in this range.
    commits: dict[bytes, int]  # For what is pending at `end`: the clock that later commits it.
    clocks: tuple[int, int] = (0, 0)  # The least and the greatest in the range.


class Plan(NamedTuple):
    tasks: list[Task]
    shapes: dict[str, Shape]  # Of each journal's records, if they were asked for.


class _Cut(NamedTuple):
    source: Source
    span: Span
    last: bool  # A hole or the journal's end follows.


def make_plan(sources: Sequence[Source], *, infer: bool, null: str = "") -> Plan:
    tasks: list[Task] = []
    shapes: dict[str, Shape] = {}
    summarised = _summarise_aligned(sources, Summaries(infer=infer, null=null))
    for _, journal in itertools.groupby(summarised, key=lambda pair: pair[0].source.spec.name):
        tasks += _fold(journal)
    for cut, summary in summarised:
        name = cut.source.spec.name
        if infer:
            shapes[name] = merge_shapes(shapes.get(name, {}), summary.shape)
        if cut.last and summary.through < cut.span.end:
            log.warning("journal %s has an unfinished record at offset %d", name, summary.through)
    return Plan(tasks, shapes)


def _summarise_aligned(
    sources: Sequence[Source], summaries: Summaries
) -> list[tuple[_Cut, Summary]]:
    """Summarise every part at once, then again wherever one turned out to begin inside a record."""
    cuts = [
        _Cut(source, Span(part.begin, part.end), after is None or after.begin != part.end)
        for source in sources
        for part, after in itertools.zip_longest(source.parts, source.parts[1:])
    ]
    found: dict[tuple[str, Span], Summary] = {}

    def find(cut: _Cut) -> None:
        found[cut.source.spec.name, cut.span] = summaries.get(cut.source, cut.span)

    pool = ThreadPoolExecutor(min(2 * (os.cpu_count() or 1), SUMMARY_THREADS_MAX))
    try:
        while True:
            list(pool.map(find, [c for c in cuts if (c.source.spec.name, c.span) not in found]))
            summarised = [(cut, found[cut.source.spec.name, cut.span]) for cut in cuts]
            aligned = list(_align(summarised))
            if [cut.span for cut in aligned] == [cut.span for cut in cuts]:
                return summarised
            cuts = aligned
    finally:
        pool.shutdown(cancel_futures=True)


def _align(summarised: Iterable[tuple[_Cut, Summary]]) -> Iterator[_Cut]:
    """Give each record to the part that it ends in."""
    through = None
    for (source, span, last), summary in summarised:
        begin = span.begin if through is None else through
        has_record = summary.through > span.begin
        if has_record or last:
            finish = span.finish or (last and summary.through < span.end)
            yield _Cut(source, Span(begin, span.end, finish), last)
        through = None if last else summary.through if has_record else begin


def _fold(summarised: Iterable[tuple[_Cut, Summary]]) -> Iterator[Task]:
    """One journal's tasks. Each is complete only when the fold has ended."""
    states: dict[bytes, ProducerState] = {}
    waiting: dict[bytes, list[Task]] = {}
    for (source, span, last), summary in summarised:
        narrowed = source.narrow(span.begin, summary.through)
        task = Task(narrowed, span.begin, summary.through, [], {}, summary.clocks)
        for runs in summary.runs:
            producer = runs[0][0].producer
            state = states.get(producer) or first_state(runs[0][0])
            # What is pending from earlier ranges is for their tasks to deliver.
            task.producers.append(ProducerState(producer, state.acked, state.high))
            for run, offset in runs:
                if commits(state, run):
                    for earlier in waiting.get(producer, ()):
                        earlier.commits[producer] = run.last
                state = advance(state, run, offset)
                if state.begin == NOTHING_PENDING:
                    waiting.pop(producer, None)
            states[producer] = state
            if state.begin != NOTHING_PENDING:
                waiting.setdefault(producer, []).append(task)
        if task.begin < task.end:
            yield task
        if last:
            states, waiting = {producer: settled(each) for producer, each in states.items()}, {}


def settled(state: ProducerState) -> ProducerState:
    """Past a hole, which may have held the rollback of what was pending."""
    return ProducerState(state.producer, state.acked, state.acked)


def read_task(task: Task, *, held_bytes_max: int = HELD_BYTES_MAX) -> Iterator[Batch]:
    """The committed messages among those that lie in the task's range."""
    position = Position(task.begin, tuple(task.producers))
    sequencer = Sequencer(
        task.source.spec.name, position, prune=False, held_bytes_max=held_bytes_max
    )

    def take(steps: Iterable[Batch | Replay]) -> Iterator[Batch]:
        for step in steps:
            if isinstance(step, Batch):
                yield step
                continue
            for records in read_records(task.source, step.begin, step.end, finish=True):
                yield from step.feed(records)

    for records in read_records(task.source, task.begin, task.end, finish=True):
        yield from take(sequencer.feed(records))
    for producer, clock in task.commits.items():
        yield from take(sequencer.commit(producer, clock))


def group_tasks(tasks: Sequence[Task], cores: int) -> list[list[Task]]:
    """Neighbouring tasks in groups large enough to be worth starting, and enough for each core."""
    total = sum(task.end - task.begin for task in tasks)
    target = min(max(total // (2 * cores), GROUP_BYTES_MIN), GROUP_BYTES_MAX)
    groups: list[list[Task]] = []
    size = target
    for task in tasks:
        if size >= target:
            groups.append([])
            size = 0
        groups[-1].append(task)
        size += task.end - task.begin
    return groups
