"""Cuts journals into tasks that each read their own committed messages, in any order.

A transaction can span fragments, so a task must be told two things: each producer's state where
it begins, and what later becomes of the messages that are still pending where it ends. Both come
from folding the fragments' summaries in order.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

import msgspec

from ..message.arrow.inference import Shape, merge_shapes
from ..protocol.sequencer_rules import NOTHING_PENDING, ProducerState
from ..protocol.sequencer_states import ProducerStates
from .sources import Source
from .summaries import Request, Span, Summary, pass_over
from .summary_cache import Delegate, Summaries
from .tasks import Task

log = logging.getLogger(__name__)

# Spark takes some tens of milliseconds to start a Python task, so small ones are run together.
GROUP_BYTES_MIN: Final = 4 << 20
GROUP_BYTES_MAX: Final = 128 << 20


class Plan(NamedTuple):
    tasks: list[Task]
    shapes: dict[str, Shape]  # Of each journal's committed records, if they were asked for.
    written: dict[str, Shape]  # Likewise, of all its messages.


class _Cut(msgspec.Struct, frozen=True, gc=False):
    source: Source
    span: Span
    last: bool  # A hole or the journal's end follows.


def make_plan(
    sources: Sequence[Source], *, infer: bool, null: str = "", delegate: Delegate | None = None
) -> Plan:
    cache = Summaries(delegate)
    cuts, summaries = _summarise_aligned(sources, cache, infer, null)
    for cut, summary in zip(cuts, summaries, strict=True):
        summary.check()
        if cut.last and summary.through < cut.span.end:
            name = cut.source.spec.name
            log.warning("journal %s has an unfinished record at offset %d", name, summary.through)
    folded = list(_fold(cuts, summaries))
    shapes: dict[str, Shape] = {}
    doubtful = []
    for task, summary, pending in folded if infer else ():
        if _delivers_all(task, summary, pending):
            _widen(shapes, task, summary.shape)
        else:
            doubtful.append((task, summary.shape))
    written = dict(shapes)
    for task, shape in doubtful:
        _widen(written, task, shape)
    tasks = [task for task, _, _ in folded]
    return Plan(tasks, committed_shapes(shapes, doubtful, cache, null), written)


def committed_shapes(
    known: Mapping[str, Shape],
    tasks: Iterable[tuple[Task, "Shape | None"]],
    cache: Summaries,
    null: str,
) -> dict[str, Shape]:
    """Each journal's shape, widened by what the tasks deliver.

    A task comes with a shape that holds all that it may deliver, if one is known. It is read only
    if that would add something, which is rare: most uncommitted records look like the others.
    """
    shapes = dict(known)

    def may_add(task: Task, bound: "Shape | None") -> bool:
        shape = shapes.get(task.source.spec.name, {})
        return bound is None or merge_shapes(shape, bound) != shape

    unsure = [task for task, bound in tasks if may_add(task, bound)]
    requests = [
        Request(task.source, Span(task.begin, task.end), True, null, task) for task in unsure
    ]
    for task, summary in zip(unsure, cache.get_all(requests) if requests else (), strict=True):
        _widen(shapes, task, summary.shape)
    return shapes


def _widen(shapes: dict[str, Shape], task: Task, shape: Shape) -> None:
    name = task.source.spec.name
    shapes[name] = merge_shapes(shapes.get(name, {}), shape)


def _delivers_all(task: Task, summary: Summary, pending: Sequence[ProducerState]) -> bool:
    """Whether every message in the range is sure to commit. `pending` are the states at its end."""
    if summary.drops or task.forgets:
        return False
    firsts = {
        runs[0][0].producer: runs[0][0].first
        for window in reversed((summary.runs, *summary.later))
        for runs in window
    }
    return all(state.high < firsts[state.producer] for state in task.producers) and all(
        state.high <= task.commits.get(state.producer, 0) for state in pending
    )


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


def _fold(
    cuts: Iterable[_Cut], summaries: Iterable[Summary]
) -> Iterator[tuple[Task, Summary, list[ProducerState]]]:
    """With each task, what is pending at its end. It is complete only when the fold has ended."""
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
        pending = [state for state in states.take_changes() if state.begin != NOTHING_PENDING]
        for state in pending:
            waiting.setdefault(state.producer, []).append(task)
        if begin < end:
            yield task, summary, pending
        if cut.last:
            states.roll_back(waiting)
            waiting = {}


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
