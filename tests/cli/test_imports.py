"""The commands that should answer at once load nothing that is slow to import."""

import re

import pytest

from tests.conftest import run_tidings

HEAVY = {"ray", "pyspark", "pyarrow", "numpy", "boto3", "aiohttp", "rocksdict", "etcd3", "rattler"}


def imported_by(*args):
    done = run_tidings(*args, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0, done.stderr
    return set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))


@pytest.mark.parametrize("group", [[], ["journals"]])
def test_help_loads_not_even_the_client(group):
    found = imported_by(*group, "--help")
    assert "typer" in found
    assert not found & {*HEAVY, "grpc", "google", "asyncio", "rich", "yaml"}


def test_listing_journals_loads_only_the_client(brokers):
    found = imported_by("journals", "list", "--address", brokers.address)
    assert "grpc" in found
    assert not found & HEAVY
