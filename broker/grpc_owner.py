"""Keeping a gRPC port that has no keys for the user who started the broker.

gRPC tells a handler nothing of its connection but the caller's address, and another user may have
that address next. So the kernel is asked at each call, not once for the connection.
"""

import inspect
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, Final
from urllib.parse import unquote

import grpc

from ..runtime.peers import STRANGER, Sockets
from .grpc_replies import Context

CONNECTIONS_KEPT: Final = 4096
_KINDS: Final = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


class OwnerOnly(grpc.aio.ServerInterceptor):
    def __init__(self, host: str, secure: bool) -> None:
        self.port = 0  # Set once it is bound.
        self._host = socket.gethostbyname(host) if ":" not in host else host
        self._secure = secure
        self._sockets = Sockets()
        self._known: set[int] = set()
        self._handlers: dict[str, Any] = {}

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        method = handler_call_details.method
        if method not in self._handlers:
            if (handler := await continuation(handler_call_details)) is None:
                return None
            kind = next(kind for kind in _KINDS if getattr(handler, kind))
            self._handlers[method] = handler._replace(**{kind: self._guard(getattr(handler, kind))})
        return self._handlers[method]

    def _guard(self, serve: Any) -> Any:
        async def call(request: object, context: Context) -> object:
            await self._admit(context)
            return await serve(request, context)

        async def stream(request: object, context: Context) -> AsyncIterator[object]:
            await self._admit(context)
            async with aclosing(serve(request, context)) as replies:
                async for reply in replies:
                    yield reply

        return stream if inspect.isasyncgenfunction(serve) else call

    async def _admit(self, context: Context) -> None:
        family, _, address = context.peer().partition(":")
        host, _, port = address.rpartition(":")
        own = self._host
        if family == "ipv6":
            host, own = unquote(host).strip("[]"), "::1"
        holder = self._sockets.holder((host, int(port)), (own, self.port))
        if holder is None or not holder.is_us or (self._secure and _is_from_page(context)):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, STRANGER)
        elif holder.id not in self._known:
            # The call may have come on an earlier connection from that address, which another
            # user has reset since. Then nothing can be sent, and it ends here.
            await context.send_initial_metadata(())
            if len(self._known) >= CONNECTIONS_KEPT:
                self._known.clear()
            self._known.add(holder.id)


def _is_from_page(context: Context) -> bool:
    """Browsers speak HTTP/2 only over TLS, and name a page's origin in each POST."""
    pairs: Any = context.invocation_metadata() or ()
    return any(name == "origin" for name, _ in pairs)
