"""TCP between hosts: in order on one connection, in any order between them, and easily broken."""

import asyncio
import errno
import itertools
from collections import deque
from types import SimpleNamespace

from tests.simulator.loop import CURRENT

RETRANSMIT_S = 0.2


class Network:
    def __init__(self, loop, latency_s):
        self.loop = loop
        self.latency_s = latency_s
        self.cuts = []  # Each is (from host, to host), where None is any other host.
        self.ends = {}
        self._listeners = {}
        self._ports = itertools.count(1000)

    def passes(self, source, target):
        return source == target or not any(
            a in (None, source) and b in (None, target) for a, b in self.cuts
        )

    def listen(self, factory, host):
        address = host, next(self._ports)
        self._listeners[address] = CURRENT.get(), factory
        socket = SimpleNamespace(getsockname=lambda: address)
        return SimpleNamespace(sockets=[socket], close=lambda: self._listeners.pop(address))

    async def connect(self, factory, host, port):
        caller = CURRENT.get()
        await asyncio.sleep(self.loop.delay(self.latency_s))
        while not (self.passes(caller.host, host) and self.passes(host, caller.host)):  # noqa: ASYNC110
            await asyncio.sleep(RETRANSMIT_S)
        owner, accept = self._listeners.get((host, port), (None, None))
        if not (owner and owner.alive):
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        near, far = End(self, caller), End(self, owner)
        near.peer, far.peer = far, near
        owner.call(far.begin, accept)
        near.begin(factory)
        return near, near.protocol


class End(asyncio.Transport):
    def __init__(self, network, process):
        self.process = process
        self.peer = None
        self.protocol = None
        self._network = network
        self._loop = network.loop
        self._closing = False
        self._outgoing = deque()  # Bytes, then None for the end.
        network.ends[self] = None
        process.on_death.append(self.abort)

    def begin(self, factory):
        self.protocol = factory()
        self.protocol.connection_made(self)

    def write(self, data):
        if self._closing or not self.process.alive:
            return
        if self.process.dies_now():
            self.process.kill()
        self._queue(bytes(data))

    def writelines(self, parts):
        self.write(b"".join(parts))

    def is_closing(self):
        return self._closing

    def close(self):
        if not self._closing:
            self._closing = True
            del self._network.ends[self]
            self._queue(None)
            self.process.call(lambda: self.protocol.connection_lost(None))

    def abort(self):
        """Some of what was written never arrives, and the cut may fall inside a frame."""
        if self._outgoing and not self._closing:
            unsent = b"".join(self._outgoing)
            self._outgoing.clear()
            self._outgoing.append(unsent[: self._loop.random.randint(0, 2 * len(unsent))])
        self.close()

    def _queue(self, data):
        if not self._outgoing:
            self._loop.later(self._loop.delay(self._network.latency_s), self._carry)
        self._outgoing.append(data)

    def _carry(self):
        loop, outgoing = self._loop, self._outgoing
        if not self._network.passes(self.process.host, self.peer.process.host):
            loop.later(RETRANSMIT_S, self._carry)
            return
        data = outgoing.popleft()
        if data and loop.random.random() < 0.1 and (cut := loop.random.randrange(len(data))):
            outgoing.appendleft(data[cut:])
            data = data[:cut]
        self.peer.process.call(self.peer._receive, data)
        if outgoing:
            together = loop.random.random() < 0.6
            loop.later(0 if together else loop.delay(self._network.latency_s), self._carry)

    def _receive(self, data):
        if data is None:
            self.abort()
        while data and not self._closing:
            buffer = self.protocol.get_buffer(-1)
            size = min(len(buffer), len(data))
            buffer[:size], data = data[:size], data[size:]
            self.protocol.buffer_updated(size)
