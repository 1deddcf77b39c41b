"""A thousand journals: how soon they take appends, and what they cost while idle."""

import asyncio
import time

import psutil

from bench.report import Report

JOURNALS = 1000
REPLICATION = 2
IDLE_S = 6


def usage(cluster):
    """Memory, threads and open files of all brokers and their replica processes."""
    pids = [p for b in cluster.info.brokers for p in (b.pid, *(each.pid for each in b.pool))]
    processes = [psutil.Process(pid) for pid in pids]
    figures = [(p.memory_info().rss, p.num_threads(), p.num_fds()) for p in processes]
    return [sum(column) for column in zip(*figures, strict=True)]


async def append_to_all(client, selector, content):
    names = [journal.name for journal in await client.list(selector)]
    return await asyncio.gather(*(client.append(name, content) for name in names))


def measure(cluster, folder):
    client = cluster.client
    # Thread pools and connections are bounded, and paid for once: fill them first.
    warm = cluster.create("bench/warm", partitions=60, replication=REPLICATION)
    client.run(append_to_all(client.core, warm, b"warm\n"))
    time.sleep(IDLE_S)
    before = usage(cluster)

    began = time.perf_counter()
    selector = cluster.create("bench/many", partitions=JOURNALS, replication=REPLICATION)
    appended = client.run(append_to_all(client.core, selector, b"first\n"))
    seconds = time.perf_counter() - began
    assert [each.end for each in appended] == [6] * JOURNALS
    time.sleep(IDLE_S)
    memory, threads, files = (b - a for a, b in zip(before, usage(cluster), strict=True))

    report = Report(f"{JOURNALS:,} journals of {REPLICATION} replicas")
    report.alone("Seconds from apply until each has taken an append", [seconds], most=10)
    replicas = JOURNALS * REPLICATION
    report.alone("KB of memory for each idle replica", [memory / replicas / 1e3], 1, most=100)
    report.alone("Threads added, in all", [threads], 0)
    report.alone("Open files added, in all", [files], 0)
    return report
