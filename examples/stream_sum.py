"""Sum many streams of numbered chunks, and fail loudly if anything is ever lost or repeated.

    tidings up
    python examples/stream_sum.py

The consumer checks its input and its state against each chunk's number and running checksum.
`check` then compares its output with what the producers worked out for themselves.
"""

import random
import secrets
import zlib
from concurrent.futures import ThreadPoolExecutor

import msgspec

import tidings


class Chunk(msgspec.Struct):
    stream: str
    number: int  # From 0.
    values: list[int]
    checksum: int  # Of the stream's values so far, these included.
    last: bool


class Sum(msgspec.Struct):
    stream: str
    chunks: int = 0
    total: int = 0
    checksum: int = 0

    def add(self, values):
        self.chunks += 1
        self.total += sum(values)
        self.checksum = zlib.crc32(repr(values).encode(), self.checksum)


class NotExactlyOnce(Exception):
    pass


class StreamSum(tidings.Consumer[Chunk]):
    state_type = Sum

    def __init__(self, output):
        self.output = output

    def consume(self, txn, chunks):
        finished = []
        for chunk in chunks:
            name = f"chunk {chunk.number} of stream {chunk.stream}"
            running = txn.state.setdefault(chunk.stream, Sum(chunk.stream))
            if chunk.number != running.chunks:
                raise NotExactlyOnce(f"{name} came where chunk {running.chunks} was due")
            running.add(chunk.values)
            if chunk.checksum != running.checksum:
                raise NotExactlyOnce(f"{name} does not match the running checksum")
            if chunk.last:
                finished.append(txn.state.pop(chunk.stream))
        txn.publish(self.output, finished, key="stream")

    @tidings.query
    def unfinished(self, state):
        return list(state)


def make_streams(names, length=20, seed=None):
    """The chunks of those streams, interleaved, and the sum that each stream should get."""
    pick, sums, chunks = random.Random(seed), {name: Sum(name) for name in names}, []
    turns = list(sums.values()) * length
    pick.shuffle(turns)
    for running in turns:
        number, values = running.chunks, [pick.randrange(1000) for _ in range(8)]
        running.add(values)
        chunks.append(Chunk(running.stream, number, values, running.checksum, number == length - 1))
    return chunks, list(sums.values())


def produce(cluster, selector, names, length=20, seed=None):
    """Publish those streams. Returns their sums, and the offsets written."""
    chunks, sums = make_streams(names, length, seed)
    written = {}
    for at in range(0, len(chunks), 100):
        written |= cluster.publish(selector, chunks[at : at + 100], key="stream")
    return sums, written


def check(expected, published):
    """Raise unless `published` holds each of the `expected` sums once, and nothing else."""
    wanted, seen = {each.stream: each for each in expected}, set()
    for found in published:
        if found.stream in seen:
            raise NotExactlyOnce(f"the sum of stream {found.stream} is repeated")
        if found != wanted.get(found.stream):
            raise NotExactlyOnce(f"{found} is wrong: expected {wanted.get(found.stream)}")
        seen.add(found.stream)
    if missing := wanted.keys() - seen:
        raise NotExactlyOnce(f"the sum of stream {min(missing)} is missing ({len(missing)} in all)")


def main(cluster, producers=4, streams_each=50):
    chunks = cluster.create("stream-sum/chunks", partitions=2)
    sums = cluster.create("stream-sum/sums", partitions=1)
    app = cluster.submit(StreamSum, name="stream-sum", sources=chunks, params={"output": sums})
    app.wait()
    run = secrets.token_hex(4)  # The journals also hold the streams of earlier runs.

    def producer(number):
        names = [f"{run}-{number}-{stream}" for stream in range(streams_each)]
        expected, written = produce(cluster, chunks, names)
        app.wait(written)
        return expected

    with ThreadPoolExecutor(producers) as pool:
        expected = [each for made in pool.map(producer, range(producers)) for each in made]
    check(expected, (each for each in cluster.read(sums, Sum) if each.stream.startswith(run)))
    print(f"Each of {len(expected)} streams was summed exactly once.")


if __name__ == "__main__":
    with tidings.connect() as cluster:
        main(cluster)
