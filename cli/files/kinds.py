"""Tells what kind of file some content is, since names mislead and a pipe has none."""

import re
from pathlib import Path
from typing import Final, Literal, TypeAlias

from ...protocol.errors import InvalidError

Kind: TypeAlias = Literal["json", "parquet", "table"]  # A table is CSV or a workbook.

SNIFF_BYTES: Final = 4096

_CONVERT: Final = "convert it to CSV, JSON or Parquet"
_NOT_CSV: Final = f"{_CONVERT}. If it is CSV, give --separator"
_UNPACK: Final = "unpack it, and load what it holds"
_PIPE: Final = "uncompress it, or use gzip or zstd"
_BINARY: Final = (
    (rb"%PDF-", "a PDF", _CONVERT),
    (rb"Obj\x01", "an Avro container", _CONVERT),
    (rb"ORC.*\0", "ORC", _CONVERT),
    (rb"ARROW1\0|FEA1.*\0|\xff{4}", "Arrow IPC or Feather", _CONVERT),
    (rb"SQLite format 3\0", "a SQLite database", _CONVERT),
    (rb".{8}DUCK.\0", "a DuckDB database", _CONVERT),
    (rb"\x89HDF", "HDF5", _CONVERT),
    (rb"\x93NUMPY", "a NumPy array", _CONVERT),
    (rb"\x80[\x02-\x05]", "a pickle", _CONVERT),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "a picture", "leave it out"),
    (rb"PARE.*\0", "encrypted Parquet", "decrypt it"),
    (rb".{257}ustar[\0 ]", "a tar archive", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a", "an archive", _UNPACK),
    (rb"BZh[1-9]1AY", "compressed with bzip2", _PIPE),
    (rb"\xfd7zXZ", "compressed with xz", _PIPE),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", _PIPE),
    (rb"\xff\x06\0\0sNaPpY", "compressed with Snappy", _PIPE),
    (rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd", "compressed twice", "uncompress it once"),
)
_TEXT: Final = (
    (rb"(?i)<!doctype html|<html|<table", "HTML", _NOT_CSV),
    # A header such as `<id>,<name>` has no closing tag.
    (rb"<\?xml|<!--|<!DOCTYPE|<[A-Za-z_].*(?:/>|</)", "XML", _NOT_CSV),
    (rb"%YAML|---[ \t]*\r?\n|- [\w ]+: ", "YAML", _NOT_CSV),
    (rb"\{\\rtf", "RTF", _NOT_CSV),
    (rb"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull`"),
)
# `[id],[name]` is a header.
_JSON: Final = re.compile(rb'\{|\[\s*(?:[{\[\]"]|$|-?\d[-+.\deE\s]*,)')


def kind_of(path: Path, separated: bool = False) -> Kind:
    """Text that the user says is `separated` is CSV, whatever it looks like."""
    with path.open("rb") as file:
        start = file.read(SNIFF_BYTES)
    if start.startswith(b"PAR1") and b"\0" in start:
        return "parquet"
    text = start.replace(b"\0", b"").lstrip(b" \t\r\n\xef\xbb\xbf\xfe\xff")
    for content, marks in ((start, _BINARY), (text, () if separated else _TEXT)):
        for mark, name, remedy in marks:
            if re.match(mark, content, re.DOTALL):
                raise InvalidError(f"it is {name}, which cannot be loaded: {remedy}")
    return "json" if _JSON.match(text) and not separated else "table"
