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
from ..protocol.uuids import Flag
from ..storage.stores import open_store
from .shapes import Shape, infer_shape, merge_shapes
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
    # For each producer, runs that change any state just as its real messages do.
    runs: list[list[Run]]
    shape: Any = None  # Of all records, committed or not; None if it was not asked for.


def summarise(begin: int, batches: Iterable[Records], *, infer: bool) -> Summary:
    through = begin
    shape: Shape = {}
    runs: dict[bytes, list[Run]] = {}
    known: dict[bytes, ProducerState] = {}
    for records in batches:
        through = records.end
        if infer:
            shape = merge_shapes(shape, infer_shape(records))
        for run, _, _ in find_runs(records.stamps):
            if run.producer in known:
                known[run.producer] = advance(known[run.producer], run, begin)
            elif run.first:
                _extend(runs.setdefault(run.producer, []), run)
                if run.flag == Flag.ACK_TXN:
                    known[run.producer] = ProducerState(run.producer, run.last, run.last)
    for producer, state in known.items():
        runs[producer].append(Run(producer, Flag.ACK_TXN, state.acked, state.acked))
        if state.high > state.acked:
            runs[producer].append(Run(producer, Flag.CONTINUE_TXN, state.high, state.high))
    return Summary(through, list(runs.values()), shape if infer else None)


def _extend(runs: list[Run], run: Run) -> None:
    if runs and runs[-1].flag == run.flag and runs[-1].last < run.first:
        runs[-1] = Run(run.producer, run.flag, runs[-1].first, run.last)
    else:
        runs.append(run)


class Summaries:
    """Summaries by way of the store. It is only a cache, so a reader need not be let into it."""

    def __init__(self, *, infer: bool) -> None:
        self._infer = infer
        self._unreadable: set[str] = set()
        self._unwritable: set[str] = set()

    def get(self, source: Source, span: Span) -> Summary:
        place = _place(source.narrow(span.begin, span.end), span)
        summary = self._load(*place) if place else None
        if summary is None or (self._infer and summary.shape is None):
            batches = read_records(source, span.begin, span.end, finish=span.finish)
            summary = summarise(span.begin, batches, infer=self._infer)
            if place:
                self._save(*place, summary)
        return summary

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


def _place(source: Source, span: Span) -> tuple[str, str] | None:
    """A store, and a key that names all that the summary depends on. The tail has none."""
    fragments = [part.fragment for part in source.parts if part.fragment]
    if len(fragments) < len(source.parts):
        return None
    facts = (framing_for(source.spec).identity, span, [fragment.name for fragment in fragments])
    digest = hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:40]
    name = f"{span.begin:016x}-{span.end:016x}-{digest}.summary"
    return fragments[-1].store, f"{CACHE_PREFIX}{source.spec.name}/{name}"
