"""`spark.readStream.format("tidings")`. An offset is a cursor for each journal."""

import base64
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

import msgspec
import pyarrow as pa
from pyspark.sql.datasource import DataSourceStreamReader, InputPartition
from pyspark.sql.streaming.datasource import ReadLimit, ReadMaxBytes, SupportsTriggerAvailableNow

from ..client.starts import look_back
from ..message.arrow.schemas import field_names, merge_schemas
from ..protocol.errors import DamagedError, InvalidError
from ..protocol.sequencer_states import Position
from ..protocol.specs import JournalSpec
from .plan import committed_shapes
from .pruning import choose_partitions
from .rows import Rows
from .snapshot import Snapshot
from .sources import Source, client_for, follow_source, heads_of
from .steps import Cursor, Step, Walk
from .summaries import Request, Span, Summary
from .summary_cache import Summaries
from .tasks import Task

OFFSET_VERSION: Final = 2  # Version 1 is the same, but no cursor has a name.
# A position is cached again after so many bytes, or changes to this share of its producers.
SAVE_AFTER_BYTES: Final = 256 << 20
SAVE_AFTER_SHARE: Final = 0.25
SAVE_CHANGES_MIN: Final = 1000

Offset = dict[str, Any]


def encode_offset(cursors: Mapping[str, Cursor]) -> Offset:
    journals = {
        name: base64.b64encode(msgspec.msgpack.encode(cursor)).decode()
        for name, cursor in sorted(cursors.items())
    }
    return {"version": OFFSET_VERSION, "journals": journals}


def decode_offset(offset: Offset) -> dict[str, Cursor]:
    if offset.get("version") not in (1, OFFSET_VERSION):
        raise DamagedError(
            f"the checkpoint's offsets have format {offset.get('version')}, and this release reads "
            f"up to {OFFSET_VERSION}. Upgrade Tidings, or give the query a checkpoint of its own."
        )
    return {
        name: msgspec.msgpack.decode(base64.b64decode(text), type=Cursor)
        for name, text in offset["journals"].items()
    }


class Stream(DataSourceStreamReader, SupportsTriggerAvailableNow):
    def __init__(self, snapshot: Snapshot, rows: Rows) -> None:
        self._rows, self._options = rows, snapshot.options
        self._specs = {source.spec.name: source.spec for source in snapshot.sources}
        self._shapes = snapshot.shapes
        self._fields = snapshot.fields
        self._summaries = Summaries(snapshot.delegate)
        # The last trigger's summaries too, as each one looks at a record that is still unfinished.
        self._held: ChainMap[tuple[str, Span], Summary] = ChainMap()
        self._ends: dict[JournalSpec, int] | None = None  # For availableNow.
        self._planned: tuple[Offset, Offset, list[Task]] | None = None
        # For each journal: the walk that has reached this cursor, and where it was last cached.
        self._walks: dict[str, tuple[Cursor, Walk]] = {}
        self._saved: dict[str, tuple[int, int]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {"_rows": self._rows}

    def initialOffset(self) -> Offset:
        heads = self._heads() if self._options.start == "head" else {}
        client, cursors = client_for(self._options.address), {}
        for spec, head in heads.items():
            cursor = Cursor(*client.run(look_back(client.core, spec, head)))
            cursors[spec.name] = self._keep(self._walk(self._source(spec), cursor))
        return encode_offset(cursors)

    def getDefaultReadLimit(self) -> ReadLimit:
        return ReadMaxBytes(self._options.max_bytes_per_trigger)

    def prepareForTriggerAvailableNow(self) -> None:
        self._ends = self._heads()

    def latestOffset(self, start: Offset, limit: ReadLimit) -> Offset:
        heads = self._heads()
        # An empty journal has a cursor too, so that it cannot be pruned unnoticed.
        cursors = {spec.name: Cursor.at(0) for spec, head in heads.items() if not head}
        cursors |= decode_offset(start)
        behind = {spec: head for spec, head in heads.items() if _lags(spec, cursors, head)}
        most = limit.max_bytes if isinstance(limit, ReadMaxBytes) else math.inf
        share, walks = most / max(len(behind), 1), {}
        for spec, head in behind.items():
            source = self._source(spec)
            first = Cursor.at(source.parts[0].begin if source.parts else head)
            cursor = cursors.get(spec.name, first)
            walks[walk := self._walk(source, cursor)] = head
            self._save(walk, cursor.position.read_through)
        self._look_ahead(walks, share)
        steps: list[Step] = []
        for walk, head in walks.items():
            spec, left = walk.source.spec, share
            for step in walk.steps(head):
                steps.append(step)
                if (left := left - (step.task.end - step.task.begin)) <= 0:
                    break
            cursors[spec.name] = self._keep(walk)
        self._check_fields(list(behind), steps)
        end = encode_offset(cursors)
        self._planned = start, end, [step.task for step in steps]
        return end

    def partitions(self, start: Offset, end: Offset) -> Sequence[InputPartition]:
        planned = self._planned
        tasks = planned[2] if planned and planned[:2] == (start, end) else self._replan(start, end)
        return choose_partitions(tasks, self._rows, self._options, ())

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        return self._rows.read(partition.value)

    def _replan(self, start: Offset, end: Offset) -> list[Task]:
        """After a restart. The parts may have changed since, but not what commits in them."""
        walks, before, ends = {}, decode_offset(start), decode_offset(end)
        for name, after in ends.items():
            cursor, through = before.get(name, Cursor.at(after.origin)), after.position.read_through
            if cursor.position.read_through < through:
                source = self._source(client_for(self._options.address).journal(name).spec)
                walks[self._walk(source, cursor)] = through
        self._look_ahead(walks, math.inf)
        tasks = [step.task for walk, through in walks.items() for step in walk.steps(through)]
        for walk, through in walks.items():
            if (after := ends[walk.source.spec.name]).name:
                walk.name = after.name
                if walk.cursor.position.read_through == through:
                    self._walks[walk.source.spec.name] = after, walk
        self._planned = start, end, tasks
        return tasks

    def _walk(self, source: Source, cursor: Cursor) -> Walk:
        # Taken out, since a step that fails leaves it at no cursor.
        reached, walk = self._walks.pop(source.spec.name, (None, None))
        if walk and reached == cursor:
            walk.source = source
            return walk
        self._saved.pop(source.spec.name, None)
        whole = self._recall(source, cursor) if cursor.name else cursor
        return Walk(source, whole, self._summary, skip_gaps=self._options.skip_gaps)

    def _keep(self, walk: Walk) -> Cursor:
        self._walks[walk.source.spec.name] = (cursor := walk.cursor), walk
        return cursor

    def _recall(self, source: Source, cursor: Cursor) -> Cursor:
        through = cursor.position.read_through
        saved = self._summaries.load_position(source, cursor.name)
        begin = saved if saved and saved.read_through <= through else Position(cursor.origin)
        walk = Walk(source, Cursor(cursor.origin, begin), self._summary, skip_gaps=True)
        self._look_ahead({walk: through}, math.inf)
        return walk.recall(cursor)

    def _save(self, walk: Walk, through: int) -> None:
        """Only where a batch starts, since Spark does not go back before that."""
        journal = walk.source.spec.name
        offset, changes = self._saved.get(journal, (-SAVE_AFTER_BYTES, 0))
        changed = walk.changes - changes >= max(SAVE_AFTER_SHARE * walk.producers, SAVE_CHANGES_MIN)
        if walk.name and (changed or through - offset >= SAVE_AFTER_BYTES):
            self._summaries.save_position(walk.source, walk.name, walk.position)
            self._saved[journal] = through, walk.changes

    def _look_ahead(self, ends: Mapping[Walk, int], share: float) -> None:
        """Summarise side by side, and in one job on a cluster, what the walks take in turn."""
        self._held = ChainMap({}, self._held.maps[0])
        self._hold((w.source, span) for w, end in ends.items() for span in w.spans(end, share))

    def _summary(self, source: Source, span: Span) -> Summary:
        self._hold([(source, span)])
        return self._held[source.spec.name, span]

    def _hold(self, wanted: Iterable[tuple[Source, Span]]) -> None:
        requests, infer, null = {}, self._shapes is not None, self._options.null_value
        for source, span in wanted:
            if (key := (source.spec.name, span)) in self._held:
                self._held[key] = self._held[key]  # For one trigger more.
            else:
                requests[key] = Request(source.narrow(span.begin, span.end), span, infer, null)
        if requests:
            found = self._summaries.get_all(list(requests.values()))
            self._held.update(zip(requests, found, strict=True))

    def _heads(self) -> dict[JournalSpec, int]:
        if self._ends is not None:
            return self._ends
        return heads_of(self._options.address, self._options.selector)

    def _source(self, spec: JournalSpec) -> Source:
        return follow_source(self._options.address, spec)

    def _check_fields(self, specs: Sequence[JournalSpec], steps: Sequence[Step]) -> None:
        """An inferred schema must go on holding all that the records have, and no label hide it."""
        if self._shapes is None or not steps:
            return
        shapes = committed_shapes(self._shapes, steps, self._summaries, self._options.null_value)
        all_specs = self._specs | {spec.name: spec for spec in specs}
        if (all_specs, shapes) == (self._specs, self._shapes):
            return
        if self._fields is None:
            self._rows.check_hides_none(field_names(all_specs.values(), shapes))
        else:
            _check_holds(self._fields, merge_schemas(list(all_specs.values()), shapes))
        self._specs, self._shapes = all_specs, shapes


def _check_holds(fields: Mapping[str, pa.DataType], found: pa.Schema) -> None:
    for field in found:
        if fields.get(field.name) != field.type:
            raise InvalidError(
                f"new records have a field {field.name!r} of type {field.type}, which the "
                "stream's inferred schema lacks. Start the query again from its checkpoint "
                "to take it in, or give a schema to leave it out."
            )


def _lags(spec: JournalSpec, cursors: Mapping[str, Cursor], head: int) -> bool:
    at = cursors[spec.name].position.read_through if spec.name in cursors else 0
    if head < at:
        raise DamagedError(
            f"journal {spec.name} ends at {head}, and the stream has read it through {at}. If it "
            "was deleted and created again, give the query a new checkpoint."
        )
    return head > at
