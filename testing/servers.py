"""A real etcd, and real brokers on it inside this process, with no Ray."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..broker.replica_service import ReplicaService
from ..broker.service import BrokerService
from ..cluster import processes
from ..cluster.etcd_node import LOCAL, EtcdNode
from ..cluster.folder import HOST, Folder
from ..cluster.layout import ZONES
from ..cluster.ports import Ports
from ..cluster.programs import program
from ..protocol.routes import Process
from ..runtime.loop import LoopThread, shared_loop
from ..runtime.settings import LEASE_S, Settings

# Far longer than a test's own code, or a debugger, usually keeps the brokers from running.
TEST_LEASE_S = 12 * LEASE_S


class InProcessSpawner:
    def __init__(self, settings: Settings) -> None:
        self.running: dict[str, tuple[ReplicaService, asyncio.Task[None]]] = {}
        self._settings = settings

    async def start(self, slot: int, journal: str = "") -> Process:
        service = ReplicaService(self._settings, slot, journal)
        process = await service.start()
        self.running[process.id] = service, asyncio.create_task(service.run())
        return process

    async def kill(self, process: Process) -> None:
        await self.end(process.id)

    async def end(self, process_id: str) -> None:
        if found := self.running.pop(process_id, None):
            found[1].cancel()
            await asyncio.wait([found[1]])


@contextmanager
def run_etcd(path: Path) -> Iterator[str]:
    """Gives its `host:port`."""
    folder, ports = Folder(path), Ports()
    folder.logs.mkdir(parents=True)
    client, peer = ports.reserve(0), ports.reserve(0)
    urls = f"http://{HOST}:{client}", f"http://{HOST}:{peer}"
    node = EtcdNode(program("etcd"), folder, *urls, None, LOCAL)
    try:
        shared_loop().run(node.start())
        yield f"{HOST}:{client}"
    finally:
        shared_loop().run(processes.kill(node.process))
        if node.process:
            node.process.wait()
        ports.release(client, peer)


@contextmanager
def run_brokers(path: Path, etcd: str) -> Iterator[str]:
    """One in each zone, as in a local cluster. Gives their address."""

    async def start(zone: str) -> str:
        settings = Settings(
            etcd=(etcd,),
            ray="",
            store=Folder(path).store_url,
            address="",
            zone=zone,
            name=f"broker-{zone}",
            directory=str(path / zone),
            lease_s=TEST_LEASE_S,
        )
        service = BrokerService(settings, InProcessSpawner(settings))
        running.append(asyncio.create_task(service.run()))
        return (await service.ready()).grpc

    running: list[asyncio.Task[None]] = []
    thread = LoopThread("brokers")  # Its end cancels them.
    try:
        yield ",".join(thread.run(start(zone)) for zone in ZONES)
    finally:
        thread.stop()
