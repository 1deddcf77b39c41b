"""What every gRPC handler shares: headers, and the one mapping from errors to statuses."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Final

import grpc

from ..protocol import errors
from ..protocol.proto import convert
from ..protocol.proto import journal_pb2 as pb
from ..protocol.routes import Route
from ..protocol.specs import validate_name
from ..runtime.settings import Settings
from .catalog import Catalog

DETAILS_BYTES_MAX: Final = 2000  # Escaped, it must fit in the 8 KiB that peers allow for metadata.

Context = grpc.aio.ServicerContext[Any, Any]

_STATUSES: Final = (
    (errors.NotFoundError, pb.JOURNAL_NOT_FOUND),
    (errors.InsufficientBrokersError, pb.INSUFFICIENT_JOURNAL_BROKERS),
    (errors.ConflictError, pb.ETCD_TRANSACTION_FAILED),
    (errors.NotAllowedError, pb.NOT_ALLOWED),
    (errors.OffsetMismatchError, pb.WRONG_APPEND_OFFSET),
    (errors.HeadLostError, pb.INDEX_HAS_GREATER_OFFSET),
    (errors.RegisterMismatchError, pb.REGISTER_MISMATCH),
    (errors.StoreBehindError, pb.FRAGMENT_STORE_UNHEALTHY),
)
_CODES: Final = (
    (errors.InvalidError, grpc.StatusCode.INVALID_ARGUMENT),
    (errors.UnavailableError, grpc.StatusCode.UNAVAILABLE),
    (errors.DamagedError, grpc.StatusCode.DATA_LOSS),
)


def status_of(error: errors.TidingsError) -> "pb.Status.ValueType":
    """The status that reports `error` in a reply. Raises it again if there is none."""
    for kind, status in _STATUSES:
        if isinstance(error, kind):
            return status
    raise error


@asynccontextmanager
async def aborting(context: Context) -> AsyncIterator[None]:
    """End the call with the gRPC code for any error that no reply has reported."""
    try:
        yield
    except errors.TidingsError as error:
        codes = (code for kind, code in _CODES if isinstance(error, kind))
        await context.abort(
            next(codes, grpc.StatusCode.UNKNOWN),
            str(error).encode(errors="replace")[:DETAILS_BYTES_MAX].decode(errors="ignore"),
        )


def journal_name(requested: str) -> str:
    """Gazette's clients may add `;metadata` to a name, which brokers ignore."""
    return requested.partition(";")[0]


async def require_journal(catalog: Catalog, name: str, *, reading: bool) -> None:
    """Only a refusal needs etcd to confirm it, so known journals are served through an outage."""
    validate_name(name)
    spec = catalog.spec(name)
    if spec is None or (reading and not spec.readable):
        await catalog.mirror.sync()
        spec = catalog.spec(name)
    if spec is None:
        raise errors.NotFoundError(f"there is no journal {name}: apply its spec first")
    if reading and not spec.readable:
        raise errors.NotAllowedError(f"journal {name} is write-only: change its flags to read it")


class Headers:
    """Gazette's clients want a header with etcd's identity on every reply, failures included."""

    def __init__(self, settings: Settings, catalog: Catalog, port: int) -> None:
        self._catalog = catalog
        self._id = convert.process_id(settings.zone, settings.name, f"{settings.host}:{port}")

    def __call__(self, journal: str = "", revision: int = 0) -> pb.Header:
        cluster_id, member_id, raft_term = self._catalog.etcd.identity
        return pb.Header(
            process_id=self._id,
            route=convert.route_to_wire(self._catalog.route(journal) if journal else Route()),
            etcd=pb.Header.Etcd(
                cluster_id=cluster_id,
                member_id=member_id,
                raft_term=raft_term,
                revision=revision or self._catalog.mirror.revision,
            ),
        )
