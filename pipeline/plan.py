"""Cuts journals into tasks that each read their own committed messages, in any order.

A transaction can span fragments, so a task must be told two things: each producer's state where
it begins, and what later becomes of the messages that are still pending where it ends. Both come
from folding the fragments' summaries in order.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NamedTuple

import msgspec

from ..message.arrow.inference import Shape, merge_shapes
from ..protocol.sequencer import HELD_BYTES_MAX, Batch, Replay, Sequencer
from ..protocol.sequencer_rules import NOTHING_PENDING, ProducerState
from ..protocol.sequencer_states import Position, ProducerStates
from .sources import Source, read_records
from .summaries import Request, Span, Summary, pass_over
from .summary_cache import Delegate, Summaries

log = logging.getLogger(__name__)

# Spark takes some tens of milliseconds to start a Python task, so small ones are run together.
GROUP_BYTES_MIN: Final = 4 << 20
GROUP_BYTES_MAX: Final = 128 << 20


# A plan has several objects for each fragment, and no cycle. So its structs are hidden from the
# garbage collector, which would otherwise walk them again and again as the plan grows.
class Task(msgspec.Struct, frozen=True, gc=False):
    source: Source
    begin: int
    end: int
    producers: tuple[ProducerState, ...]  # At `begin`, for those that write in this range.
    commits: dict[bytes, int]  # For what is pending at `end`: the clock that later commits it.
    clocks: tuple[int, int] = (0, 0)  # The least and the greatest in the range.
    forgets: dict[int, list[bytes]] = {}  # Which of `producers` go on entering each window.


class Plan(NamedTuple):
    tasks: list[Task]
    shapes: dict[str, Shape]  # Of each journal's records, if they were asked for.


class _Cut(msgspec.Struct, frozen=True, gc=False):
    source: Source
    span: Span
    last: bool  # A hole or the journal's end follows.


def make_plan(
    sources: Sequence[Source], *, infer: bool, null: str = "", delegate: Delegate | None = None
) -> Plan:
    shapes: dict[str, Shape] = {}
    cuts, summaries = _summarise_aligned(sources, Summaries(delegate), infer, null)
    for cut, summary in zip(cuts, summaries, strict=True):
        summary.check()
        name = cut.source.spec.name
        if infer:
            shapes[name] = merge_shapes(shapes.get(name, {}), summary.shape)
        if cut.last and summary.through < cut.span.end:
            log.warning("journal %s has an unfinished record at offset %d", name, summary.through)
    return Plan(list(_fold(cuts, summaries)), shapes)


def _summarise_aligned(
    sources: Sequence[Source], cache: Summaries, infer: bool, null: str
) -> tuple[list[_Cut], list[Summary]]:
    """Summarise every part at once, then again wherever one turned out to begin inside a record."""
    cuts = [
        _Cut(source, Span(part.begin, part.end), after is None or after.begin != part.end)
        for source in sources
        for part, after in itertools.zip_longest(source.parts, source.parts[1:])
    ]
    found: dict[str, dict[Span, Summary]] = {source.spec.name: {} for source in sources}
    while True:
        requests = [
            Request(cut.source.narrow(cut.span.begin, cut.span.end), cut.span, infer, null)
            for cut in cuts
            if cut.span not in found[cut.source.spec.name]
        ]
        for request, summary in zip(requests, cache.get_all(requests), strict=True):
            found[request.source.spec.name][request.span] = summary
        summaries = [found[cut.source.spec.name][cut.span] for cut in cuts]
        if (aligned := list(_align(cuts, summaries))) == cuts:
            return cuts, summaries
        cuts = aligned


def _align(cuts: Iterable[_Cut], summaries: Iterable[Summary]) -> Iterator[_Cut]:
    """Give each record to the part that it ends in."""
    through = None
    for cut, summary in zip(cuts, summaries, strict=True):
        span, last = cut.span, cut.last
        begin = span.begin if through is None else through
        has_record = summary.through > span.begin
        if summary.overlong:  # Nothing says where its last record ends.
            yield _Cut(cut.source, Span(begin, span.end, span.finish), last)
            through = None
            continue
        if has_record or last:
            finish = span.finish or (last and summary.through < span.end)
            yield _Cut(cut.source, Span(begin, span.end, finish), last)
        through = None if last else summary.through if has_record else begin


def _fold(cuts: Iterable[_Cut], summaries: Iterable[Summary]) -> Iterator[Task]:
    """Each task is complete only when the fold has ended."""
    source, states, waiting = None, ProducerStates(), dict[bytes, list[Task]]()
    for cut, summary in zip(cuts, summaries, strict=True):
        if cut.source is not source:
            source, states = cut.source, ProducerStates()
        before, forgets, fates = pass_over(states, summary)
        for producer in fates.keys() & waiting.keys():
            for earlier in waiting.pop(producer):
                if fates[producer]:
                    earlier.commits[producer] = fates[producer]
        # What is pending from earlier ranges is for their tasks to deliver.
        starts = tuple(ProducerState(s.producer, s.acked, s.high) for s in before.values())
        begin, end = cut.span.begin, summary.through
        task = Task(source.narrow(begin, end), begin, end, starts, {}, summary.clocks, forgets)
        for state in states.take_changes():
            if state.begin != NOTHING_PENDING:
                waiting.setdefault(state.producer, []).append(task)
        if begin < end:
            yield task
        if cut.last:
            states.roll_back(waiting)
            waiting = {}


def read_task(task: Task, *, held_bytes_max: int = HELD_BYTES_MAX) -> Iterator[Batch]:
    """The committed messages among those that lie in the task's range."""
    position = Position(task.begin, task.producers)
    sequencer = Sequencer(
        task.source.spec.name, position, forgets=task.forgets, held_bytes_max=held_bytes_max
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
