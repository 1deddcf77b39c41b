"""A file of JSON objects, checked and surveyed whole. Its records are passed on as they are."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Final

import msgspec
import numpy as np

from ...protocol.errors import InvalidError
from ...protocol.framing_json import DECODE_ERRORS
from ...protocol.names import quote
from ...protocol.type_text import COLUMNS_MAX
from .json_records import JsonBatch, check_object, read_json
from .json_shapes import VALUES, Shape, fields_of, merge_fields

FIELDS: Final = msgspec.json.Decoder(dict[str, msgspec.Raw])
LINES: Final = msgspec.json.Encoder()

_ESCAPED_COLON: Final = re.compile(rb"\\u003[aA]")


class JsonFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._encoding = path, encoding
        self.rows = 0
        self.notes: list[str] = []
        self.fields: dict[str, Shape] = {}  # No more are noted once there are too many to declare.
        self.rivals: set[str] = set()  # Keys that one record has in two cases, in lower case.
        for batch in read_json(path, encoding):
            records = _decode(batch)
            if len(self.fields) <= COLUMNS_MAX:
                fields = fields_of(records)
                self.fields = merge_fields(self.fields, fields)
                self._find_rivals(fields, records)
            self.rows += len(records)

    def batches(self, renames: Mapping[str, str]) -> Iterator[list[msgspec.Raw]]:
        for texts, _ in read_json(self._path, self._encoding):
            if renames.keys() & self.fields.keys():
                records = FIELDS.decode_lines(LINES.encode_lines(texts))
                texts = as_texts({renames.get(k, k): v for k, v in r.items()} for r in records)
            yield texts

    def place(self, row: int) -> str:
        index = row
        for _, lines in read_json(self._path, self._encoding):
            if index < len(lines):
                alone = np.count_nonzero(lines == lines[index]) == 1
                return f"line {lines[index]}" if alone else f"object {row + 1:,}"
            index -= len(lines)
        raise IndexError(row)

    def _find_rivals(self, names: Iterable[str], records: list[dict[str, Any]]) -> None:
        for folded, spelled in spellings(names).items():
            if len(keys := set(spelled)) > 1 and any(len(keys & r.keys()) > 1 for r in records):
                self.rivals.add(folded)


def spellings(names: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in dict.fromkeys(names):
        found[name.lower()].append(name)
    return found


def as_texts(records: Iterable[Mapping[str, object]]) -> list[msgspec.Raw]:
    return list(map(msgspec.Raw, map(LINES.encode, records)))


def _decode(batch: JsonBatch) -> list[dict[str, Any]]:
    content = LINES.encode_lines(batch.texts)
    try:
        records = VALUES.decode_lines(content)
        # The decoder keeps the last of two equal keys, and so drops a colon.
        sound = LINES.encode_lines(records).count(b":") == content.count(b":")
    except DECODE_ERRORS:
        for text, line in zip(batch.texts, batch.lines.tolist(), strict=True):
            check_object(bytes(text), line)
        raise InvalidError(f"line {batch.lines[0]} or one after it is nested too deeply") from None
    if not sound or _ESCAPED_COLON.search(content):
        for text, line in zip(batch.texts, batch.lines.tolist(), strict=True):
            try:
                json.loads(bytes(text), object_pairs_hook=_check_keys, parse_int=str)
            except (InvalidError, RecursionError) as error:
                raise InvalidError(f"line {line}: {error}") from None
    return records


def _check_keys(pairs: list[tuple[str, object]]) -> None:
    if len(dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidError(f"an object has the key {quote(name)} twice: remove or rename one")
