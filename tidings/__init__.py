"""Tidings: replicated journals that are also files in a bucket, and exactly-once consumers."""
