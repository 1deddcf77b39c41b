"""Append over gRPC."""

import asyncio

from ..client.core import AsyncClient
from ..protocol.errors import (
    HeadLostError,
    InvalidError,
    NotAllowedError,
    RegisterMismatchError,
    TidingsError,
)
from ..protocol.fragments import Fragment
from ..protocol.frames import Appended, Terms
from ..protocol.proto import convert
from ..protocol.proto import journal_pb2 as pb
from ..protocol.specs import Codec
from .catalog import Catalog
from .grpc_replies import Context, Headers, aborting, journal_name, require_journal, status_of
from .intake import RECEIVE_S_MAX, Body, Intake, sha1


class AppendCalls:
    def __init__(
        self, client: AsyncClient, catalog: Catalog, headers: Headers, intake: Intake
    ) -> None:
        self._client = client
        self._catalog = catalog
        self._headers = headers
        self._intake = intake

    async def append(self, _requests: object, context: Context) -> pb.AppendResponse:
        async with aborting(context):
            deadline = asyncio.get_running_loop().time() + RECEIVE_S_MAX
            first = await _next(context, deadline)
            if first is None or first.content:
                raise InvalidError("an append's first message names the journal and has no content")
            name = journal_name(first.journal)
            try:
                # Refusing any sooner would reach a grpc.aio sender as a failed write, unexplained.
                with self._intake.holding() as body:
                    chunks = await self._receive(context, body, deadline)
                    appended = await self._append(name, bytes(body.content), first)
                    digest = await sha1(body.content)
            except TidingsError as error:
                return self._refusal(name, error)
            commit = Fragment(name, appended.begin, appended.end, digest, Codec.NONE)
            return pb.AppendResponse(
                header=self._headers(name),
                commit=convert.fragment_to_wire(commit),
                registers=convert.labels_to_wire(appended.registers),
                total_chunks=chunks,
            )

    async def _receive(self, context: Context, body: Body, deadline: float) -> int:
        """Fill `body` and count its messages.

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
            body.add(chunk)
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
