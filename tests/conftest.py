"""Fixtures for every test."""

import gc
import os
import signal
import subprocess
import sys
import tempfile

import pytest

from tests.environment import isolate

pytest_plugins = [
    "tests.etcd_server",
    "tests.s3_server",
    "tests.brokers",
    "tests.databases",
    "tidings.testing.fixtures",
    "tests.installations",
]

TIDINGS = [sys.executable, "-m", "tidings.cli.main"]

# These start first, longest first, so that short files are left to even out the workers' ends.
LONG_FILES = [
    "tests/node/test_nodes.py",
    "tests/test_docs.py",
    "tests/consumer/test_cluster.py",
    "tests/cluster/test_samples.py",
    "tests/cluster/test_faults.py",
    "tests/cli/test_demo.py",
    "tests/cluster/test_lifecycle.py",
    "tests/consumer/test_lifecycle.py",
    "tests/soak/test_soak.py",
    "tests/soak/test_consumers.py",
    "tests/simulator/test_simulator.py",
    "tests/pipeline/test_spark.py",
    "tests/pipeline/test_stream.py",
    "tests/cli/test_sql.py",
    "tests/broker/test_faults.py",
    "tests/cli/test_shards.py",
    "tests/examples/test_flights.py",
    "tests/testing/test_fixtures.py",
    "tests/broker/test_limits.py",
    "tests/allocator/test_leader.py",
    "tests/test_packaging.py",
]


def pytest_configure(config):
    home = tempfile.TemporaryDirectory(prefix="tidings-test-")
    config.add_cleanup(home.cleanup)
    isolate()
    os.environ["XDG_DATA_HOME"] = home.name  # Where a bare `tidings up` keeps its cluster.
    # A run in the background ignores SIGINT, and the commands that tests interrupt would too.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests mostly wait: for a lease to end, or a process."""
    return len(os.sched_getaffinity(0)) + 1


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Or each full collection would search every module and test again.


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: ranks.get(item.nodeid.partition("::")[0], len(ranks)))


def run_tidings(*args, input=None, env=None, cwd=None, timeout=120):
    """Run the command. Its output is bytes if `input` is, and text otherwise."""
    return subprocess.run(
        [*TIDINGS, *map(str, args)],
        input="" if input is None else input,
        text=not isinstance(input, bytes),
        capture_output=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=timeout,
    )


@pytest.fixture(scope="session")
def cluster(tidings_cluster):
    """One local cluster for all tests. Use unique names, and leave its brokers running."""
    return tidings_cluster


@pytest.fixture
def tidings_cli(cluster):
    """`run_tidings`, aimed at the shared cluster."""

    def run(*args, env=None, **options):
        return run_tidings(
            *args, env={"TIDINGS_ADDRESS": cluster.address, **(env or {})}, **options
        )

    return run
