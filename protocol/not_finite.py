"""NaN and the infinities, which JSON lacks and msgspec would write as null."""

import math
from collections.abc import Sequence
from typing import Any, Final

import msgspec
import numpy as np

from .names import quote
from .records import RecordError
from .scalars import json_value

_PACKER: Final = msgspec.msgpack.Encoder(enc_hook=json_value)
_DOUBLE: Final = 0xCB  # Begins one in MessagePack.


def spell_real(real: float) -> float | str:
    if math.isfinite(real):
        return real
    return "NaN" if math.isnan(real) else "Infinity" if real > 0 else "-Infinity"


def spell_reals(value: Any) -> Any:
    """A copy of dicts and lists, with these numbers as text."""
    if isinstance(value, dict):
        return {key: spell_reals(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(spell_reals, value))
    return spell_real(value) if isinstance(value, float) else value


def check_finite(messages: Sequence[object], first: int = 0) -> None:
    """Raise RecordError for the first that holds such a number. JSON must be able to take them."""
    if not _may_hold_one(messages):
        return
    if len(messages) > 1:
        half = len(messages) // 2
        check_finite(messages[:half], first)
        check_finite(messages[half:], first + half)
        return
    plain = msgspec.to_builtins(messages[0], builtin_types=(msgspec.Raw,), enc_hook=json_value)
    if found := _find(plain):
        *path, real = found
        raise RecordError(
            f"the field {quote('.'.join(path))} holds {real}, which plain JSON lacks. Give None "
            "for a missing value, or declare the column as a double in the journal's schema",
            first,
        )


def _may_hold_one(messages: Sequence[object]) -> bool:
    """MessagePack keeps a double's bits, and those of these numbers have an exponent of ones."""
    try:
        packed = np.frombuffer(_PACKER.encode(list(messages)), np.uint8)
    except OverflowError:  # An integer of over 64 bits.
        return True
    at = np.flatnonzero(packed[:-2] == _DOUBLE)
    return bool(((packed[at + 1] & 0x7F == 0x7F) & (packed[at + 2] >= 0xF0)).any())


def _find(value: Any) -> list[str]:
    """The path to such a number, and then the number."""
    if isinstance(value, float):
        return [] if math.isfinite(value) else [str(spell_real(value))]
    if isinstance(value, dict):
        return next(([str(key), *found] for key in value if (found := _find(value[key]))), [])
    return next(filter(None, map(_find, value)), []) if isinstance(value, list | tuple) else []
