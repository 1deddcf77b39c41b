"""The asynchronous client. It belongs to the event loop that first uses it."""

import asyncio
import builtins
from collections.abc import AsyncGenerator, Callable
from functools import partial
from random import Random, SystemRandom
from typing import Final, Self

import msgspec

from ..protocol import frames
from ..protocol.errors import InvalidError, NotFoundError, StoreError, TidingsError
from ..protocol.fragments import Cut, Fragment, Marker
from ..protocol.frames import APPEND_BYTES_MAX, POLL_S, Appended, Frame, Terms
from ..protocol.labels import Selector, as_selector, make_labels
from ..protocol.routes import Change, Journal
from ..protocol.specs import JournalSpec
from ..runtime.link import expect
from .directory import Directory
from .reader import HISTORY_WAIT_S, Chunk, read_journal
from .router import ROUTE_FRESH_S, Router
from .writer import Writer

__all__ = ["AsyncClient", "Chunk", "Extent"]

TIMEOUT_S: Final = 30.0


class Extent(msgspec.Struct, frozen=True):
    """Where a journal's bytes are. Those from the last file's end to `head` are on brokers."""

    stored: tuple[Fragment, ...]
    urls: tuple[str, ...]
    markers: tuple[Marker, ...]
    head: int


class AsyncClient:
    """Each call follows fail-overs, and gives up after `timeout_s` without progress."""

    def __init__(
        self,
        directory: Directory,
        *,
        zone: str = "",
        timeout_s: float = TIMEOUT_S,
        random: Random | None = None,
    ) -> None:
        self.directory = directory
        self._router = Router(directory, zone, timeout_s, random or SystemRandom())
        self._writers: dict[str, Writer] = {}
        self._closed = False

    @staticmethod
    def connect(address: str, zone: str = "", *, timeout_s: float = TIMEOUT_S) -> "AsyncClient":
        """`address` is a cluster's, or a store's URL to read journals from that alone."""
        if "://" in address and not address.lstrip().startswith("http"):
            from .bucket_client import BucketClient

            return BucketClient(address)
        from .grpc_directory import GrpcDirectory

        return AsyncClient(GrpcDirectory(address), zone=zone, timeout_s=timeout_s)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._closed = True
        await self._router.close()
        await self.directory.close()

    async def list(self, selector: Selector | str = "") -> builtins.list[Journal]:
        listing = await self.directory.list(as_selector(selector))
        self._router.learn(listing)
        return [*listing.journals]

    async def select(self, selector: Selector | str) -> builtins.list[Journal]:
        """As `list`, for callers that need at least one journal."""
        if journals := await self.list(selector):
            return journals
        text = str(selector)
        hint = "`tidings journals list` shows them all"
        if text and not any(sign in text for sign in "=!( "):
            hint = f"a bare word asks for a label; for a journal, use name={text} or prefix={text}/"
        raise NotFoundError(f"no journal matches the selector {text!r}: {hint}")

    async def journal(self, name: str) -> Journal:
        """Its spec and route, at most a few seconds old."""
        return (await self._router.resolve(name, ROUTE_FRESH_S))[0]

    async def apply(self, *specs: JournalSpec) -> int:
        return await self._change([Change(upsert=spec) for spec in specs])

    async def delete(self, *names: str) -> int:
        """Remove specs. The journals' files stay in their stores."""
        return await self._change([Change(delete=name) for name in names])

    async def _change(self, changes: builtins.list[Change]) -> int:
        revision = await self.directory.apply(changes)
        for change in changes:
            self._router.forget(change.name)
        return revision

    async def append(self, journal: str, content: bytes, terms: Terms | None = None) -> Appended:
        """Append atomically, once. Empty content is a barrier, and may change registers."""
        await self.room(journal)
        return await self.start_append(journal, content, terms)

    async def room(self, journal: str) -> None:
        """Wait until few enough appends to the journal are unanswered to start another."""
        while (writer := self._writers.get(journal)) and writer.full:
            await writer.wait_for_progress()

    def start_append(
        self, journal: str, content: bytes, terms: Terms | None = None
    ) -> asyncio.Future[Appended]:
        """Appends commit in call order. If one fails, unless it is refused, so do those behind."""
        if type(content) is not bytes:
            if not isinstance(content, bytes | bytearray | memoryview):
                raise InvalidError(
                    f"an append takes bytes, not {type(content).__name__}: encode it"
                )
            content = bytes(content)
        if len(content) > APPEND_BYTES_MAX:
            raise InvalidError(
                f"an append of {len(content)} bytes is larger than {APPEND_BYTES_MAX}: split it"
            )
        if terms:
            terms = _checked(terms)
        writer = self._writers.get(journal)
        if writer is None:
            if self._closed:
                raise TidingsError("this client is closed: connect again")
            writer = Writer(self._router, journal, partial(self._writers.pop, journal))
            self._writers[journal] = writer
        return writer.submit(content, terms)

    def read(
        self, journal: str, offset: int = 0, *, end: int | None = None, block: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """Committed bytes from `offset` (-1 is the head) to `end`, or else to the head.

        With `block` it waits at the head for more. A range that is gone raises GapError.
        """
        return read_journal(self._router, partial(self.head, journal), journal, offset, end, block)

    async def head(self, journal: str) -> int:
        """The journal's end: at or past every append that was acknowledged before this call."""
        return expect(frames.Offset, await self._ask(journal, frames.Head)).offset

    async def extent(self, journal: str, *, sign_s: float = 0) -> Extent:
        reply = await self._ask(journal, partial(frames.Survey, sign_s=float(sign_s)))
        stored = expect(frames.Stored, reply)
        return Extent(stored.fragments, stored.urls, stored.markers, stored.head)

    async def flush(self, journal: str) -> int:
        """Wait until the store holds everything appended so far. Returns the offset reached."""
        head, loop = await self.head(journal), asyncio.get_running_loop()
        stored, since = -1, loop.time()
        request = partial(frames.Flush, through=head)
        while isinstance(reply := await self._ask(journal, request), frames.Again):
            if reply.progress > stored:
                stored, since = reply.progress, loop.time()
            # An upload that has not failed may simply be large.
            elif loop.time() - since > self._router.timeout_s * (1 if reply.reason else 10):
                raise StoreError(
                    f"the store holds {journal} only up to offset {stored} of {head}: "
                    f"{reply.reason or 'uploads make no progress'}. The brokers keep trying."
                )
        return head

    async def reset_head(self, journal: str) -> int:
        """Give up on bytes that no replica can produce, so appends resume. Returns the head."""
        return expect(frames.Offset, await self._ask(journal, frames.Reset)).offset

    async def prune(self, journal: str, cut: Cut, *, dry_run: bool = False) -> tuple[Fragment, ...]:
        """Delete the stored files that `cut` chooses, for good, and return them."""
        reply = await self._ask(journal, partial(frames.Prune, cut=cut, dry_run=dry_run))
        return expect(frames.Stored, reply).fragments

    async def _ask(self, name: str, request: Callable[[str, int], Frame]) -> Frame:
        router = self._router

        async def attempt(journal: Journal, revision: int, _: int) -> Frame:
            peer, frame = router.primary(journal), request(name, revision)
            return (await router.call(name, peer, frame, True, 0, HISTORY_WAIT_S + POLL_S))[1]

        return await router.retry(name, attempt)


def _checked(terms: Terms) -> Terms:
    """A frame that its receiver cannot decode would cost every writer the connection."""
    if terms.offset is not None and not (type(terms.offset) is int and 0 <= terms.offset < 1 << 63):
        raise InvalidError(f"an append's offset must be a whole number, not {terms.offset!r}")
    check = None if terms.check is None else as_selector(terms.check)
    union, subtract = make_labels(terms.union), make_labels(terms.subtract)
    return Terms(terms.offset, check, union, subtract, bool(terms.lenient))
