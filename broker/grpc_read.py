"""Read and ListFragments over gRPC."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Final

from ..client.core import AsyncClient
from ..protocol.errors import GapError, InvalidError, TidingsError
from ..protocol.fragments import Fragment, Inventory
from ..protocol.proto import convert
from ..protocol.proto import journal_pb2 as pb
from ..protocol.specs import Codec
from ..storage.stores import open_store
from .catalog import Catalog
from .grpc_replies import Context, Headers, aborting, journal_name, require_journal, status_of

CHUNK_BYTES_MAX: Final = 1 << 20
URL_TTL_S: Final = 60
PAGE_FRAGMENTS: Final = 1000
PAGE_FRAGMENTS_MAX: Final = 10_000


class ReadCalls:
    def __init__(self, client: AsyncClient, catalog: Catalog, headers: Headers) -> None:
        self._client = client
        self._catalog = catalog
        self._headers = headers

    async def read(self, request: pb.ReadRequest, context: Context) -> None:
        async with aborting(context):
            name, first = journal_name(request.journal), True
            if request.offset < -1 or not (
                request.end_offset == 0 or request.end_offset >= max(request.offset, 0)
            ):
                raise InvalidError("give an offset from -1, and an end_offset of 0 or not below it")
            try:
                await require_journal(self._catalog, name, reading=True)
                async with aclosing(_Read(self._client, name, request).replies()) as replies:
                    async for reply in replies:
                        if first:
                            reply.header.CopyFrom(self._headers(name))
                        first = False
                        await context.write(reply)
            except TidingsError as error:
                status, header = status_of(error), self._headers(name)
                await context.write(pb.ReadResponse(status=status, header=header, error=str(error)))

    async def list_fragments(
        self, request: pb.FragmentsRequest, context: Context
    ) -> pb.FragmentsResponse:
        async with aborting(context):
            name = journal_name(request.journal)
            _check_fragments_request(request)
            try:
                await require_journal(self._catalog, name, reading=True)
                extent = await self._client.extent(name)
            except TidingsError as error:
                status, header = status_of(error), self._headers(name)
                return pb.FragmentsResponse(status=status, header=header, error=str(error))
            fragments = [
                fragment
                for fragment in extent.stored
                if request.begin_mod_time <= fragment.mod_time
                and (not request.end_mod_time or fragment.mod_time <= request.end_mod_time)
            ]
            stored_end = Inventory(extent.stored[-1:], extent.markers).end
            if stored_end < extent.head and not request.end_mod_time:
                fragments.append(_unstored(name, stored_end, extent.head))
            rest = [each for each in fragments if each.begin >= request.next_page_token]
            limit = request.page_limit or PAGE_FRAGMENTS
            urls = await _sign(rest[:limit], request.signatureTTL.ToNanoseconds() / 1e9)
            return pb.FragmentsResponse(
                header=self._headers(name),
                fragments=[
                    pb.FragmentsResponse.Entry(spec=convert.fragment_to_wire(each), signed_url=url)
                    for each, url in zip(rest[:limit], urls, strict=True)
                ],
                next_page_token=rest[limit].begin if len(rest) > limit else 0,
            )


class _Read:
    """One call's replies: a description of a range, that range's content, and so on.

    gazctl takes turns between journals at the ends of ranges, so each must end where an append
    does. Files do, and so does the head; the chunks that we are given need not.
    """

    def __init__(self, client: AsyncClient, name: str, request: pb.ReadRequest) -> None:
        self._client, self._name, self._request = client, name, request
        self._offset = request.offset
        self._described = 0  # The end of the last range described.
        self._head = 0
        self._done = False

    async def replies(self) -> AsyncGenerator[pb.ReadResponse, None]:
        request = self._request
        self._head = await self._client.head(self._name)
        if self._offset == -1:
            self._offset = self._head
        unread = request.metadata_only or request.do_not_proxy or request.begin_mod_time
        if unread and self._offset < self._head and (fragment := await self._seek()):
            yield await self._describe(fragment)
        while not self._done and (request.block or self._offset < self._head):
            try:
                async with aclosing(self._copy()) as replies:
                    async for reply in replies:
                        yield reply
            except GapError as gap:  # Gazette's clients know a jump by the next range's offset.
                self._offset = self._described = gap.resume
        if not self._done:
            yield pb.ReadResponse(
                status=pb.OFFSET_NOT_YET_AVAILABLE, offset=self._offset, write_head=self._head
            )

    async def _seek(self) -> Fragment | None:
        """Pass over old files, and find the one at the offset without opening it."""
        for fragment in (await self._client.extent(self._name)).stored:
            if fragment.end <= self._offset:
                continue
            if fragment.begin > self._offset:
                break  # Reading will tell a pruned range from one that is not yet uploaded.
            if fragment.mod_time >= self._request.begin_mod_time:
                return fragment
            self._offset = fragment.end
        return None

    async def _copy(self) -> AsyncGenerator[pb.ReadResponse, None]:
        request = self._request
        stop = request.end_offset if request.end_offset > self._offset else None
        if not request.block:
            stop = min(stop or self._head, self._head)
        chunks = self._client.read(self._name, self._offset, end=stop, block=request.block)
        async with aclosing(chunks):
            async for chunk in chunks:
                while self._offset < chunk.offset + len(chunk.content):
                    if self._offset >= self._described:
                        if chunk.fragment and chunk.fragment.mod_time < request.begin_mod_time:
                            self._offset = chunk.fragment.end
                            return
                        yield await self._describe(chunk.fragment)
                    if not self._done:
                        yield self._content(chunk.content, self._offset - chunk.offset)
                    if self._done:
                        return

    async def _describe(self, fragment: Fragment | None) -> pb.ReadResponse:
        request, url = self._request, ""
        if fragment is None:
            if self._offset >= self._head:
                self._head = await self._client.head(self._name)
            fragment = _unstored(self._name, self._offset, self._head)
        elif request.do_not_proxy and _fetchable(fragment):
            (url,) = await _sign([fragment], URL_TTL_S)
        self._described, self._head = fragment.end, max(self._head, fragment.end)
        self._done = bool(url) or request.metadata_only or 0 < request.end_offset <= self._offset
        return pb.ReadResponse(
            offset=self._offset,
            write_head=self._head,
            fragment=convert.fragment_to_wire(fragment),
            fragment_url=url,
        )

    def _content(self, content: bytes, start: int) -> pb.ReadResponse:
        end = min(self._described, self._request.end_offset or self._described)
        size = min(CHUNK_BYTES_MAX, end - self._offset, len(content) - start)
        reply = pb.ReadResponse(offset=self._offset, content=bytes(content[start : start + size]))
        self._offset += size
        self._done = self._offset == self._request.end_offset
        return reply


def _unstored(name: str, begin: int, end: int) -> Fragment:
    return Fragment(name, begin, end, bytes(20), Codec.NONE)


def _fetchable(fragment: Fragment) -> bool:
    """Whether one of Gazette's clients, wherever it runs, could download and decode the file."""
    return fragment.codec != Codec.LZ4 and not fragment.store.startswith("file:")


async def _sign(fragments: Sequence[Fragment], ttl_s: float) -> list[str]:
    def sign(fragment: Fragment) -> str:
        if not (fragment.store and ttl_s):
            return ""
        return open_store(fragment.store).signed_url(fragment.key, ttl_s)

    return await asyncio.to_thread(lambda: list(map(sign, fragments)))


def _check_fragments_request(request: pb.FragmentsRequest) -> None:
    if not 0 <= request.page_limit <= PAGE_FRAGMENTS_MAX:
        raise InvalidError(f"page_limit is {request.page_limit}: give 0 to {PAGE_FRAGMENTS_MAX}")
    if 0 != request.end_mod_time < request.begin_mod_time:
        raise InvalidError("end_mod_time is before begin_mod_time: give a later one, or 0")
    if (
        request.HasField("signatureTTL")
        and not 1 <= request.signatureTTL.seconds <= convert.URL_TTL_S_MAX
    ):
        raise InvalidError("signatureTTL is out of range: give from 1 s to 7 days")
