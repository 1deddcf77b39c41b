"""How long appends stop when a process is killed or frozen: three replicas and a spare broker."""

import asyncio
import contextlib
import time

import psutil

from bench.report import Report

LEASE_S = 5
KILLS, PAUSES = 5, 3
SETTLED_S = 1.5
WAIT_S = 120


class Pulse:
    """Appends numbered records without rest, and notes when each is acknowledged."""

    def __init__(self, client, name):
        self.client, self.name = client, name
        self.times, self.running = [], True

    async def run(self):
        while self.running:
            await self.client.append(self.name, b"%09d\n" % len(self.times))
            self.times.append(time.monotonic())
            await asyncio.sleep(0.002)

    async def longest_stop(self, since):
        """The longest wait for an acknowledgement, until they have flowed again for a while."""
        start, longest, calm_from = len(self.times) - 1, 0.0, since
        while self.times[-1] < calm_from + SETTLED_S:
            assert time.monotonic() < since + WAIT_S, "appends never resumed"
            await asyncio.sleep(0.05)
            for before, after in zip(self.times[start:], self.times[start + 1 :], strict=False):
                if after - before > longest:
                    longest, calm_from = after - before, after
        return longest

    async def check(self):
        content = b"".join([chunk.content async for chunk in self.client.read(self.name)])
        assert content == b"".join(b"%09d\n" % n for n in range(len(self.times)))


async def healthy(client, name, brokers):
    """The journal's primary broker and a follower, once every broker is back and nothing moves."""
    last, deadline = None, time.monotonic() + WAIT_S
    while time.monotonic() < deadline:
        up = {broker.name: broker for broker in (await client.directory.describe()).brokers}
        route = (await client.list(f"name={name}"))[0].route
        if len(up) == brokers and len(route.members) == 3 and (up, route) == last:
            return [up[route.members[route.primary - n].broker] for n in (0, 1)]
        last = up, route
        await asyncio.sleep(1)
    raise AssertionError("the cluster did not heal")


def replicas(broker):
    return [process.pid for process in broker.pool]


FAULTS = (
    ("SIGKILL of the primary's process", True, lambda primary, _: replicas(primary)),
    ("SIGKILL of a follower's process", True, lambda _, follower: replicas(follower)),
    ("SIGKILL of the primary's broker", True, lambda primary, _: [primary.pid]),
    ("The primary's process frozen", False, lambda primary, _: replicas(primary)),
    ("The primary's node frozen", False, lambda primary, _: [primary.pid, *replicas(primary)]),
    ("A follower's node frozen", False, lambda _, follower: [follower.pid, *replicas(follower)]),
)


async def run_faults(client, name, brokers, report):
    pulse = Pulse(client, name)
    pulsing = asyncio.create_task(pulse.run())
    for title, kill, choose in FAULTS:
        stops = []
        for _ in range(KILLS if kill else PAUSES):
            victims = [psutil.Process(pid) for pid in choose(*await healthy(client, name, brokers))]
            for victim in victims:
                victim.kill() if kill else victim.suspend()
            try:
                stops.append(await pulse.longest_stop(time.monotonic()))
            finally:
                for victim in victims:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        victim.resume()
        report.alone(title, stops, most=1 if kill else LEASE_S + 1)
    pulse.running = False
    await pulsing
    await pulse.check()


def measure(cluster, folder):
    report = Report(f"Seconds without appends, lease {LEASE_S} s")
    spare = cluster.add_broker("a")
    cluster.create(name := "bench/failover", replication=3)
    cluster.client.run(run_faults(cluster.client.core, name, len(cluster.info.brokers), report))
    cluster.drain_broker(spare)
    return report
