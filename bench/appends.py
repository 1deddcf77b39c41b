"""Appends to three replicas, beside a bare chain of sockets that writes three files."""

import asyncio
import random
import secrets
import shutil
import statistics
import time
from pathlib import Path

import msgspec
import xxhash

from bench import chain
from bench.report import Report

ROUNDS = 3
BLOCK_BYTES = 1 << 20
BLOCKS = 1024
SMALL = b"x" * 99 + b"\n"
SMALL_APPENDS = 10_000
WARM_UP = 500


def make_blocks(count):
    """JSON events that zstd shrinks to about a quarter. Blocks repeat beyond any codec's window."""
    pick, distinct = random.Random(0), []
    for _ in range(min(count, 16)):
        events = [
            {
                "id": pick.randbytes(8).hex(),
                "user": pick.randrange(10**6),
                "page": f"/products/{int(pick.paretovariate(1))}",
                "action": pick.choice(["view", "view", "view", "click", "buy"]),
                "at": 1_800_000_000_000 + pick.randrange(10**6),
            }
            for _ in range(BLOCK_BYTES // 80)
        ]
        distinct.append(msgspec.json.Encoder().encode_lines(events)[:BLOCK_BYTES])
    return [distinct[n % len(distinct)] for n in range(count)]


async def bulk_seconds(client, name, blocks):
    """Until the last acknowledgement, and until the store holds everything."""
    await client.append(name, b"")
    began = time.perf_counter()
    for block in blocks:
        await client.room(name)
        last = client.start_append(name, block)
    await last
    acknowledged = time.perf_counter()
    await client.flush(name)
    stored = time.perf_counter()

    written, read = xxhash.xxh3_64(), xxhash.xxh3_64()
    for block in blocks:
        written.update(block)
    async for chunk in client.read(name):
        read.update(chunk.content)
    assert read.digest() == written.digest(), "the journal differs from what was appended"
    return acknowledged - began, stored - began


async def round_trips(client, name, count):
    seconds = []
    for number in range(count):
        began = time.perf_counter()
        appended = await client.append(name, SMALL)
        seconds.append(time.perf_counter() - began)
        assert appended.begin == number * len(SMALL)
    return seconds


async def tail_trips(client, name, count):
    seconds, chunks = [], client.read(name, block=True)
    for _ in range(count):
        heard = asyncio.ensure_future(anext(chunks))
        await asyncio.sleep(0.001)
        began = time.perf_counter()
        appended = client.start_append(name, SMALL)
        assert (await heard).content == SMALL
        seconds.append(time.perf_counter() - began)
        await appended
    await chunks.aclose()
    return seconds


def percentile_ms(runs, percent):
    return [1000 * statistics.quantiles(run[WARM_UP:], n=100)[percent - 1] for run in runs]


def measure(cluster, folder):
    def fresh(workload, argument, **fields):
        name = f"bench/{secrets.token_hex(4)}"
        cluster.create(name, replication=3, **fields)
        result = cluster.client.run(workload(cluster.client.core, name, argument))
        cluster.client.flush(name)
        cluster.client.delete(name)
        shutil.rmtree(Path(folder, "cluster", "store", name))
        return result

    report = Report("Appends, 3 replicas, against a bare chain")
    blocks = make_blocks(BLOCKS)
    megabytes = BLOCKS * BLOCK_BYTES / 1e6
    bare, ours = [], {"ZSTANDARD": [], "NONE": []}
    for _ in range(ROUNDS):
        bare.append(megabytes / chain.bulk_seconds(folder, blocks))
        for codec, runs in ours.items():
            runs.append(fresh(bulk_seconds, blocks, compression_codec=codec))
    for codec, runs in ours.items():
        acknowledged, stored = ([megabytes / s for s in part] for part in zip(*runs, strict=True))
        report.versus(f"1 MiB, {codec.lower()}: MB/s acknowledged", acknowledged, bare, least=1 / 3)
        report.versus("  and in the store", stored, bare)

    bare, small, tails = [], [], []
    for _ in range(ROUNDS):
        bare.append(chain.round_trips(folder, SMALL, SMALL_APPENDS))
        small.append(fresh(round_trips, SMALL_APPENDS))
        tails.append(fresh(tail_trips, SMALL_APPENDS // 5))
    for name, percent, most in (("median", 50, 5), ("p99", 99, None)):
        runs = percentile_ms(small, percent), percentile_ms(bare, percent)
        report.versus(f"100 B, one at a time: {name} ms", *runs, digits=3, most=most)
    report.alone("100 B, to a reader at the tail: median ms", percentile_ms(tails, 50), digits=3)
    return report
