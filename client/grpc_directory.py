"""The directory of a cluster, through whichever of its brokers answers."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from typing import Final, TypeVar

import grpc

from ..protocol.changes import validate_changes
from ..protocol.errors import (
    ConflictError,
    InvalidError,
    StoreError,
    TidingsError,
    UnavailableError,
)
from ..protocol.labels import Selector
from ..protocol.names import quote
from ..protocol.proto import cluster_pb2, convert
from ..protocol.proto import journal_pb2 as pb
from ..protocol.proto.cluster_pb2_grpc import ClusterStub
from ..protocol.proto.journal_pb2_grpc import JournalStub
from ..protocol.routes import Change, ClusterInfo, Journal, Listing

T = TypeVar("T")

TIMEOUT_S: Final = 15.0
FIRST_CONTACT_S: Final = 2.0  # Where nobody has ever listened, the address is probably wrong.
ATTEMPT_S: Final = 10.0
ATTEMPT_S_PER_CHANGE: Final = 0.01
CHECK_STORE_S: Final = 180.0  # Above a store's own retries, whose error says more.
PAUSE_S_MIN: Final = 0.05
PAUSE_S_MAX: Final = 1.0
LEARNT_MAX: Final = 32

_OPTIONS: Final = (
    ("grpc.max_receive_message_length", convert.MESSAGE_BYTES_MAX),
    ("grpc.max_send_message_length", convert.MESSAGE_BYTES_MAX),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 3000),  # Despite its name, how long a connect may take.
    # Pings find a paused broker, which would otherwise hold a watch for ever.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 2000),
    ("grpc.http2.max_pings_without_data", 0),
)
_RETRIED: Final = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
)
_NOBODY: Final = {"Connection refused": "connection refused", "errors resolving": "no such host"}
_ENDPOINT: Final = re.compile(r"(?:http://)?((?:[\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5}))/?", re.A)


def parse_address(address: str) -> list[str]:
    """The `host:port` of each broker in an address."""
    endpoints = []
    for part in address.split(","):
        found = _ENDPOINT.fullmatch(part.strip())
        if not found or not 0 < int(found[2]) < 1 << 16:
            raise InvalidError(
                f"{quote(address)} is not an address: give host:port, or several joined by commas"
            )
        endpoints.append(found[1])
    return list(dict.fromkeys(endpoints))


class GrpcDirectory:
    """Stays with one broker until it fails. Bound to the event loop that it is first used on."""

    def __init__(self, address: str, *, timeout_s: float = TIMEOUT_S) -> None:
        self._given = parse_address(address)
        self._learnt: dict[str, None] = {}  # The most recently seen come last.
        self._current = self._given[0]
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._timeout_s = timeout_s
        self._answered = False
        self._closed = False

    async def list(self, selector: Selector) -> Listing:
        request = pb.ListRequest(selector=convert.selector_to_wire(selector))

        async def attempt(channel: grpc.aio.Channel) -> Listing:
            call = JournalStub(channel).List(request, timeout=ATTEMPT_S)
            return self._listing([message async for message in call])

        return await self._retry(attempt)

    async def watch(self, selector: Selector) -> AsyncGenerator[Listing, None]:
        """Fails if no broker gives a first snapshot. After that it outlasts any outage."""
        listing = await self.list(selector)
        yield listing
        while True:
            endpoint = self._current
            try:
                async with aclosing(self._snapshots(endpoint, selector)) as snapshots:
                    async for snapshot in snapshots:
                        if _revisions(snapshot) != _revisions(listing):
                            listing = snapshot
                            yield listing
            except grpc.aio.AioRpcError as error:
                _raise_unless_retried(error, endpoint)
            self._leave(endpoint)
            await asyncio.sleep(PAUSE_S_MAX / 4)

    async def apply(self, changes: Sequence[Change]) -> int:
        validate_changes(changes)
        request = pb.ApplyRequest(changes=map(convert.change_to_wire, changes))
        if request.ByteSize() > convert.MESSAGE_BYTES_MAX:
            raise InvalidError(f"an apply is at most {convert.MESSAGE_BYTES_MAX} bytes: split it")
        timeout_s = ATTEMPT_S + ATTEMPT_S_PER_CHANGE * len(changes)
        # Safe to repeat, since a change that has already been made succeeds.
        reply = await self._retry(lambda to: JournalStub(to).Apply(request, timeout=timeout_s))
        if reply.status != pb.OK:
            raise ConflictError(reply.error or "a spec has changed: list it again, then apply")
        return reply.header.etcd.revision

    async def describe(self) -> ClusterInfo:
        request = cluster_pb2.DescribeRequest()
        reply = await self._retry(lambda to: ClusterStub(to).Describe(request, timeout=ATTEMPT_S))
        info = convert.cluster_from_wire(reply)
        self._learn(broker.grpc for broker in info.brokers)
        return info

    async def check_store(self, store: str, delete_prefix: str | None = None) -> None:
        """Raise StoreError unless a broker can use the store and, given a prefix, delete there."""
        request = pb.FragmentStoreHealthRequest(
            fragment_store=store,
            check_delete=delete_prefix is not None,
            check_delete_prefix=delete_prefix or "",
        )
        reply = await self._retry(
            lambda to: JournalStub(to).FragmentStoreHealth(request, timeout=CHECK_STORE_S)
        )
        if reply.status != pb.OK:
            raise StoreError(reply.store_health_error)

    async def close(self) -> None:
        self._closed = True
        while self._channels:
            await self._channels.popitem()[1].close()

    async def _snapshots(self, endpoint: str, selector: Selector) -> AsyncGenerator[Listing, None]:
        request = pb.ListRequest(selector=convert.selector_to_wire(selector), watch=True)
        call = JournalStub(self._channel(endpoint)).List(request)
        messages: list[pb.ListResponse] = []
        try:
            async for message in call:
                if messages and not message.journals:
                    yield self._listing(messages)
                    messages = []
                else:
                    messages.append(message)
        finally:
            call.cancel()

    def _listing(self, messages: Sequence[pb.ListResponse]) -> Listing:
        if not messages or messages[0].status != pb.OK:
            raise UnavailableError("the broker sent no listing: try again")
        journals: tuple[Journal, ...] = tuple(
            convert.journal_from_wire(entry) for message in messages for entry in message.journals
        )
        self._learn({peer.grpc for journal in journals for peer in journal.route.members})
        return Listing(journals, messages[0].header.etcd.revision)

    async def _retry(self, attempt: Callable[[grpc.aio.Channel], Awaitable[T]]) -> T:
        started, pause_s, reasons = time.monotonic(), PAUSE_S_MIN, {}
        while True:
            for _ in self._endpoints():
                endpoint = self._current
                try:
                    result = await attempt(self._channel(endpoint))
                except grpc.aio.AioRpcError as error:
                    _raise_unless_retried(error, endpoint)
                    reasons[endpoint] = _reason(error)
                    self._leave(endpoint)
                    if time.monotonic() - started > self._timeout_s + ATTEMPT_S:
                        break
                else:
                    self._answered = True
                    return result
            limit_s = self._timeout_s
            if not self._answered and all(why in _NOBODY.values() for why in reasons.values()):
                limit_s = min(limit_s, FIRST_CONTACT_S)
            if time.monotonic() - started + pause_s > limit_s:
                told = "; ".join(f"{where}: {why}" for where, why in reasons.items())
                raise UnavailableError(
                    f"no broker answered ({told}). Check the address, and the cluster with "
                    "`tidings status`; `tidings up` starts one."
                )
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, PAUSE_S_MAX)

    def _endpoints(self) -> Sequence[str]:
        return [*self._given, *sorted(self._learnt)]

    def _leave(self, endpoint: str) -> None:
        if self._current == endpoint:  # Else another call has already moved on.
            ring = self._endpoints()
            self._current = ring[(ring.index(endpoint) + 1) % len(ring) if endpoint in ring else 0]

    def _learn(self, endpoints: Iterable[str]) -> None:
        for endpoint in endpoints:
            if endpoint and endpoint not in self._given:
                self._learnt.pop(endpoint, None)
                self._learnt[endpoint] = None
        while len(self._learnt) > LEARNT_MAX:
            oldest = next(iter(self._learnt))
            del self._learnt[oldest]
            self._channels.pop(oldest, None)  # It closes once no call uses it.

    def _channel(self, endpoint: str) -> grpc.aio.Channel:
        if self._closed:
            raise TidingsError("this client is closed: connect again")
        if endpoint not in self._channels:
            self._channels[endpoint] = grpc.aio.insecure_channel(f"dns:///{endpoint}", _OPTIONS)
        return self._channels[endpoint]


def _revisions(listing: Listing) -> list[tuple[str, int]]:
    return [(journal.name, journal.mod_revision) for journal in listing.journals]


def _reason(error: grpc.aio.AioRpcError) -> str:
    details = error.details() or error.code().name
    return next((why for sign, why in _NOBODY.items() if sign in details), details)


def _raise_unless_retried(error: grpc.aio.AioRpcError, endpoint: str) -> None:
    if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
        raise InvalidError(error.details()) from None
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        raise InvalidError(f"{endpoint} is not a Tidings broker: check the address") from None
    if error.code() not in _RETRIED:
        raise TidingsError(f"the broker at {endpoint} failed: {_reason(error)}") from None
