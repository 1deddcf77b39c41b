"""A range of a journal, with all that it takes to read its committed messages in any process."""

from collections.abc import Iterable, Iterator

import msgspec

from ..protocol.sequencer import HELD_BYTES_MAX, Batch, Replay, Sequencer
from ..protocol.sequencer_rules import ProducerState
from ..protocol.sequencer_states import Position
from .sources import Source, read_records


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
