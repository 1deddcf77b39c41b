"""Children that are forked from a process that has used Tidings."""

import subprocess
import sys
from pathlib import Path

import pytest


def run(program, address=""):
    command = [sys.executable, Path(__file__).with_name("forking.py"), program, address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


@pytest.mark.parametrize(
    "program",
    [
        "pool_beside_a_busy_parent",
        "child_of_a_closed_parent",
        "child_amid_a_transaction_and_a_read",
    ],
)
def test_journals_work_in_a_child_and_its_parent(brokers, program):
    run(program, brokers.address)


def test_a_child_queries_and_leaves_the_parents_cluster_running():
    run("queries_from_a_child_of_a_local_cluster")
