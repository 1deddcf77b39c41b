"""Durations as Go writes them (`1h30m`, `500ms`), with days as well."""

import re
from fractions import Fraction
from typing import Final

from .errors import InvalidError
from .names import quote

DURATION_S_MAX: Final = 200 * 365 * 86_400  # Go's own end at 292 years.
DURATION_CHARS_MAX: Final = 64

_UNIT_NS: Final = {
    "d": 86_400 * 10**9,
    "h": 3_600 * 10**9,
    "m": 60 * 10**9,
    "s": 10**9,
    "ms": 10**6,
    "us": 10**3,
    "µs": 10**3,
    "μs": 10**3,
    "ns": 1,
}
_PART: Final = re.compile(r"([0-9]++\.?+[0-9]*+|\.[0-9]++)(ms|us|µs|μs|ns|d|h|m|s)")
_WHOLE: Final = re.compile(rf"0|(?:{_PART.pattern})+")


def parse_duration(text: str) -> float:
    """Seconds. A number without a unit is refused: Go would read nanoseconds, Python seconds."""
    if len(text) > DURATION_CHARS_MAX or not _WHOLE.fullmatch(text):
        raise InvalidError(
            f"{quote(text)} is not a duration: give a number and a unit, as in 30s, 1h30m or 7d"
        )
    total_ns = sum(Fraction(number) * _UNIT_NS[unit] for number, unit in _PART.findall(text))
    if total_ns > DURATION_S_MAX * 10**9:
        raise InvalidError(f"{quote(text)} is over 200 years: give a shorter duration")
    return round(total_ns) / 10**9


def format_duration(seconds: float) -> str:
    """The text that both `parse_duration` and Go read back, so without days."""
    minutes, rest_ns = divmod(round(Fraction(repr(seconds)) * 10**9), 60 * 10**9)
    hours, minutes = divmod(minutes, 60)
    rest = f"{rest_ns // 10**9}.{rest_ns % 10**9:09}".rstrip("0").rstrip(".")
    parts = [(str(hours), "h"), (str(minutes), "m"), (rest, "s")]
    return "".join(number + unit for number, unit in parts if number != "0") or "0s"
