"""Columns that Spark, pandas and Hive keep in the names of folders, as in `year=2030/part-0`."""

import contextlib
import datetime
import re
from pathlib import Path
from typing import Any, Final, TypeAlias
from urllib.parse import unquote

import pyarrow as pa

from ...message.arrow.decode_texts import from_texts
from ...protocol.column_types import type_text
from ...protocol.errors import InvalidError
from ...protocol.names import quote

Texts: TypeAlias = dict[str, str | None]

NULL: Final = "__HIVE_DEFAULT_PARTITION__"

_FOLDER: Final = re.compile(r"([^=]+)=(.*)")
_BIGINT: Final = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)


def folder_columns(path: str) -> Texts:
    found = filter(None, map(_FOLDER.fullmatch, Path(path).parent.parts))
    return {unquote(each[1]): None if each[2] == NULL else unquote(each[2]) for each in found}


def type_of_text(text: str | None) -> pa.DataType:
    if text is None:
        return pa.null()
    with contextlib.suppress(ValueError):
        if datetime.date.fromisoformat(text).isoformat() == text:
            return pa.date32()
    return pa.int64() if _BIGINT.fullmatch(text) else pa.string()


def value_of_text(name: str, text: str | None, type: pa.DataType) -> Any:
    try:
        return from_texts(pa.array([text], pa.string()), type, declared=False)[0]
    except ValueError:
        raise InvalidError(
            f"its folder gives column {quote(name)} the value {quote(text)}, which is no "
            f"{type_text(type)}: rename the folder"
        ) from None
