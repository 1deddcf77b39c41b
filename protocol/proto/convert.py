"""Our types as protobuf messages, and back.

Gazette's clients validate every message and reject a whole listing for one value they do not
know. Such a value therefore travels in a field of our own, with a valid stand-in in Gazette's.
"""

import re
import struct
from enum import IntEnum
from typing import Any, Final, TypeVar, cast

import msgspec
from google.protobuf.duration_pb2 import Duration
from msgspec.structs import asdict

from ..errors import InvalidError
from ..fragments import Fragment
from ..labels import Labels, Selector, Term, make_labels
from ..routes import BrokerInfo, Change, ClusterInfo, Journal, Peer, Process, Route
from ..specs import Codec, Flags, FragmentSpec, JournalSpec, within
from . import cluster_pb2
from . import journal_pb2 as pb

MESSAGE_BYTES_MAX: Final = 16 << 20  # Set on every channel and server; also gazctl's limit.
GAZETTE_FLUSH_S_MIN: Final = 60
# To `gazctl journals prune`, a retention of 0 means every file. This means none.
FOR_EVER_S: Final = 100 * 365 * 86_400
URL_TTL_S_MAX: Final = 7 * 86_400  # S3's own limit.

_SHA1: Final = struct.Struct(">QQI")
_DEFAULT: Final = JournalSpec("")

E = TypeVar("E", bound=IntEnum)


def labels_to_wire(labels: Labels) -> pb.LabelSet:
    return pb.LabelSet(labels=[pb.Label(name=name, value=value) for name, value in labels])


def labels_from_wire(message: pb.LabelSet) -> Labels:
    return make_labels((label.name, label.value) for label in message.labels)


def selector_to_wire(selector: Selector) -> pb.LabelSelector:
    include, exclude = (
        pb.LabelSet(labels=[pb.Label(**asdict(term)) for term in sorted(terms)])
        for terms in (selector.include, selector.exclude)
    )
    return pb.LabelSelector(include=include, exclude=exclude)


def selector_from_wire(message: pb.LabelSelector) -> Selector:
    include, exclude = (
        [Term(label.name, label.value, label.prefix) for label in side.labels]
        for side in (message.include, message.exclude)
    )
    with within("selector"):
        return Selector.of(include, exclude)


def spec_to_wire(spec: JournalSpec) -> pb.JournalSpec:
    fragment = spec.fragment
    codec, exact_codec = _codec_to_wire(fragment.compression_codec)
    flush_s = _flush_stand_in(fragment.flush_interval)
    return pb.JournalSpec(
        name=spec.name,
        replication=spec.replication,
        labels=labels_to_wire(spec.labels),
        fragment=pb.JournalSpec.Fragment(
            length=fragment.length,
            compression_codec=codec,
            stores=fragment.stores,
            refresh_interval=duration_to_wire(fragment.refresh_interval),
            retention=duration_to_wire(fragment.retention or FOR_EVER_S),
            flush_interval=duration_to_wire(flush_s),
            path_postfix_template=fragment.path_postfix_template,
        ),
        flags=spec.flags,
        max_append_rate=spec.max_append_rate,
        extras=pb.JournalSpec.Extras(
            fsync=spec.fsync,
            dedicated=spec.dedicated,
            placement=spec.placement,
            schema=spec.schema,
            exact_codec=exact_codec,
            exact_flush_interval=(
                None
                if flush_s == fragment.flush_interval
                else duration_to_wire(fragment.flush_interval)
            ),
        ),
    )


def spec_from_wire(message: pb.JournalSpec, stored: JournalSpec | None = None) -> JournalSpec:
    """A sender that knows nothing of extras, such as `gazctl edit`, keeps those of `stored`."""
    given, usual, extras = message.fragment, _DEFAULT.fragment, message.extras
    if stored and not message.HasField("extras"):
        extras = spec_to_wire(stored).extras
    # An exact value holds only while its stand-in does: a sender may have edited that.
    codec = given.compression_codec or usual.compression_codec
    if extras.exact_codec == pb.LZ4 and codec == pb.ZSTANDARD:
        codec = pb.LZ4
    flush_s = seconds_from_wire(given, "flush_interval", usual.flush_interval)
    if flush_s == GAZETTE_FLUSH_S_MIN:
        flush_s = seconds_from_wire(extras, "exact_flush_interval", flush_s)
    retention_s = seconds_from_wire(given, "retention")
    with within(f"journal {message.name[:512]!r}"):
        return JournalSpec(
            name=message.name,
            replication=message.replication or _DEFAULT.replication,
            labels=labels_from_wire(message.labels),
            fragment=FragmentSpec(
                length=given.length or usual.length,
                compression_codec=_member(Codec, codec, "fragment.compression_codec"),
                stores=tuple(given.stores),
                refresh_interval=seconds_from_wire(given, "refresh_interval")
                or usual.refresh_interval,
                retention=0 if retention_s == FOR_EVER_S else retention_s,
                flush_interval=flush_s,
                path_postfix_template=given.path_postfix_template,
            ),
            flags=_member(Flags, message.flags, "flags"),
            max_append_rate=message.max_append_rate,
            fsync=extras.fsync if extras.HasField("fsync") else None,
            dedicated=extras.dedicated,
            placement=extras.placement,
            schema=extras.schema,
        )


def change_to_wire(change: Change) -> pb.ApplyRequest.Change:
    return pb.ApplyRequest.Change(
        expect_mod_revision=change.expect_mod_revision,
        upsert=spec_to_wire(change.upsert) if change.upsert else None,
        delete=change.delete,
        force=change.force,
    )


def change_from_wire(message: pb.ApplyRequest.Change, stored: JournalSpec | None) -> Change:
    upsert = spec_from_wire(message.upsert, stored) if message.HasField("upsert") else None
    return Change(message.expect_mod_revision, upsert, message.delete, message.force)


def process_id(zone: str, broker: str, endpoint: str) -> pb.ProcessSpec.ID:
    """Gazette's clients keep a connection for each id, so a broker's id changes with its port."""
    suffix = f"{_token(broker)[:100]}.port-{endpoint.rpartition(':')[2]}"
    return pb.ProcessSpec.ID(zone=_token(zone)[:32] or "-", suffix=suffix)


def wire_order(route: Route) -> list[int]:
    """The members' indexes, in the order that Gazette's clients require."""
    return _in_order([process_id(peer.zone, peer.broker, peer.grpc) for peer in route.members])


def _in_order(ids: list[pb.ProcessSpec.ID]) -> list[int]:
    return sorted(range(len(ids)), key=lambda index: (ids[index].zone, ids[index].suffix))


def route_to_wire(route: Route, scheme: str = "http") -> pb.Route:
    ids = [process_id(peer.zone, peer.broker, peer.grpc) for peer in route.members]
    order = _in_order(ids)
    return pb.Route(
        members=[ids[index] for index in order],
        primary=order.index(route.primary) if route.primary >= 0 else -1,
        endpoints=[f"{scheme}://{route.members[index].grpc}" for index in order],
        peers=[
            pb.Route.Peer(**asdict(peer), primary=index == route.primary)
            for index, peer in enumerate(route.members)
        ],
    )


def route_from_wire(message: pb.Route) -> Route:
    peers = message.peers
    if not peers:  # Gazette's.
        pairs = zip(message.members, message.endpoints, strict=False)
        members = tuple(
            Peer(id.suffix, id.zone, 0, id.suffix, "", url.partition("://")[2]) for id, url in pairs
        )
        return Route(members, message.primary if 0 <= message.primary < len(members) else -1)
    return Route(
        tuple(Peer(p.broker, p.zone, p.slot, p.process, p.link, p.grpc) for p in peers),
        next((index for index, peer in enumerate(peers) if peer.primary), -1),
    )


def journal_to_wire(journal: Journal, scheme: str = "http") -> pb.ListResponse.Journal:
    spec = spec_to_wire(journal.spec)
    if journal.suspended_at is not None:
        spec.suspend.level, spec.suspend.offset = spec.suspend.PARTIAL, journal.suspended_at
    return pb.ListResponse.Journal(
        spec=spec,
        mod_revision=journal.mod_revision,
        create_revision=journal.create_revision,
        route=route_to_wire(journal.route, scheme),
    )


def journal_from_wire(message: pb.ListResponse.Journal, linked: bool = True) -> Journal:
    spec, route = spec_from_wire(message.spec), route_from_wire(message.route)
    suspended_at = message.spec.suspend.offset if message.spec.suspend.level else None
    return Journal(spec, message.mod_revision, message.create_revision, route, suspended_at, linked)


def fragment_to_wire(fragment: Fragment) -> pb.Fragment:
    codec, exact_codec = _codec_to_wire(fragment.codec)
    part1, part2, part3 = _SHA1.unpack(fragment.sha1)
    return pb.Fragment(
        journal=fragment.journal,
        begin=fragment.begin,
        end=fragment.end,
        sum=pb.SHA1Sum(part1=part1, part2=part2, part3=part3),
        compression_codec=codec,
        exact_codec=exact_codec,
        backing_store=fragment.store,
        mod_time=fragment.mod_time,
        path_postfix=fragment.postfix,
    )


def fragment_from_wire(message: pb.Fragment) -> Fragment:
    return Fragment(
        message.journal,
        message.begin,
        message.end,
        _SHA1.pack(message.sum.part1, message.sum.part2, message.sum.part3),
        _member(Codec, message.exact_codec or message.compression_codec, "compression_codec"),
        message.backing_store,
        message.path_postfix,
        message.mod_time,
    )


def cluster_to_wire(info: ClusterInfo) -> cluster_pb2.DescribeResponse:
    return cluster_pb2.DescribeResponse(**msgspec.to_builtins(info))


def cluster_from_wire(message: cluster_pb2.DescribeResponse) -> ClusterInfo:
    brokers = []
    for b in message.brokers:
        pool = tuple(Process(p.id, p.slot, p.pid, p.link, p.journal) for p in b.pool)
        where = b.name, b.zone, b.region, b.host, b.pid, b.grpc, b.http
        brokers.append(BrokerInfo(*where, pool, b.exiting, b.machine))
    etcd, tls = tuple(message.etcd), tuple(message.etcd_tls)
    return ClusterInfo(message.address, message.store, etcd, message.ray, tuple(brokers), tls)


def _codec_to_wire(
    codec: Codec,
) -> tuple["pb.CompressionCodec.ValueType", "pb.CompressionCodec.ValueType"]:
    if codec == Codec.LZ4:
        return pb.ZSTANDARD, pb.LZ4
    return cast("pb.CompressionCodec.ValueType", codec.value), pb.INVALID


def _flush_stand_in(seconds: float) -> float:
    return max(seconds, GAZETTE_FLUSH_S_MIN) if seconds else 0


def duration_to_wire(seconds: float) -> Duration:
    whole, nanos = divmod(round(seconds % 1 * 10**9), 10**9)
    return Duration(seconds=int(seconds) + whole, nanos=nanos)


def seconds_from_wire(message: Any, field: str, default: float = 0) -> float:
    if not message.HasField(field):
        return default
    duration: Duration = getattr(message, field)
    return (duration.seconds * 10**9 + duration.nanos) / 10**9


def _member(kind: type[E], number: int, field: str) -> E:
    try:
        return kind(number)
    except ValueError:
        choices = ", ".join(f"{member.value} ({member.name})" for member in kind)
        raise InvalidError(f"{field}: {number} is unknown: use one of {choices}") from None


def _token(text: str) -> str:
    return re.sub(r"[^\w\-+/.]", "-", text, flags=re.ASCII)
