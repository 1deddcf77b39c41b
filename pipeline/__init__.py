"""Journals as Spark tables. The only package that imports PySpark."""
