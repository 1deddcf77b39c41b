"""JSON records that share a line, as when an append lacks its last newline.

A journal that names no format keeps such bytes as they came, so readers have to part the records.
A line that is valid JSON is never parted.
"""

import codecs
import contextlib
import json
from typing import Final

import msgspec
import numpy as np
from numpy.typing import NDArray

SEAM: Final = b"}{"

_ERRORS: Final = (ValueError, RecursionError, msgspec.DecodeError)
_VALUE: Final = msgspec.json.Decoder(msgspec.Raw)
# Unlike msgspec, it says where a value ends. Numbers stay text, as a long one cannot be an int.
_LEADING: Final = json.JSONDecoder(parse_int=str, parse_float=str)


def seams(content: bytes) -> NDArray[np.intp]:
    """Where one object may end and the next begin. This is many times as quick as `in`."""
    found = [np.empty(0, np.intp)]
    for shift in range(min(2, len(content))):
        pairs = np.frombuffer(content, np.uint16, (len(content) - shift) // 2, shift)
        if (equal := pairs == np.frombuffer(SEAM, np.uint16)[0]).any():
            found.append(2 * np.flatnonzero(equal) + shift)
    return np.concatenate(found)


def object_starts(line: bytes) -> list[int]:
    """0, and each seam that only whole objects precede. More bytes can only add to these."""
    starts, text = [0], line.decode("latin-1")  # So that an index is an offset.
    at = len(line) - len(line.removeprefix(codecs.BOM_UTF8).lstrip(b" \t\r"))
    with contextlib.suppress(*_ERRORS):
        while line.startswith(SEAM, (at := _LEADING.raw_decode(text, at)[1]) - 1):
            starts.append(at)
    return starts


def record_starts(line: bytes, opening: bytes) -> list[int]:
    """Whole objects come first, then anything, and last a message that begins with `opening`."""
    if _is_json(line):
        return [0]
    starts = object_starts(line)
    if line.startswith(opening, at := starts[-1]):
        return starts  # By itself, it would pass for a usual line, and nobody would look inside.
    while (at := line.find(opening, at + 1)) >= 0:
        if _is_json(memoryview(line)[at:]):
            return [*starts, at]
    return starts


def _is_json(content: bytes | memoryview) -> bool:
    try:
        _VALUE.decode(content)
    except _ERRORS:
        return False
    return True
