"""Fixtures for every test."""

import os
import subprocess
import sys
import tempfile

import pytest

import tidings
from tests.environment import isolate

pytest_plugins = ["tests.etcd_server", "tests.s3_server", "tests.brokers"]

TIDINGS = [sys.executable, "-m", "tidings.cli.main"]


def pytest_configure(config):
    home = tempfile.TemporaryDirectory(prefix="tidings-test-")
    config.add_cleanup(home.cleanup)
    isolate()
    os.environ["XDG_DATA_HOME"] = home.name  # Where a bare `tidings up` keeps its cluster.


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
def cluster():
    """One local cluster for all tests. Use unique names, and leave its brokers running."""
    with tidings.local() as started:
        yield started


@pytest.fixture
def tidings_cli(cluster):
    """`run_tidings`, aimed at the shared cluster."""

    def run(*args, env=None, **options):
        return run_tidings(
            *args, env={"TIDINGS_ADDRESS": cluster.address, **(env or {})}, **options
        )

    return run
