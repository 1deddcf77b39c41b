"""JSON records that share a line, as when an append lacks its last newline.

A journal that names no format keeps such bytes as they came, so readers have to part the records.
A line that is valid JSON is never parted.
"""

import contextlib
import json
import re
from typing import Final

import msgspec
import numpy as np
from numpy.typing import NDArray

SEAM: Final = b"}{"

_ERRORS: Final = (ValueError, RecursionError, msgspec.DecodeError)
_VALUE: Final = msgspec.json.Decoder(msgspec.Raw)
_PADDING: Final = re.compile(r"(?:\xef\xbb\xbf)?[ \t\r\n]*")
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


def record_starts(line: bytes, opening: bytes) -> list[int]:
    """Whole objects come first, then anything, and last a message that begins with `opening`."""
    starts = [0]
    if is_json(line):
        return starts
    text = line.decode("latin-1")  # So that an index is an offset.
    at = _past_padding(text, 0)
    with contextlib.suppress(*_ERRORS):
        while text.startswith("{", at):
            if (at := _past_padding(text, _LEADING.raw_decode(text, at)[1])) < len(text):
                starts.append(at)
    while (at := line.find(opening, at + 1)) >= 0:
        if is_json(memoryview(line)[at:]):
            return [*starts, at]
    return starts


def is_json(content: bytes | memoryview) -> bool:
    try:
        _VALUE.decode(content)
    except _ERRORS:
        return False
    return True


def _past_padding(text: str, at: int) -> int:
    found = _PADDING.match(text, at)
    assert found
    return found.end()
