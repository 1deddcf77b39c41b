"""State keys as bytes that sort the way the keys do. Equal keys have the same bytes.

A key begins with its type's tag. Inside a tuple, text, bytes and tuples end with a zero byte, and
a zero within them is followed by 0xFF. A number is its floor, and then any fraction as 0xFF, its
digits and a zero byte. Keys that begin with a zero byte are the framework's.
"""

import datetime as dt
import decimal
import enum
import math
import operator
from typing import Any, Final
from uuid import UUID

from ..protocol.errors import InvalidError
from ..protocol.names import quote
from .api import Key

FIRST: Final = b"\x01"
PAST_LAST: Final = b"\xff"
FRACTION_DIGITS_MAX: Final = 1100  # Enough for any float.

_NONE, _INT, _BYTES, _TEXT, _TUPLE, _DATE, _UUID = range(1, 8)
_LOCAL_TIME, _INSTANT, _TIME, _DURATION, _ENUM = range(8, 13)
_INT_BYTES: Final = 9
_INT_BIAS: Final = 1 << (8 * _INT_BYTES - 1)
_WIDTHS: Final = {_NONE: 0, _INT: _INT_BYTES, _DATE: _INT_BYTES, _UUID: 16}
_PLAIN: Final = frozenset({str, bytes, int, type(None), dt.date, UUID})
_MICROSECOND: Final = dt.timedelta(microseconds=1)
_UNROUNDED: Final = decimal.Context(prec=FRACTION_DIGITS_MAX, traps=[decimal.Inexact])


def is_plain_key(key: Any) -> bool:
    """Whether `decode_key` gives it back. Others can be equal and unlike, as 9.50 and 9.5."""
    kind = type(key)
    if kind is tuple:
        return _PLAIN.issuperset(map(type, key)) or all(map(is_plain_key, key))
    return kind in _PLAIN


def comparable(key: Any) -> Any:
    """The key in UTC, since within a zone Python takes the two of a repeated hour to be equal."""
    if isinstance(key, tuple):
        return tuple(map(comparable, key))
    return key.astimezone(dt.UTC) if isinstance(key, dt.datetime) and key.tzinfo else key


def encode_key(key: Any) -> bytes:
    if isinstance(key, str):
        return b"\x04" + key.encode("utf-8", "surrogatepass")
    if isinstance(key, bytes):
        return b"\x03" + key
    if isinstance(key, tuple):
        return b"\x05" + b"".join(map(_encode_part, key))
    if key is None:
        return b"\x01"
    try:
        if isinstance(key, int):
            return b"\x02" + (operator.index(key) + _INT_BIAS).to_bytes(_INT_BYTES)
        return _encode_other(key)
    except (TypeError, ValueError, ArithmeticError):
        raise InvalidError(
            f"{quote(key)} cannot be a state key: use text, bytes, a number between -2**71 and "
            "2**71, a date, a time, a UUID, an enum, None or a tuple of those"
        ) from None


def encode_plain_keys(keys: list[Any]) -> list[bytes] | None:
    """None unless all are plain. Text takes no Python for each."""
    kinds = set(map(type, keys))
    if kinds == {str} and "".join(keys).isascii():
        return list(map(b"\x04".__add__, map(str.encode, keys)))
    return list(map(encode_key, keys)) if kinds <= _PLAIN or all(map(is_plain_key, keys)) else None


def _encode_other(key: Any) -> bytes:
    if isinstance(key, UUID):
        return bytes([_UUID]) + key.bytes
    if getattr(key, "nanosecond", 0) or getattr(key, "nanoseconds", 0):  # pandas'.
        raise ValueError
    if isinstance(key, dt.datetime):
        since = dt.datetime.combine(key.date(), key.time()) - dt.datetime.min
        if (offset := key.utcoffset()) is None:
            return _counted(_LOCAL_TIME, since // _MICROSECOND)
        return _counted(_INSTANT, (since - offset) // _MICROSECOND)
    if isinstance(key, dt.date):
        return _counted(_DATE, key.toordinal())
    if isinstance(key, dt.time):
        since = dt.datetime.combine(dt.date.min, key) - dt.datetime.min
        return _counted(_TIME, since // _MICROSECOND)
    if isinstance(key, dt.timedelta):
        return _counted(_DURATION, key // _MICROSECOND)
    if isinstance(key, float | decimal.Decimal):
        return _encode_number(decimal.Decimal(key))
    if isinstance(key, enum.Enum):
        return bytes([_ENUM]) + _encode_part(type(key).__qualname__) + _encode_part(key.value)
    return _counted(_INT, operator.index(key))


def _encode_number(number: decimal.Decimal) -> bytes:
    if number and not -FRACTION_DIGITS_MAX < number.adjusted() < 3 * _INT_BYTES:
        raise OverflowError
    floor = math.floor(number)
    digits = f"{_UNROUNDED.subtract(number, floor):f}".rstrip("0")[2:] if number != floor else ""
    return _counted(_INT, floor) + (b"\xff%s\0" % digits.encode() if digits else b"")


def _counted(tag: int, count: int) -> bytes:
    return bytes([tag]) + (count + _INT_BIAS).to_bytes(_INT_BYTES)


def _encode_part(part: Any) -> bytes:
    encoded = encode_key(part)
    if isinstance(part, str | bytes):
        return encoded.replace(b"\0", b"\0\xff") + b"\0"
    return encoded + b"\0" if isinstance(part, tuple) else encoded


def decode_key(encoded: bytes) -> Key:
    """For a plain key. Any other is stored with its value."""
    tag = encoded[0]
    if tag == _TEXT:
        return encoded[1:].decode("utf-8", "surrogatepass")
    if tag == _BYTES:
        return encoded[1:]
    if tag == _TUPLE:
        return _decode_parts(encoded, 1)[0]
    if tag == _UUID:
        return UUID(bytes=encoded[1:])
    if tag == _DATE:
        return dt.date.fromordinal(int.from_bytes(encoded[1:]) - _INT_BIAS)
    return None if tag == _NONE else int.from_bytes(encoded[1:]) - _INT_BIAS


def _decode_parts(encoded: bytes, at: int) -> tuple[tuple[Key, ...], int]:
    parts: list[Key] = []
    part: Key
    while at < len(encoded) and (tag := encoded[at]):
        if tag == _TUPLE:
            part, at = _decode_parts(encoded, at + 1)
        elif tag in (_TEXT, _BYTES):
            end = encoded.index(0, at)
            while encoded[end + 1 : end + 2] == b"\xff":
                end = encoded.index(0, end + 2)
            part, at = decode_key(encoded[at:end].replace(b"\0\xff", b"\0")), end + 1
        else:
            end = at + 1 + _WIDTHS[tag]
            part, at = decode_key(encoded[at:end]), end
        parts.append(part)
    return tuple(parts), at + 1


def key_range(start: Key, stop: Key, prefix: Key) -> tuple[bytes, bytes]:
    """The half-open range of encoded keys that a scan covers."""
    low = FIRST if start is None else encode_key(start)
    high = PAST_LAST if stop is None else encode_key(stop)
    if prefix is None:
        return low, high
    first = encode_key(prefix)
    if isinstance(prefix, bytes):
        kept = first.rstrip(b"\xff")
        past = kept[:-1] + bytes([kept[-1] + 1])
    else:
        past = first + b"\xff"  # Neither UTF-8 nor a tag is ever 0xFF.
    return max(low, first), min(high, past)
