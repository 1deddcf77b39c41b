"""Append over gRPC. Content is received whole before any of it is passed on."""

import asyncio
import hashlib
from typing import Final

from ..client.core import AsyncClient
from ..protocol.errors import (
    HeadLostError,
    InvalidError,
    NotAllowedError,
    RegisterMismatchError,
    TidingsError,
    UnavailableError,
)
from ..protocol.fragments import Fragment
from ..protocol.frames import APPEND_BYTES_MAX, Appended, Terms
from ..protocol.proto import convert
from ..protocol.proto import journal_pb2 as pb
from ..protocol.specs import Codec
from .catalog import Catalog
from .grpc_replies import Context, Headers, aborting, journal_name, require_journal, status_of

RECEIVE_S_MAX: Final = 120.0
HELD_BYTES_MAX: Final = 4 * APPEND_BYTES_MAX  # For all of this broker's calls together.
HASH_INLINE_BYTES_MAX: Final = 256 << 10


class AppendCalls:
    def __init__(self, client: AsyncClient, catalog: Catalog, headers: Headers) -> None:
        self._client = client
        self._catalog = catalog
        self._headers = headers
        self._held_bytes = 0

    async def append(self, _requests: object, context: Context) -> pb.AppendResponse:
        async with aborting(context):
            deadline = asyncio.get_running_loop().time() + RECEIVE_S_MAX
            first = await _next(context, deadline)
            if first is None or first.content:
                raise InvalidError("an append's first message names the journal and has no content")
            name, content = journal_name(first.journal), bytearray()
            try:
                # Refusing any sooner would reach a grpc.aio sender as a failed write, unexplained.
                chunks = await self._receive(context, content, deadline)
                appended = await self._append(name, bytes(content), first)
                sha1 = await _sha1(content)
            except TidingsError as error:
                return self._refusal(name, error)
            finally:
                self._held_bytes -= len(content)
            commit = Fragment(name, appended.begin, appended.end, sha1, Codec.NONE)
            return pb.AppendResponse(
                header=self._headers(name),
                commit=convert.fragment_to_wire(commit),
                registers=convert.labels_to_wire(appended.registers),
                total_chunks=chunks,
            )

    async def _receive(self, context: Context, content: bytearray, deadline: float) -> int:
        """Fill `content` and count its messages.

        gRPC shows a lost client as the end of its stream, so only an empty message commits.
        """
        chunks, ended = 0, False
        while (message := await _next(context, deadline)) is not None:
            chunk = message.content
            message.ClearField("content")
            if ended or message.ListFields():
                raise InvalidError(
                    "after its first message an append has only content, then one empty message: "
                    "nothing was written"
                )
            if len(content) + len(chunk) > APPEND_BYTES_MAX:
                raise InvalidError(
                    f"an append is at most {APPEND_BYTES_MAX >> 20} MiB, and nothing was written: "
                    "send it as several"
                )
            if self._held_bytes + len(chunk) > HELD_BYTES_MAX:
                raise UnavailableError(
                    "this broker is receiving too many large appends, and nothing was written: "
                    "try again"
                )
            self._held_bytes += len(chunk)
            content += chunk
            chunks, ended = chunks + 1, not chunk
        if not ended:
            raise InvalidError(
                "the append was cut off, and nothing was written: end it with an empty message"
            )
        return chunks

    async def _append(self, name: str, content: bytes, first: pb.AppendRequest) -> Appended:
        await require_journal(self._catalog, name, reading=False)
        if content and first.suspend >= pb.AppendRequest.SUSPEND_IF_FLUSHED:
            raise NotAllowedError("an append in this suspend mode has no content: leave it out")
        try:
            return await self._client.append(name, content, _terms(first))
        except HeadLostError:
            if first.suspend != pb.AppendRequest.SUSPEND_KEEP:
                raise
        await self._client.reset_head(name)  # This is how `gazctl journals reset-head` asks.
        return await self._client.append(name, b"")

    def _refusal(self, name: str, error: TidingsError) -> pb.AppendResponse:
        status = status_of(error)
        reply = pb.AppendResponse(status=status, header=self._headers(name), error=str(error))
        if isinstance(error, RegisterMismatchError):
            reply.registers.CopyFrom(convert.labels_to_wire(error.registers))
        if status == pb.FRAGMENT_STORE_UNHEALTHY:
            reply.store_health_error = str(error)
        return reply


async def _next(context: Context, deadline: float) -> pb.AppendRequest | None:
    try:
        async with asyncio.timeout_at(deadline):
            message = await context.read()
    except TimeoutError:
        raise InvalidError(
            f"the append took over {RECEIVE_S_MAX:g} s to arrive, and nothing was written: "
            "start it once its content is ready"
        ) from None
    return message if isinstance(message, pb.AppendRequest) else None


def _terms(first: pb.AppendRequest) -> Terms:
    if first.offset < 0:
        raise InvalidError(f"offset {first.offset} is negative: give 0 for no check")
    checked = first.HasField("check_registers")
    return Terms(
        offset=first.offset or None,
        check=convert.selector_from_wire(first.check_registers) if checked else None,
        union=convert.labels_from_wire(first.union_registers),
        subtract=convert.labels_from_wire(first.subtract_registers),
        lenient=True,
    )


async def _sha1(content: bytearray) -> bytes:
    if len(content) <= HASH_INLINE_BYTES_MAX:
        return hashlib.sha1(content).digest()
    return (await asyncio.to_thread(hashlib.sha1, content)).digest()
