"""A cluster's processes and brokers, and what is wrong with it. Ray is not asked."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, Final, TypeVar

import msgspec
import psutil

from ..actors.head import head_answers
from ..client.blocking import Client
from ..protocol.errors import NotAllowedError, TidingsError, UnavailableError
from ..protocol.labels import Selector
from ..protocol.routes import BrokerInfo, ClusterInfo, Journal
from . import processes
from .etcd_access import open_etcd
from .folder import NODE_KEY, Folder, Layout, Run, decode

T = TypeVar("T")

ANSWER_WAIT_S: Final = 10.0
NAMES_SHOWN_MAX: Final = 3

ProcessRow = dict[str, Any]  # role, id, zone and pid; a shard also has `primary`.


class BrokerStatus(msgspec.Struct, frozen=True):
    name: str
    zone: str
    pid: int
    grpc: str
    replicas: int  # Of how many journals it holds one,
    primaries: int  # and how many of those it leads.
    exiting: bool


class Status(msgspec.Struct, frozen=True):
    address: str
    grpc: str  # One broker's host:port.
    http: str  # One broker's URL.
    store: str
    processes: list[ProcessRow]
    brokers: list[BrokerStatus]  # By zone.
    journals: int
    warnings: list[str]

    def as_json(self) -> dict[str, object]:
        """What `up --json` and `status --json` print. Scripts depend on it."""
        names = ("address", "grpc", "http", "store", "processes")
        return {name: getattr(self, name) for name in names}


def journal_warnings(journals: Iterable[Journal], brokers: Sequence[BrokerInfo]) -> list[str]:
    short, narrow = [], []
    for journal in journals:
        members = journal.route.members
        if len(members) < (journal.spec.replication if journal.suspended_at is None else 1):
            short.append(f"{journal.name} ({len(members)} of {journal.spec.replication})")
        elif len(members) > 1 and len({member.zone for member in members}) == 1:
            narrow.append(f"{journal.name} (zone {members[0].zone})")
    warnings = []
    if short:
        warnings.append(
            f"journals are short of replicas, and take no appends meanwhile: {_some(short)}. "
            f"Brokers up: {len(brokers)}. Add one, or lower `replication` or widen `placement`."
        )
    if narrow:
        warnings.append(
            f"journals do not span zones, so losing that zone loses their tail: {_some(narrow)}. "
            "Add a broker in another zone, or widen `placement`."
        )
    return warnings


def _some(names: Sequence[str]) -> str:
    rest = len(names) - NAMES_SHOWN_MAX
    return ", ".join(names[:NAMES_SHOWN_MAX]) + (f" and {rest} more" if rest > 0 else "")


async def read_run(info: ClusterInfo) -> Run | None:
    """The record of the supervisor, if the cluster has one and it is on this machine."""
    etcd = open_etcd(info, ANSWER_WAIT_S)
    try:
        entry = await etcd.get(NODE_KEY)
    finally:
        await etcd.close()
    if entry is None:
        return None
    published = decode(entry.value, Run, f"etcd's key {NODE_KEY}")
    try:
        run = Folder(published.folder).run()  # It is written first, so it is never older.
    except PermissionError:
        return None
    return run if run and run.tag == published.tag else None


def status_of(address: str, folder: Folder | None) -> Status:
    """With the cluster's folder, this answers even while no broker does."""
    layout = folder.layout() if folder else None
    credentials = layout.security.credentials() if layout else None
    with contextlib.closing(Client(address, credentials=credentials)) as client:
        return client.run(gather_status(client, folder))


async def gather_status(client: Client, folder: Folder | None) -> Status:
    """Ask all parts at once. One that is silent becomes a warning, if anything else is known."""
    directory = client.core.directory
    warnings: list[str] = []

    async def attempt(work: Awaitable[T], lacking: str) -> T | None:
        try:
            return await asyncio.wait_for(work, ANSWER_WAIT_S)
        except (TimeoutError, TidingsError) as error:
            warnings.append(f"{lacking}: {str(error) or 'there was no answer in time.'}")
            return None

    run, layout = (folder.run(), folder.layout()) if folder else (None, None)
    info = await attempt(directory.describe(), "no broker could be asked")
    if info is None:
        if not (folder and run and layout):
            raise UnavailableError(warnings[0])
        tls = folder.etcd_tls(layout)
        paths = msgspec.structs.astuple(tls) if tls else ()
        info = ClusterInfo(layout.address, layout.store, (layout.etcd,), run.ray, (), paths)
    elif not info.etcd:
        raise NotAllowedError(f"{info.address} has only journals: try `tidings journals list`")
    listing, found, rows = await asyncio.gather(
        attempt(directory.list(Selector()), "journals could not be listed")
        if info.brokers
        else asyncio.sleep(0),
        asyncio.sleep(0, run) if run else attempt(read_run(info), "etcd could not be asked"),
        attempt(_consumer_rows(info), "consumers could not be listed"),
    )
    run, journals = found, listing.journals if listing else ()
    brokers = sorted(info.brokers, key=lambda broker: (broker.zone, broker.name))
    rows = [*_node_rows(run), *_broker_rows(brokers), *(rows or [])]
    if run:
        # etcd learns of a death a moment late, and a listed pid may be signalled.
        rows = [row for row in rows if processes.find(row["pid"], run.tag)]
        brokers = [broker for broker in brokers if processes.find(broker.pid, run.tag)]
        layout = layout or Folder(run.folder).layout()
        warnings += _node_warnings(run, layout, brokers) + _pause_warnings(rows)
    ray = run.ray if run else info.ray
    if not await asyncio.to_thread(head_answers, ray):
        warnings.append(
            f"Ray's head at {ray} does not answer. Appends and reads go on, but no actor is "
            "started or restarted. The supervisor replaces a dead one, and waits for a paused one."
        )
    scheme = "https" if info.address.startswith("https:") else "http"
    return Status(
        address=layout.address if layout else info.address,
        grpc=brokers[0].grpc if brokers else "",
        http=f"{scheme}://{brokers[0].http}" if brokers and brokers[0].http else "",
        store=info.store,
        processes=rows,
        brokers=[_broker_status(broker, journals) for broker in brokers],
        journals=len(journals),
        warnings=warnings + journal_warnings(journals, brokers),
    )


def _row(role: str, id: str, zone: str, pid: int) -> ProcessRow:
    return {"role": role, "id": id, "zone": zone, "pid": pid}


def _node_rows(run: Run | None) -> list[ProcessRow]:
    pids = run.pids if run else {}
    roles = {"etcd": "etcd", "head": "ray", "raylet": "ray"}
    return [_row(role, id, "", pids[id]) for id, role in roles.items() if id in pids]


def _broker_rows(brokers: Sequence[BrokerInfo]) -> list[ProcessRow]:
    return [
        *(_row("broker", each.name, each.zone, each.pid) for each in brokers),
        *(_row("replica", p.id, each.zone, p.pid) for each in brokers for p in each.pool),
    ]


async def _consumer_rows(info: ClusterInfo) -> list[ProcessRow]:
    from ..consumer.status import list_processes

    async with open_etcd(info) as etcd:
        return await list_processes(etcd)


def _broker_status(broker: BrokerInfo, journals: Sequence[Journal]) -> BrokerStatus:
    leads = [
        index == journal.route.primary
        for journal in journals
        for index, member in enumerate(journal.route.members)
        if member.broker == broker.name
    ]
    return BrokerStatus(
        broker.name, broker.zone, broker.pid, broker.grpc, len(leads), sum(leads), broker.exiting
    )


def _node_warnings(run: Run, layout: Layout | None, brokers: Sequence[BrokerInfo]) -> list[str]:
    logs, warnings = Folder(run.folder).logs, []
    if not processes.find(run.pids.get("supervisor", 0), run.tag):
        warnings.append(
            "the supervisor has been killed, so etcd and Ray would not be restarted. "
            f"Run `tidings up` on {run.folder}."
        )
    up = {broker.name for broker in brokers}
    if down := [plan.name for plan in (layout.brokers if layout else []) if plan.name not in up]:
        warnings.append(f"brokers are down: {_some(down)}. If that lasts, see the logs in {logs}.")
    return warnings


def _pause_warnings(rows: Sequence[ProcessRow]) -> list[str]:
    warnings = []
    for row in rows:
        try:
            paused = psutil.Process(row["pid"]).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            continue
        if paused:
            warnings.append(f"{row['role']} {row['id']} is paused: `kill -CONT {row['pid']}`.")
    return warnings
