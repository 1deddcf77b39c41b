"""What the soak does to real processes. Each fault lasts for a while, and then heals."""

import asyncio
import contextlib
import shutil
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR1

from tests.soak import store_proxy
from tests.soak.hosts import signal_all
from tidings.protocol.errors import UnavailableError

LOCAL = (
    *("kill_process", "kill_host", "kill_everything", "replace_disk", "stop_broker"),
    *("pause_process", "pause_host", "kill_primary_in_flight", "kill_followers_in_flight"),
    *("restart_etcd", "pause_etcd", "fail_store"),
)
PARTITIONS = ("cut_link", "cut_from_etcd", "isolate_host")


class Faults:
    def __init__(self, soak):
        self.soak = soak
        self.random = soak.random
        self._unlucky = self.random.choice(soak.hosts)  # The only one ever to lose its disk.
        self._etcd_turn = asyncio.Lock()

    def _host(self):
        return self.random.choice(self.soak.hosts)

    def _process(self):
        processes = self._host().processes()
        return self.random.sample(processes, min(len(processes), 1))

    async def _last(self):
        await asyncio.sleep(self.soak.lease_s * self.random.choice([0.1, 0.5, 1.3, 2.5]))

    @contextlib.contextmanager
    def _down(self, *hosts):
        for host in hosts:
            host.held_down += 1
        try:
            yield
        finally:
            for host in hosts:
                host.held_down -= 1

    @contextlib.contextmanager
    def _paused(self, processes):
        signal_all(processes, SIGSTOP)
        try:
            yield
        finally:
            signal_all(processes, SIGCONT)

    async def _cut(self, host, targets):
        network, address = self.soak.network, host.settings.host
        for target in targets:
            network.cut(address, target)
        await self._last()
        for target in targets:
            network.mend(address, target)

    async def kill_process(self):
        signal_all(self._process(), SIGKILL)

    async def kill_host(self):
        with self._down(host := self._host()):
            signal_all(host.processes(), SIGKILL)
            await self._last()

    async def kill_everything(self):
        with self._down(*self.soak.hosts):
            everyone = [process for host in self.soak.hosts for process in host.processes()]
            with self._paused(everyone):  # So that none reacts to another's death.
                signal_all(everyone, SIGKILL)
            await self.restart_etcd()

    async def replace_disk(self):
        with self._down(host := self._unlucky):
            signal_all(host.processes(), SIGKILL)
            await self._last()
            shutil.rmtree(host.settings.directory, ignore_errors=True)

    async def stop_broker(self):
        with self._down(host := self._host()):
            if host.processes():
                await host.stop(self.random.choice([SIGTERM, SIGUSR1, SIGUSR1]))

    async def pause_process(self):
        with self._paused(self._process()):
            await self._last()

    async def pause_host(self):
        with self._paused(self._host().processes()):
            await self._last()

    async def kill_primary_in_flight(self, followers_too=False):
        """It dies with appends sent that its followers have yet to read."""
        try:
            route = self.random.choice(await self.soak.admin.list()).route
        except UnavailableError:
            return
        if route.primary < 0:
            return
        hosts = {host.name: host for host in self.soak.hosts}
        members = [hosts[peer.broker] for peer in route.members]
        primary = members.pop(route.primary)
        followers = [replica for host in members for replica in host.processes()[1:]]
        with self._down(primary):
            with self._paused(followers):
                await asyncio.sleep(0.5)
                signal_all(primary.processes() + followers * followers_too, SIGKILL)
            await asyncio.sleep(2.5 * self.soak.lease_s)

    async def kill_followers_in_flight(self):
        await self.kill_primary_in_flight(followers_too=True)

    async def restart_etcd(self):
        async with self._etcd_turn:
            self.soak.etcd.stop()
            await self._last()
            await asyncio.to_thread(self.soak.etcd.start)

    async def pause_etcd(self):
        async with self._etcd_turn:
            self.soak.etcd.pause()
            await self._last()
            self.soak.etcd.resume()

    async def fail_store(self):
        self.soak.proxy.fault = self.random.choice(store_proxy.FAULTS)
        await self._last()
        self.soak.proxy.fault = None

    async def cut_link(self):
        one, other = self.random.sample(self.soak.hosts, 2)
        await self._cut(one, [other.settings.host])

    async def cut_from_etcd(self):
        await self._cut(self._host(), [self.soak.network.etcd])

    async def isolate_host(self):
        host, network = self._host(), self.soak.network
        others = [other.settings.host for other in self.soak.hosts if other is not host]
        await self._cut(host, [*others, network.etcd, network.outside])
