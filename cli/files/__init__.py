"""Reads the files that people load, as typed Arrow tables."""
