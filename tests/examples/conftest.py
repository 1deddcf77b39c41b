import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def start(cluster, tmp_path):
    """Starts an example against the shared cluster. The applications named are removed after."""
    processes, names = [], []

    def start(file, *arguments, apps):
        names.extend(apps)
        process = subprocess.Popen(
            [sys.executable, EXAMPLES / file, *arguments],
            cwd=tmp_path,
            env={**os.environ, "TIDINGS_ADDRESS": cluster.address},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        with process:
            process.kill()
    for name in names:
        cluster.app(name).remove()


@pytest.fixture
def run(start):
    """Runs an example to its end, and gives the lines that it printed."""

    def run(file, *, apps):
        process = start(file, apps=apps)
        output = process.communicate(timeout=170)[0]
        assert process.returncode == 0, output
        return output.splitlines()

    return run
