"""Keeps an append of raw bytes from running into the next writer's records.

An append to a journal that names a format must end where a record does. Its last records must also
be well formed, which covers the whole of a small append and costs a bulk one next to nothing.
No loop here visits single records, unless the format is a user's own or the append is refused.
"""

import codecs
import contextlib
from abc import ABC, abstractmethod
from typing import Final, NoReturn

import msgspec
import numpy as np

from .columns import parse_columns
from .errors import InvalidError
from .fixed_frames import FIXED_MAGIC, sound_through
from .framing import framing_for, has_framing
from .framing_csv import unquoted
from .framing_json import DECODE_ERRORS, explain
from .records import RECORD_BYTES_MAX, SPLIT_BYTES, RecordError
from .specs import AVRO, CSV, JSON_LINES, PROTOBUF, JournalSpec

INSPECTED_BYTES: Final = 16 << 10

_QUOTE, _NEWLINE, _COMMA = b'"\n,'
_VALUES: Final = msgspec.json.Decoder(msgspec.Raw)
_QUOTING: Final = 'put a field that holds a quote in quotes, and double its own, as in "24"" wide"'


class WholeRecords(ABC):
    """Checks one append, in blocks that are cut anywhere. It raises InvalidError."""

    def __init__(self, spec: JournalSpec) -> None:
        self._spec = spec
        self._rest = bytearray()  # It begins with a record.
        self._passed = 0
        self._due = SPLIT_BYTES + INSPECTED_BYTES

    @property
    def held_bytes(self) -> int:
        return len(self._rest)

    @property
    def room(self) -> int:
        """A smaller block than this is only kept."""
        return self._due - len(self._rest)

    def feed(self, block: bytes) -> None:
        for at in range(0, len(block), SPLIT_BYTES):
            self._rest += memoryview(block)[at : at + SPLIT_BYTES]
            if len(self._rest) >= self._due:
                self._pass()

    def finish(self) -> bytes:
        """What the last record lacks, to be appended with it: a line end, or nothing."""
        if len(self._rest) > INSPECTED_BYTES:
            self._pass()
        return self._inspect(bytes(self._rest)) if self._rest else b""

    def _pass(self) -> None:
        if len(self._rest) > RECORD_BYTES_MAX and not self._cut(RECORD_BYTES_MAX):
            self._refuse(0, f"it does not end within {RECORD_BYTES_MAX >> 20} MiB: split it")
        end = self._cut(len(self._rest) - INSPECTED_BYTES)
        del self._rest[:end]
        self._passed += end
        self._due = len(self._rest) + SPLIT_BYTES

    def _cut(self, limit: int) -> int:
        """Where the last record within `limit` ends."""
        return self._rest.rfind(b"\n", 0, limit) + 1

    @abstractmethod
    def _inspect(self, content: bytes) -> bytes:
        """As `finish`, for the last records."""

    def _refuse(self, at: int, cause: str) -> NoReturn:
        raise InvalidError(
            f"journal {self._spec.name} holds {self._spec.content_type}, and takes only whole "
            f"records, so nothing was written. The record at byte {self._passed + at} of the "
            f"append: {cause}"
        )

    def _require_utf8(self, content: bytes) -> None:
        try:
            content.decode()
        except UnicodeDecodeError as error:
            self._refuse(content.rfind(b"\n", 0, error.start) + 1, "it is not UTF-8: send that")


class _JsonLines(WholeRecords):
    def _inspect(self, content: bytes) -> bytes:
        lacking = b"" if content.endswith(b"\n") else b"\n"
        self._require_utf8(content)
        if not _are_values(content + lacking):  # It may only have blank lines or marks.
            records = framing_for(self._spec).split(content + lacking, 0)
            if not _are_values(records.content):
                lines = records.content.split(b"\n")
                for at, line in zip(records.offsets.tolist(), lines, strict=False):
                    try:
                        _VALUES.decode(line)
                    except DECODE_ERRORS as error:
                        remedy = "put one whole JSON value on each line, as `jq -c` does"
                        self._refuse(at, f"{explain(line, error)}: {remedy}")
        return lacking


def _are_values(lines: bytes) -> bool:
    with contextlib.suppress(*DECODE_ERRORS):
        return len(_VALUES.decode_lines(lines)) == lines.count(b"\n")
    return False


class _Csv(WholeRecords):
    def _cut(self, limit: int) -> int:
        end = super()._cut(limit)
        if self._rest.find(b'"', 0, end) < 0:
            return end
        if not np.count_nonzero(np.frombuffer(self._rest, np.uint8, end) == _QUOTE) % 2:
            return end
        return framing_for(self._spec).boundary(b"", bytes(self._rest[:end]))

    def _inspect(self, content: bytes) -> bytes:
        lacking = b"" if content.endswith(b"\n") else b"\n"
        self._require_utf8(content := content + lacking)
        if b'"' in content:
            self._check_quotes(content)
        if self._spec.schema:
            self._check_widths(content, len(parse_columns(self._spec.schema)))
        return lacking

    def _check_quotes(self, content: bytes) -> None:
        """Readers pair quotes wherever they stand, so two inch marks would join their rows."""
        lines = (b"\n" + content).replace(b"\n" + codecs.BOM_UTF8, b"\n" * 4)
        array = np.frombuffer(lines, np.uint8)
        quotes, newlines = np.flatnonzero(array == _QUOTE), np.flatnonzero(array == _NEWLINE)
        opening, closing = quotes[::2], np.append(quotes[1::2], len(array))[: len(quotes[::2])]
        spans_lines = newlines.searchsorted(opening) != newlines.searchsorted(closing)
        stray = ~np.isin(array[opening - 1], [_QUOTE, _NEWLINE, _COMMA])
        if len(bad := opening[(stray & spans_lines) | (closing == len(array))]):
            at = framing_for(self._spec).boundary(b"", content[: bad[0] - 1])
            self._refuse(at, f"it has a quote that is never closed: {_QUOTING}")

    def _check_widths(self, content: bytes, width: int) -> None:
        if content.count(b"\n") == 1 and b'"' not in content and content.count(b",") + 1 == width:
            return  # One plain row is common, and NumPy's calls would cost more than its append.
        records = framing_for(self._spec).split(content, 0)
        fields = np.diff(unquoted(records.content, _COMMA).searchsorted(records.bounds)) + 1
        if len(bad := np.flatnonzero((fields != width) & (records.stamps.clocks == 0))):
            cause = f"it has {fields[bad[0]]} fields, and the schema {width} columns: correct it"
            self._refuse(int(records.offsets[bad[0]]), cause)


class _Frames(WholeRecords):
    def _cut(self, limit: int) -> int:
        return self._through(bytes(memoryview(self._rest)[:limit]))

    def _inspect(self, content: bytes) -> bytes:
        if (end := self._through(content)) < len(content):
            self._refuse(end, "its frame is cut short: send all of it in one append")
        return b""

    def _through(self, content: bytes) -> int:
        end, sound = sound_through(content)
        if not sound:
            self._refuse(
                end,
                f"it is not a frame: send {FIXED_MAGIC.hex(' ')}, a length of under "
                f"{RECORD_BYTES_MAX >> 20} MiB, and the payload",
            )
        return end


class _Own(WholeRecords):
    def _cut(self, limit: int) -> int:
        content = bytes(self._rest[:limit])
        self._inspect(content[: (end := framing_for(self._spec).boundary(b"", content))])
        return end

    def _inspect(self, content: bytes) -> bytes:
        framing = framing_for(self._spec)
        records = framing.split(content, 0)
        # All from a record that cannot be unframed is one record, with no UUID, and comes last.
        if len(records.offsets) and not records.stamps.clocks[-1]:
            try:
                framing.decode(content[records.offsets[-1] :])
            except RecordError as error:
                self._refuse(int(records.offsets[-1]), f"{error}: correct it")
        return b""


_BUILT_IN: Final[dict[str, type[WholeRecords]]] = {
    JSON_LINES: _JsonLines,
    CSV: _Csv,
    PROTOBUF: _Frames,
    AVRO: _Frames,
}


def check_for(spec: JournalSpec, *, own: bool = True) -> WholeRecords | None:
    """None if the journal is a log of any bytes. Without `own`, no user's framing is run."""
    if not spec.names_format:
        return None
    if kind := _BUILT_IN.get(spec.content_type):
        return kind(spec)
    return _Own(spec) if own and has_framing(spec.content_type) else None


def made_whole(spec: JournalSpec, content: bytes) -> bytes:
    if check := check_for(spec):
        check.feed(content)
        return content + check.finish()
    return content
