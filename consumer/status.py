"""What etcd says of each shard and of the processes that run it."""

from typing import Any

import msgspec

from ..allocator.etcd import Etcd
from ..allocator.mirror import Mirror
from ..allocator.placement import Assignment, Placement
from ..protocol.errors import NotFoundError
from .specs import (
    APPS_PREFIX,
    AppSpec,
    Report,
    ShardSpec,
    Skip,
    WorkerInfo,
    decode_app,
    decode_report,
    decode_shard,
    validate_app,
)


class ReplicaStatus(msgspec.Struct, frozen=True):
    broker: str
    zone: str
    primary: bool
    state: str  # starting, backfill, standby, primary, retrying or failed.
    error: str
    pid: int  # 0 until its process has started.
    digest: str = ""  # Of the code that its process runs.
    log_bytes_left: int = 0  # In backfill, how much of the recovery log it has yet to read.
    paused: bool = False  # A primary that has obeyed a pause.
    stop: Skip | None = None  # The record or gap at which it has stopped for good.


class ShardStatus(msgspec.Struct, frozen=True):
    id: str
    sources: tuple[str, ...]
    hot_standbys: int
    replicas: tuple[ReplicaStatus, ...]  # The primary first.
    digest: str = ""  # Of the code that it is to run.
    paused: bool = False  # It is to take no input.

    @property
    def primary(self) -> ReplicaStatus | None:
        return next((replica for replica in self.replicas if replica.primary), None)

    @property
    def state(self) -> str:
        return self.primary.state if self.primary else "unassigned"


async def read_app(etcd: Etcd, name: str) -> AppSpec:
    validate_app(name)
    if (stored := await etcd.get(APPS_PREFIX + name)) is None:
        raise NotFoundError(f"no application is named {name!r}: see `tidings shards list`")
    return decode_app(stored.value)


async def read_apps(etcd: Etcd) -> list[AppSpec]:
    return [decode_app(stored.value) for stored in (await etcd.range(APPS_PREFIX))[0]]


async def read_placement(etcd: Etcd, app: AppSpec) -> Placement[ShardSpec]:
    mirror = Mirror(etcd, app.prefix)
    await mirror.load()
    return Placement(mirror, app.prefix, decode_shard)


def current_report(app: AppSpec, assignment: Assignment) -> Report:
    """A process that still runs earlier code is about to be replaced, so it does not count."""
    report = decode_report(assignment.status)
    return report if report.digest in ("", app.code.digest) else Report()


def shard_statuses(app: AppSpec, placement: Placement[ShardSpec]) -> list[ShardStatus]:
    statuses = []
    for id, item in sorted(placement.items.items()):
        replicas = []
        for assignment in sorted(placement.assignments(id), key=lambda held: not held.primary):
            if member := placement.members.get(assignment.member):
                report = current_report(app, assignment)
                health, state = report.health, str(report.health.phase)
                if health.error:
                    state = "failed" if health.stuck else "retrying"
                replicas.append(
                    ReplicaStatus(
                        member.name,
                        member.zone,
                        assignment.primary,
                        state,
                        health.error,
                        report.pid,
                        report.digest,
                        health.log_bytes_left,
                        health.paused,
                        health.stop,
                    )
                )
        spec = item.value
        statuses.append(
            ShardStatus(
                id, spec.sources, spec.hot_standbys, tuple(replicas), spec.code.digest, spec.paused
            )
        )
    return statuses


async def list_processes(etcd: Etcd) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for app in await read_apps(etcd):
        placement = await read_placement(etcd, app)
        for name, member in sorted(placement.members.items()):
            pid = msgspec.json.decode(member.info, type=WorkerInfo).pid
            id = f"{app.name}/{name}"
            found.append({"role": "worker", "id": id, "zone": member.zone, "pid": pid})
        found += (
            {"role": "shard", "id": shard.id, "zone": r.zone, "pid": r.pid, "primary": r.primary}
            for shard in shard_statuses(app, placement)
            for r in shard.replicas
            if r.pid
        )
    return found
