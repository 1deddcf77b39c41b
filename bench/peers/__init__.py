"""Each workload on Tidings and on its peers. docs/benchmarks.md has the method."""
