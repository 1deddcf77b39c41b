"""Exactly-once consumers: the API, transactions, state stores and the recovery log."""
