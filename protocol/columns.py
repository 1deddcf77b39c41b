"""The columns of a CSV journal, as its spec's `schema` names them."""

import csv
from typing import Final

from .errors import InvalidError
from .names import quote

COLUMNS_MAX: Final = 4096


def parse_columns(schema: str) -> tuple[str, ...]:
    """`schema` is a header line."""
    try:
        rows = list(csv.reader([schema.strip()], skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise InvalidError(f"it is not one line of CSV ({error}): write a, b, c") from None
    columns = tuple(name.strip() for name in rows[0])
    if not 0 < len(columns) <= COLUMNS_MAX or not all(columns):
        raise InvalidError(f"name from 1 to {COLUMNS_MAX} columns, and leave no name empty")
    if len(set(columns)) < len(columns):
        twice = next(name for name in columns if columns.count(name) > 1)
        raise InvalidError(f"the column {quote(twice)} is named twice: rename one")
    return columns
