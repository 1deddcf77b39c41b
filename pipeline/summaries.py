"""What planning needs to know of a range of a journal, found in one pass and kept in the store.

A producer's first acknowledgement in a range sets its state whatever came before. So a summary
keeps its runs up to there, and for all the rest only the state that they leave.
"""

import contextlib
import hashlib
import logging
from collections.abc import Iterable
from typing import Any, Final

import msgspec

from ..protocol.errors import NotFoundError, StoreError
from ..protocol.framing import framing_for
from ..protocol.records import Records
from ..protocol.sequencer_rules import ProducerState, Run, advance, find_runs
from ..protocol.specs import CSV, JournalSpec
from ..protocol.uuids import Flag
from ..storage.stores import open_store
from .formats import shape_of
from .shapes import Shape, merge_shapes
from .sources import Source, read_records

log = logging.getLogger(__name__)

# The number is the format's version. A summary of another version is simply not found.
CACHE_PREFIX: Final = "_tidings/summaries/v1/"
_SUM_BYTES: Final = hashlib.sha256().digest_size


class Span(msgspec.Struct, frozen=True):
    """A range to summarise, taken to begin with a record."""

    begin: int
    end: int
    finish: bool = False  # Nothing follows, so a last record may lack its line end.


class Summary(msgspec.Struct, frozen=True):
    through: int  # Where the last whole record ends.
    # For each producer, runs that change any state just as its real messages do, with offsets.
    runs: list[list[tuple[Run, int]]]
    clocks: tuple[int, int]  # The least and the greatest, or zeros.
    shape: Any = None  # Of all records, committed or not; None if it was not asked for.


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
    return Summary(through, list(runs.values()), (least, greatest), shape if infer else None)


def _extend(runs: list[tuple[Run, int]], run: Run, offset: int) -> None:
    if runs and (last := runs[-1][0]).flag == run.flag and last.last < run.first:
        runs[-1] = Run(run.producer, run.flag, last.first, run.last), runs[-1][1]
    else:
        runs.append((run, offset))


class Summaries:
    """Summaries by way of the store. It is only a cache, so a reader need not be let into it."""

    def __init__(self, *, infer: bool, null: str = "") -> None:
        self._infer, self._null = infer, null
        self._unreadable: set[str] = set()
        self._unwritable: set[str] = set()

    def get(self, source: Source, span: Span) -> Summary:
        if (summary := self.cached(source, span)) is None:
            self.keep(source, span, summary := self.make(source, span))
        return summary

    def cached(self, source: Source, span: Span) -> Summary | None:
        place = _place(source, span, self._null)
        summary = self._load(*place) if place else None
        return None if summary and self._infer and summary.shape is None else summary

    def make(self, source: Source, span: Span) -> Summary:
        batches = read_records(source, span.begin, span.end, finish=span.finish)
        return summarise(source.spec, span.begin, batches, infer=self._infer, null=self._null)

    def keep(self, source: Source, span: Span, summary: Summary) -> None:
        if place := _place(source, span, self._null):
            self._save(*place, summary)

    def _load(self, store: str, key: str) -> Summary | None:
        if store in self._unreadable:
            return None
        try:
            with contextlib.closing(open_store(store).get(key)) as file:
                content = file.read()
        except NotFoundError:
            return None
        except StoreError as error:
            log.warning("cannot read cached summaries, so planning reads every file: %s", error)
            self._unreadable.add(store)
            return None
        checksum, body = content[:_SUM_BYTES], content[_SUM_BYTES:]
        if hashlib.sha256(body).digest() != checksum:
            return None
        return msgspec.msgpack.decode(body, type=Summary)

    def _save(self, store: str, key: str, summary: Summary) -> None:
        if store in self._unwritable:
            return
        body = msgspec.msgpack.encode(summary)
        try:
            open_store(store).put(key, hashlib.sha256(body).digest() + body)
        except StoreError as error:
            log.warning("cannot cache summaries, so the next plan will be as slow: %s", error)
            self._unwritable.add(store)


def _place(source: Source, span: Span, null: str) -> tuple[str, str] | None:
    """A store, and a key that names all that the summary depends on. The tail has none."""
    parts = source.narrow(span.begin, span.end).parts
    fragments = [part.fragment for part in parts if part.fragment]
    if len(fragments) < len(parts):
        return None
    reading = framing_for(source.spec).identity, null if source.spec.content_type == CSV else ""
    facts = (reading, span, [fragment.name for fragment in fragments])
    digest = hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:40]
    name = f"{span.begin:016x}-{span.end:016x}-{digest}.summary"
    return fragments[-1].store, f"{CACHE_PREFIX}{source.spec.name}/{name}"
