"""`make bench`. Each part runs on a local cluster of its own, beside its baseline."""

import argparse
import os
import platform
import sys
import tempfile
from pathlib import Path

import tidings
from bench import (
    allocator,
    appends,
    consumer,
    failover,
    idle,
    journals,
    lake,
    large,
    recovery,
    shard,
)
from bench.report import Report
from tests.environment import isolate

CONSUMER_ROUNDS = 3


def measure_consumer(cluster, folder):
    runs = [consumer.measure(cluster) for _ in range(CONSUMER_ROUNDS)]
    shard, plain = ([run[f"{kind}_messages_per_s"] for run in runs] for kind in ("shard", "plain"))
    report = Report("Word count, against a plain loop")
    report.versus("One exactly-once shard: messages/s", shard, plain, least=1 / 5)
    return report


ON_A_CLUSTER = {
    "appends": appends.measure,
    "consumer": measure_consumer,
    "shard": shard.measure,
    "failover": failover.measure,
    "journals": journals.measure,
    "idle": idle.measure,
    "large": large.measure,
}
ON_THEIR_OWN = {
    "recovery": recovery.measure,
    "lake": lake.measure,
    "planning": lake.measure_planning,
}
PARTS = [*ON_A_CLUSTER, *ON_THEIR_OWN, "allocator"]


def measure(part, folder):
    if part in ON_THEIR_OWN:
        return ON_THEIR_OWN[part](folder)
    with tidings.local(Path(folder, "cluster"), lease_s=failover.LEASE_S) as cluster:
        return ON_A_CLUSTER[part](cluster, folder)


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parts = parser.parse_args().parts or PARTS
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}")
    print(f"{os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}")
    print("Figures are medians, with their range.\n", flush=True)
    isolate()  # Some parts have an S3 server of their own.
    missed = 0
    for part in parts:
        if part == "allocator":
            missed += allocator.main()
            continue
        with tempfile.TemporaryDirectory(prefix="tidings-bench-") as folder:
            missed += measure(part, folder).show()
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
