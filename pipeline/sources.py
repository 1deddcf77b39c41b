"""Where each byte of a journal is to be read from: a file in the store, or else a broker."""

import bisect
import functools
import operator
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Final

import msgspec
from msgspec.structs import replace

from ..client.blocking import Client
from ..client.core import Extent
from ..message.arrow.decode import check_format
from ..protocol.errors import DamagedError, GapError, NotFoundError
from ..protocol.fragments import Fragment, Inventory
from ..protocol.framing import framing_for
from ..protocol.postfix import render_postfix
from ..protocol.records import OverlongError, Records, Splitter
from ..protocol.routes import Journal
from ..protocol.specs import JournalSpec
from ..protocol.unfinished import HidingError, check_hides_nothing
from ..storage.bucket import read_fragment
from .passes import own_credentials

SIGNATURE_S: Final = 7 * 24 * 3600  # S3's longest, as a DataFrame may live on in a notebook.
_MISSING: Final = "have no fragment in the store, and were not pruned"
SURVEYS_AT_ONCE_MAX: Final = 16
_BEGIN, _END = operator.attrgetter("begin"), operator.attrgetter("end")


class Part(msgspec.Struct, frozen=True, gc=False):
    """A range of a journal. Without a fragment, only the brokers had it when it was listed."""

    begin: int
    end: int
    fragment: Fragment | None = None
    url: str = ""

    def __repr__(self) -> str:
        return f"Part({self.begin}, {self.end})"  # The URL is a credential.


class Source(msgspec.Struct, frozen=True, gc=False):
    """A journal as it was at one moment. Parts are in order and do not overlap."""

    spec: JournalSpec
    parts: tuple[Part, ...]
    address: str = ""
    postfix: str = ""  # The folders of a fragment begun at that moment.
    signed: bool = True  # If not, the client finds each part when it is read.

    def postfix_of(self, part: Part) -> str:
        return part.fragment.postfix if part.fragment else self.postfix

    def narrow(self, begin: int, end: int) -> "Source":
        """The same source with only the parts that hold bytes of the range."""
        first = bisect.bisect_right(self.parts, begin, key=_END)
        after = bisect.bisect_left(self.parts, end, key=_BEGIN)
        return replace(self, parts=self.parts[first:after])


@functools.cache
def client_for(address: str) -> Client:
    """One client for the life of a Spark worker, which runs many tasks."""
    return Client(address, credentials=own_credentials())


def list_sources(address: str, selector: str, *, tail: bool, skip_gaps: bool) -> list[Source]:
    client = client_for(address)

    def survey(journal: Journal) -> Source:
        return _survey(address, journal.spec, tail=tail, skip_gaps=skip_gaps, signed=True)

    with ThreadPoolExecutor(SURVEYS_AT_ONCE_MAX) as pool:
        sources = list(pool.map(survey, client.select(selector)))
    specs = _listed_again(client, selector, [source.spec for source in sources])
    return [replace(source, spec=spec) for source, spec in zip(sources, specs, strict=True)]


def heads_of(address: str, selector: str) -> dict[JournalSpec, int]:
    client = client_for(address)
    specs = [journal.spec for journal in client.list(selector)]
    with ThreadPoolExecutor(SURVEYS_AT_ONCE_MAX) as pool:
        heads = list(pool.map(client.head, [spec.name for spec in specs]))
    return dict(zip(_listed_again(client, selector, specs), heads, strict=True))


def _listed_again(client: Client, selector: str, specs: list[JournalSpec]) -> list[JournalSpec]:
    """A writer changes a schema and then writes, so only a listing after the heads covers them."""
    now = {journal.name: journal.spec for journal in client.list(selector)}
    return [now.get(spec.name, spec) for spec in specs]


def follow_source(address: str, spec: JournalSpec) -> Source:
    """For a stream, which lists too often to sign a journal's whole history, and minds holes."""
    return _survey(address, spec, tail=True, skip_gaps=True, signed=False)


def _survey(
    address: str, spec: JournalSpec, *, tail: bool, skip_gaps: bool, signed: bool
) -> Source:
    check_format(spec)
    client = client_for(address)
    extent = client.extent(spec.name, sign_s=SIGNATURE_S if signed else 0)
    parts = find_parts(spec.name, extent, tail=tail, skip_gaps=skip_gaps)
    if parts and parts[-1].fragment is None:
        parts = parts[:-1] + _present_tail(client, spec.name, parts[-1], skip_gaps)
    postfix = render_postfix(spec.fragment.path_postfix_template, time.time())
    return Source(spec, parts, address, postfix, signed)


def find_parts(journal: str, extent: Extent, *, tail: bool, skip_gaps: bool) -> tuple[Part, ...]:
    """Pruned ranges are passed over. Any other hole is an error, unless `skip_gaps` is set."""
    markers = Inventory(markers=extent.markers)
    # Without a marker, as in a bucket that Gazette wrote, nothing says where the journal began.
    begins = [fragment.begin for fragment in extent.stored[:1]]
    begins += [marker.begin for marker in extent.markers]
    offset = min(begins, default=0)

    def past_markers(offset: int, limit: int) -> int:
        while offset < limit and (marker := markers.marker_at(offset)):
            if marker.kind == "gap" and not skip_gaps:
                raise _gap(journal, offset, marker.end, "were given up as lost by reset-head")
            offset = marker.end
        return min(offset, limit)

    parts: list[Part] = []
    urls: Sequence[str] = extent.urls or [""] * len(extent.stored)
    for fragment, url in zip(extent.stored, urls, strict=True):
        if fragment.end <= offset:
            continue
        if offset < fragment.begin:
            offset = past_markers(offset, fragment.begin)
            if offset < fragment.begin and not skip_gaps:
                raise _gap(journal, offset, fragment.begin, _MISSING)
        parts.append(Part(max(offset, fragment.begin), fragment.end, fragment, url))
        offset = fragment.end
    offset = past_markers(offset, extent.head)
    if tail and offset < extent.head:
        parts.append(Part(offset, extent.head))
    return tuple(parts)


def _present_tail(client: Client, journal: str, tail: Part, skip_gaps: bool) -> tuple[Part, ...]:
    """If the last files are gone, a listing takes their range for the tail. A broker knows."""
    try:
        list(client.read(journal, tail.begin, end=tail.begin + 1))
    except GapError as error:
        if not skip_gaps:
            raise _gap(journal, tail.begin, error.resume, _MISSING) from None
        return (Part(error.resume, tail.end),) if error.resume < tail.end else ()
    return (tail,)


def _gap(journal: str, begin: int, end: int, cause: str) -> GapError:
    return GapError(
        f"journal {journal}: bytes {begin} to {end} {cause}. Restore them, or read what is left "
        "with the option skipGaps=true (tidings sql --skip-gaps).",
        end,
    )


def read_records(source: Source, begin: int, end: int, *, finish: bool) -> Iterator[Records]:
    """The records in a range without holes. `finish` also takes one that lacks only a line end."""
    splitter = Splitter(framing_for(source.spec), source.spec.name, begin)
    for part in source.narrow(begin, end).parts:
        for chunk in _read_part(source, part, max(begin, part.begin), min(end, part.end)):
            yield from splitter.feed(chunk)
    if finish:
        yield from splitter.finish()
        try:
            check_hides_nothing(source.spec, splitter.offset, splitter.unfinished)
        except HidingError as error:  # As for any overlong record, the range may have begun in it.
            raise OverlongError(
                f"{error.what}. Copy them to another journal with `tidings journals read "
                "--committed`, which goes past it."
            ) from None


def _read_part(source: Source, part: Part, begin: int, end: int) -> Iterator[bytes]:
    if part.fragment is None or not source.signed:
        for chunk in client_for(source.address).read(source.spec.name, begin, end=end):
            yield chunk.content
        return
    offset = part.fragment.begin
    try:
        for block in read_fragment(part.fragment, part.url):
            yield block[max(begin - offset, 0) : end - offset]
            offset += len(block)
            if offset >= end:
                return
    except NotFoundError as error:
        raise DamagedError(
            f"journal {source.spec.name}: fragment {part.fragment.key} was listed but is not in "
            "the store. If it was pruned since, load the table again; otherwise restore it."
        ) from error
