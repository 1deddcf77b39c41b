"""A short soak of consumers."""

import pytest

import tidings
from tests.soak.consumers import FAULTS, LEASE_S, ConsumerSoak


@pytest.mark.timeout(600)
def test_each_fault_once_leaves_sums_and_counts_exact(tmp_path):
    with tidings.local(tmp_path, lease_s=LEASE_S) as cluster:
        counts = ConsumerSoak(cluster, "sqlite", "", seed=1, partitions=1).run(
            dict.fromkeys(FAULTS)
        )
    assert all(counts[name] for name in ("documents", "streams", *map(" ".join, FAULTS)))
