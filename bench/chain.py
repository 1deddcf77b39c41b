"""The baseline for appends: three processes in a chain of blocking sockets, each writing a file.

The last one acknowledges straight to the writer. Nothing is checksummed, indexed or uploaded.
"""

import contextlib
import multiprocessing
import os
import socket
import struct
import time
from pathlib import Path

SIZE = struct.Struct("<I")
NODES = 3


def _connect(port):
    connection = socket.create_connection(("127.0.0.1", port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _node(listener, next_port, path, is_last, size):
    before, after = listener.accept()[0], _connect(next_port)
    frame = memoryview(bytearray(SIZE.size + size))
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    while before.recv_into(frame, len(frame), socket.MSG_WAITALL) == len(frame):
        if not is_last:
            after.sendall(frame)
        os.write(fd, frame[SIZE.size :])
        if is_last:
            after.sendall(b".")


@contextlib.contextmanager
def _chain(folder, size, count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(NODES + 1)]
    ports = [listener.getsockname()[1] for listener in listeners]
    paths = [Path(folder, f"chain-{n}") for n in range(NODES)]
    spawn = multiprocessing.get_context("spawn")
    nodes = [
        spawn.Process(
            target=_node,
            args=(listeners[n], ports[n + 1], paths[n], n == NODES - 1, size),
            daemon=True,
        )
        for n in range(NODES)
    ]
    for node in nodes:
        node.start()
    with _connect(ports[0]) as first, listeners[-1].accept()[0] as last:
        yield first, last
    for node, path in zip(nodes, paths, strict=True):
        node.join()
        assert path.stat().st_size == size * count, "the chain lost bytes"
        path.unlink()
    for listener in listeners:
        listener.close()


def bulk_seconds(folder, blocks, in_flight=8):
    prefix = SIZE.pack(len(blocks[0]))
    with _chain(folder, len(blocks[0]), len(blocks)) as (first, last):
        began = time.perf_counter()
        for number, block in enumerate(blocks):
            if number >= in_flight:
                last.recv(1)
            first.sendmsg([prefix, block])
        last.recv(min(in_flight, len(blocks)), socket.MSG_WAITALL)
        return time.perf_counter() - began


def round_trips(folder, content, count):
    frame, seconds = SIZE.pack(len(content)) + content, []
    with _chain(folder, len(content), count) as (first, last):
        for _ in range(count):
            began = time.perf_counter()
            first.sendall(frame)
            last.recv(1)
            seconds.append(time.perf_counter() - began)
    return seconds
