"""Benchmarks. Each checks its own results, so that a wrong answer cannot be fast."""
