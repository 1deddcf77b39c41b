"""Which partition a message goes to. The hashes are Gazette's, so both agree on every key."""

import datetime
import decimal
import functools
import math
import operator
from collections import abc
from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, TypeAlias, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from .errors import InvalidError
from .framing_json import plain_value
from .records import RecordError

Mapping: TypeAlias = Literal["modulo", "rendezvous", "random"]
Key: TypeAlias = str | Callable[[Any], object]  # A field's name, or a function of the message.

_FNV_BASIS: Final = 0x811C9DC5
_FNV_PRIME: Final = 0x01000193
_VECTOR_KEYS_MIN: Final = 48  # With fewer, a step of NumPy costs more than the Python it saves.


def check_mapping(mapping: str, key: object = None) -> None:
    if mapping not in get_args(Mapping):
        raise InvalidError(f"mapping {mapping!r} is unknown. Use {', '.join(get_args(Mapping))}.")
    if key is not None and not isinstance(key, str) and not callable(key):
        raise InvalidError(f"key must be a field's name or a function of the message, not {key!r}.")
    if key is not None and mapping == "random":
        raise InvalidError("the random mapping takes no key. Leave out one of the two.")


def partition_of(key: object, names: Sequence[str], mapping: Mapping = "modulo") -> int:
    """The index in `names`, which are in order, of the journal that messages with `key` go to."""
    check_mapping(mapping)
    if mapping == "random":
        raise InvalidError("the random mapping gives a key no partition. Use modulo or rendezvous.")
    return int(partitions_of([key], names, mapping)[0])


def partitions_of(keys: Sequence[Any], names: Sequence[str], mapping: Mapping) -> NDArray[np.intp]:
    if not names:
        raise InvalidError("there is no partition to map a key to. Create a journal first.")
    hashes = _hash_keys(keys)
    if mapping == "modulo":
        return (hashes % len(names)).astype(np.intp)
    best, chosen = np.zeros_like(hashes), np.zeros(len(hashes), np.intp)
    for index, name in enumerate(names):
        weights = hashes ^ np.uint32(_hash_name(name))
        chosen[weights > best] = index
        np.maximum(best, weights, out=best)
    return chosen


def keys_of(messages: Sequence[Any], key: Key) -> list[object]:
    """Each message's key. A field is an item of a dict, and an attribute of anything else."""
    function: Callable[[Any], object]
    if isinstance(key, str):
        keyed = bool(messages) and isinstance(messages[0], abc.Mapping)
        mixed = len(set(map(type, messages))) > 1
        getter = operator.itemgetter(key) if keyed else operator.attrgetter(key)
        function = functools.partial(_field, key) if mixed or "." in key else getter
    else:
        function = key
    keys: list[object] = []
    try:
        keys.extend(map(function, messages))
    except Exception as error:
        cause = f"it has no field {key!r}" if isinstance(key, str) else f"its key raised {error!r}"
        raise RecordError(cause, len(keys)) from error
    return keys


def _field(name: str, message: object) -> object:
    return message[name] if isinstance(message, abc.Mapping) else getattr(message, name)


def _key_bytes(key: object) -> bytes:
    """Text as UTF-8 and anything else as JSON, so that 42, 42.0 and "42" are one key."""
    if isinstance(key, bytes):
        return key
    if isinstance(key, datetime.datetime) and key.tzinfo:
        key = key.astimezone(datetime.UTC)
    elif isinstance(key, float | np.floating | decimal.Decimal):
        real = float(key)
        key = (int(key) if key == int(key) else real) if math.isfinite(real) else None
    if not isinstance(key, str):
        key = msgspec.to_builtins(key, enc_hook=plain_value, order="deterministic")
    return key.encode() if isinstance(key, str) else msgspec.json.encode(key)


def _join_keys(keys: Sequence[Any]) -> tuple[bytes, Sequence[str | bytes]]:
    """All keys' bytes end to end, and something as long as each."""
    kinds = set(map(type, keys))
    if kinds <= {str, int}:
        texts = list(map(str, keys)) if int in kinds else keys
        if (joined := "".join(texts)).isascii():
            return joined.encode(), texts
    encoded: list[bytes] = []
    try:
        encoded.extend(map(str.encode if kinds == {str} else _key_bytes, keys))
    except (TypeError, ValueError) as error:
        raise RecordError(f"the key cannot be hashed: {error}", len(encoded)) from error
    return b"".join(encoded), encoded


def _hash_keys(keys: Sequence[Any]) -> NDArray[np.uint32]:
    """FNV-1a of each key, taking one byte of every key in a step."""
    joined, parts = _join_keys(keys)
    array = np.frombuffer(joined, np.uint8)
    lengths = np.fromiter(map(len, parts), np.intp, len(parts))
    # Shortest first, so the keys that still have bytes are always the last ones.
    order = np.argsort(lengths)
    cursors, lengths = (np.cumsum(lengths) - lengths)[order], lengths[order]
    hashes = np.full(len(parts), _FNV_BASIS, np.uint32)
    step = 0
    while len(parts) - (done := int(lengths.searchsorted(step, "right"))) >= _VECTOR_KEYS_MIN:
        hashes[done:] ^= array[step:].take(cursors[done:])
        hashes[done:] *= _FNV_PRIME
        step += 1
    for index in range(done, len(parts)):
        rest = joined[cursors[index] + step : cursors[index] + lengths[index]]
        hashes[index] = _fnv1a(rest, int(hashes[index]))
    restored = np.empty_like(hashes)
    restored[order] = hashes
    return restored


@functools.lru_cache(maxsize=4096)
def _hash_name(name: str) -> int:
    return _fnv1a(name.encode(), _FNV_BASIS)


def _fnv1a(content: bytes, value: int) -> int:
    for byte in content:
        value = (value ^ byte) * _FNV_PRIME & 0xFFFFFFFF
    return value
