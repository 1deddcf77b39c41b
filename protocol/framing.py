"""Picks a journal's framing by its labels."""

import functools
from collections.abc import Callable
from typing import Final

from .columns import parse_columns
from .errors import InvalidError
from .framing_csv import Csv
from .framing_json import UUID_FIELD, JsonLines
from .labels import label_value
from .records import Framing, RecordError
from .specs import CSV, JSON_LINES, JournalSpec

__all__ = ["Framing", "RecordError", "framing_for", "uuid_field"]


def uuid_field(spec: JournalSpec) -> str:
    return label_value(spec.labels, "uuid-field") or UUID_FIELD


_FRAMINGS: Final[dict[str, Callable[[JournalSpec], Framing]]] = {
    JSON_LINES: lambda spec: JsonLines(uuid_field(spec)),
    CSV: lambda spec: Csv(parse_columns(spec.schema) if spec.schema else ()),
}


@functools.lru_cache(maxsize=4096)
def framing_for(spec: JournalSpec) -> Framing:
    if spec.content_type not in _FRAMINGS:
        raise InvalidError(
            f"journal {spec.name} has content-type {spec.content_type!r}, which has no message "
            f"framing. Label it {' or '.join(_FRAMINGS)}, or append and read it as plain bytes."
        )
    return _FRAMINGS[spec.content_type](spec)
