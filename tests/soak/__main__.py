"""Run real brokers under random faults, in rounds, and check all that clients were told."""

import argparse
import contextlib
import logging
import math
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import uvloop

from tests.environment import isolate
from tests.proof.history import Violation
from tests.proof.planted import BUGS
from tests.soak import faults
from tests.soak.network import Loopback, Namespaces
from tests.soak.soak import Soak
from tidings.cluster.programs import program

ROUND_MINUTES_MAX = 5  # A round's whole history is held in memory.


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="of faults, in all")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(1 << 32))
    parser.add_argument("--no-partitions", action="store_true", help="needs no root")
    parser.add_argument("--bug", choices=BUGS, help="plant this bug")
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not (options.no_partitions or options.unshared):
        if os.geteuid() or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
            parser.error("partitions need root, iproute2 and util-linux: or give --no-partitions")
        for name in ("etcd", "minio"):
            program(name)  # While there is still a network to install them from.
        command = [sys.executable, "-m", "tests.soak", *sys.argv[1:], "--unshared"]
        os.execvp("unshare", ["unshare", "--net", *command])
    return options


def draw(random, names, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield random.choice(names)


def main():
    options = parse()
    isolate()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("tests.soak").setLevel(logging.INFO)
    names = faults.LOCAL if options.no_partitions else faults.LOCAL + faults.PARTITIONS
    rounds, totals = math.ceil(options.minutes / ROUND_MINUTES_MAX), Counter()
    with contextlib.closing(Loopback() if options.no_partitions else Namespaces()) as network:
        for seed in range(options.seed, options.seed + rounds):
            folder = Path(tempfile.mkdtemp(prefix="tidings-soak-"))
            print(f"Round with seed {seed} in {folder}", flush=True)
            soak = Soak(folder, network, seed, options.bug)
            try:
                totals += uvloop.run(
                    soak.run(draw(soak.random, names, 60 * options.minutes / rounds))
                )
            except Violation as violation:
                return f"Violation: {violation}\nLogs, spools and the bucket are kept in {folder}"
            shutil.rmtree(folder)
    print(", ".join(f"{name} {count:,}" for name, count in sorted(totals.items())))
    print(f"No violation in {options.minutes:g} minutes of faults")
    return 0


if __name__ == "__main__":
    sys.exit(main())
