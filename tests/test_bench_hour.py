"""The verdict on memory. Nothing here is timed."""

import os

import pytest

from bench import hour
from bench.report import Report


@pytest.mark.parametrize(
    ("megabytes", "missed"),
    [
        pytest.param(lambda n: 100 + min(n, 25) * 4, 0, id="a cache that fills"),
        pytest.param(lambda n: 100 + n % 5 * 20, 0, id="a memtable that empties"),
        pytest.param(lambda n: 100 + n * 0.3, 1, id="a leak"),
    ],
)
def test_only_lasting_growth_misses(megabytes, missed):
    report = Report("")
    hour.judge(report, [{"shard": megabytes(n), "etcd": 30} for n in range(100)])
    assert report.missed == missed


def test_a_sample_sees_memory_that_was_written():
    before = hour.private_mb(os.getpid())
    held = b"x" * 50_000_000
    assert hour.private_mb(os.getpid()) - before > 0.8 * len(held) / 1e6


def test_a_process_that_has_gone_fails_the_run():
    with pytest.raises(AssertionError, match="would hide a leak"):
        hour.sample({os.getpid(): "client", 0: "shard"})
