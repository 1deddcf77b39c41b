"""A few hundred seeds, and proof that the simulator repeats itself and can fail."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.proof.planted import BUGS
from tests.simulator.__main__ import attempt

SEEDS = 300
BATCH = 50
SEARCHED_MAX = 1000
REPLAY = "make simulate ARGS='--seeds 1 --verbose --first SEED'"


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_seeds_keep_every_promise(first):
    outcomes = [attempt(seed) for seed in range(first, first + BATCH)]
    failures = [failure for _, failure in outcomes if failure]
    assert not failures, "\n".join([*failures, f"Replay one with: {REPLAY}"])
    assert all(counts["acknowledged"] and counts["files"] for counts, _ in outcomes)


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug):
    failures = ((seed, attempt(seed, bug)[1]) for seed in range(SEARCHED_MAX))
    seed, failure = next((seed, failure) for seed, failure in failures if failure)
    assert failure.startswith(f"seed {seed}: Violation: ")
    assert attempt(seed)[1] == "", "the seed fails without the bug too"


def test_a_seed_does_the_same_in_any_process():
    def run(hash_seed):
        return subprocess.run(
            [sys.executable, "-m", "tests.simulator", "--seeds=12", "--jobs=1", "--verbose"],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
            check=True,
        )

    first, second = run("1"), run("2")
    assert "fault: " in first.stderr
    assert first.stderr == second.stderr
    assert first.stdout.splitlines()[0] == second.stdout.splitlines()[0]
