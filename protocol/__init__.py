"""Specs, labels, limits, errors, wire formats and message sequencing. No I/O."""
