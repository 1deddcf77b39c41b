"""State keys as bytes that sort the way the keys do. Format 1, which the checkpoint names.

A key begins with its type's tag. Inside a tuple, text, bytes and tuples end with a zero byte, and
a zero within them is followed by 0xFF. Keys that begin with a zero byte are the framework's.
"""

import operator
from typing import Any, Final

from ..protocol.errors import InvalidError
from ..protocol.names import quote
from .api import Key

FIRST: Final = b"\x01"
PAST_LAST: Final = b"\xff"

_NONE, _INT, _BYTES, _TEXT, _TUPLE = range(1, 6)
_INT_BYTES: Final = 9
_INT_BIAS: Final = 1 << (8 * _INT_BYTES - 1)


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
        return b"\x02" + (operator.index(key) + _INT_BIAS).to_bytes(_INT_BYTES)
    except (TypeError, OverflowError):
        raise InvalidError(
            f"{quote(key)} cannot be a state key: "
            "use text, bytes, a 64-bit integer, None or a tuple of those"
        ) from None


def _encode_part(part: Any) -> bytes:
    encoded = encode_key(part)
    if isinstance(part, str | bytes):
        return encoded.replace(b"\0", b"\0\xff") + b"\0"
    return encoded + b"\0" if isinstance(part, tuple) else encoded


def decode_key(encoded: bytes) -> Key:
    tag = encoded[0]
    if tag == _TEXT:
        return encoded[1:].decode("utf-8", "surrogatepass")
    if tag == _BYTES:
        return encoded[1:]
    if tag == _TUPLE:
        return _decode_parts(encoded, 1)[0]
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
            end = at + 1 + (_INT_BYTES if tag == _INT else 0)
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
