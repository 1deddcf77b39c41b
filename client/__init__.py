"""Append, read, publish, list and apply: an async core with a blocking facade."""
