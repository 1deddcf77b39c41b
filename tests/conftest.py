"""Fixtures for every test, and an environment in which no test reaches the user's own things."""

import os
import subprocess
import sys
import tempfile

import pytest

import tidings

pytest_plugins = ["tests.etcd_server", "tests.s3_server", "tests.brokers"]

TIDINGS = [sys.executable, "-m", "tidings.cli.main"]


def pytest_configure(config):
    home = tempfile.TemporaryDirectory(prefix="tidings-test-")
    config.add_cleanup(home.cleanup)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    for name in ("TIDINGS_ADDRESS", "RAY_ADDRESS"):
        os.environ.pop(name, None)
    os.environ.update(
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        # Set before any cluster starts, so that its processes can use the tests' S3 server.
        AWS_ACCESS_KEY_ID="tidings-test",
        AWS_SECRET_ACCESS_KEY="tidings-test-secret",
        SPARK_LOCAL_IP="127.0.0.1",
        XDG_DATA_HOME=home.name,  # Where a bare `tidings up` keeps its cluster.
    )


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
