"""The typed mappings that consumers and queries see, over a store's bytes."""

import heapq
from collections.abc import ItemsView, Iterator, ValuesView
from itertools import groupby
from typing import Any, Final, NoReturn, cast

import msgspec

from ..protocol.errors import InvalidError
from ..protocol.names import quote
from .api import Key, MutableState, QueryState, State
from .keys import decode_key, encode_key, key_range
from .store import Changes, StateView

CACHE_KEYS_MAX: Final = 250_000
CACHE_VALUE_BYTES_MAX: Final = 64
VALUE_BYTES_MAX: Final = 256 << 20

_IMMUTABLE: Final = frozenset({int, float, bool, str, bytes, type(None)})
_ABSENT: Final[Any] = object()
_UNKNOWN: Final[Any] = object()


class Values:
    """Turns values into MessagePack and back, refusing one that would come back different."""

    def __init__(self, state_type: Any) -> None:
        self._typed = state_type is not Any
        self._plain = {kind for kind in _IMMUTABLE if state_type in (Any, kind)}
        self._encode = msgspec.msgpack.Encoder().encode
        try:
            self._decode = msgspec.msgpack.Decoder(state_type).decode
        except (TypeError, NameError) as error:
            raise InvalidError(f"state_type cannot be stored: {error}") from None

    def decode(self, key: Any, encoded: bytes) -> Any:
        try:
            return self._decode(encoded)
        except msgspec.ValidationError as error:
            raise InvalidError(
                f"the stored state[{quote(key)}] does not fit state_type: {error}"
            ) from None

    def encode_plain(self, values: list[Any]) -> list[bytes] | None:
        """With no Python for each, if all are small and would be read back as they are."""
        if not self._plain.issuperset(map(type, values)):
            return None
        try:
            encoded = list(map(self._encode, values))
        except (ValueError, OverflowError):
            return None
        return encoded if max(map(len, encoded), default=0) <= CACHE_VALUE_BYTES_MAX else None

    def encode(self, key: Any, value: Any) -> tuple[bytes, Any]:
        """The bytes to store, and the value that they stand for."""
        try:
            encoded = self._encode(value)
            if len(encoded) > VALUE_BYTES_MAX:
                raise ValueError(f"it is over {VALUE_BYTES_MAX} bytes, so split it between keys")
            if type(value) in self._plain:
                return encoded, value
            stored = self._decode(encoded)
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InvalidError(f"state[{quote(key)}] cannot be stored: {error}") from None
        if not self._typed and not _same(value, stored):
            raise InvalidError(
                f"state[{quote(key)}] = {quote(value)} would be read back as {quote(stored)}: "
                "set `state_type` on the consumer to the type of its values"
            )
        return encoded, stored


def _same(value: Any, stored: Any) -> bool:
    # By ==, NaN would differ from itself, and a nested Counter would pass for the dict it becomes.
    return type(value) is type(stored) and repr(value) == repr(stored)


class _Items(ItemsView[Any, Any]):
    _mapping: State

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self._mapping.scan()


class _Values(ValuesView[Any]):
    _mapping: State

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.scan())


class _Scanning(State):
    """The parts of a mapping that follow from `get` and `scan`."""

    def __getitem__(self, key: Any) -> Any:
        if (value := self.get(key, _ABSENT)) is _ABSENT:
            raise KeyError(key)
        return value

    def __iter__(self) -> Iterator[Any]:
        return (key for key, _ in self.scan())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return next(self.scan(), None) is not None

    def items(self) -> ItemsView[Any, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)


class _Ended:
    """Takes the place of an ended state's insides, so that a live one needs no check."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *_: object) -> NoReturn:
        raise InvalidError(self._message)

    get = scan = __contains__ = __iter__ = _refuse
    db = property(_refuse)


class CommittedState(_Scanning, QueryState):
    """What a query sees."""

    def __init__(self, view: StateView, values: Values) -> None:
        self._view, self._values = view, values

    @property
    def db(self) -> Any:
        if (db := self._view.db) is None:
            raise InvalidError("this consumer's store has no `db` for queries: use `state` itself")
        return db

    def get(self, key: Any, default: Any = None) -> Any:
        encoded = self._view.get(encode_key(key))
        return default if encoded is None else self._values.decode(key, encoded)

    def scan(
        self, start: Key = None, stop: Key = None, *, prefix: Key = None
    ) -> Iterator[tuple[Any, Any]]:
        view = self._view
        for encoded_key, encoded in view.scan(*key_range(start, stop, prefix)):
            if self._view is not view:
                self._view.get(encoded_key)  # The query has ended, so this raises.
            key = decode_key(encoded_key)
            yield key, self._values.decode(key, encoded)

    def __len__(self) -> int:
        return sum(1 for _ in self._view.scan(*key_range(None, None, None)))

    def __setitem__(self, key: Any, value: Any = None) -> NoReturn:
        raise InvalidError("a query cannot change state: do that in consume, through txn.state")

    __delitem__ = __setitem__

    def end(self) -> None:
        ended = _Ended("this query has ended: use the state given to each call")
        self._view = cast(StateView, ended)


class BufferedState(_Scanning, MutableState):
    """One transaction's state. As in a dict, changing a value in place changes the state.

    `cache` holds small immutable values from one commit to the next. It also holds this
    transaction's writes, so it must be dropped if the transaction does not commit.
    """

    def __init__(self, view: StateView, values: Values, cache: dict[Any, Any]) -> None:
        self._view, self._values, self._cache = view, values, cache
        self._written: set[Any] = set()
        self._lent: dict[Any, bytes] = {}  # The stored form of each value that is not to be cached.

    @property
    def touched(self) -> int:
        """How many keys the commit will have to look at."""
        return len(self._written) + len(self._lent)

    def get(self, key: Any, default: Any = None) -> Any:
        value = self._cache.get(key, _UNKNOWN)
        if value is _UNKNOWN:
            encoded = self._view.get(encode_key(key))
            value = self._cache[key] = _ABSENT if encoded is None else self._load(key, encoded)
        return default if value is _ABSENT else value

    def _load(self, key: Any, encoded: bytes) -> Any:
        value = self._values.decode(key, encoded)
        if type(value) not in _IMMUTABLE or len(encoded) > CACHE_VALUE_BYTES_MAX:
            self._lent[key] = encoded
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self._cache:
            encode_key(key)  # A bad key fails on the user's line.
        self._cache[key] = value
        self._written.add(key)

    def __delitem__(self, key: Any) -> None:
        if self.get(key, _ABSENT) is _ABSENT:
            raise KeyError(key)
        self[key] = _ABSENT

    def clear(self) -> None:
        for key in self:
            self[key] = _ABSENT

    def scan(
        self, start: Key = None, stop: Key = None, *, prefix: Key = None
    ) -> Iterator[tuple[Any, Any]]:
        low, high = key_range(start, stop, prefix)
        written = sorted((key, b"") for key in map(encode_key, self._written) if low <= key < high)
        merged = heapq.merge(self._view.scan(low, high), written)
        for encoded_key, found in groupby(merged, lambda item: item[0]):
            key = decode_key(encoded_key)
            value = self._cache.get(key, _UNKNOWN)
            if value is _UNKNOWN:
                value = self._values.decode(key, encoded := next(found)[1])
                if type(value) not in _IMMUTABLE:
                    self._cache[key], self._lent[key] = value, encoded
            if value is not _ABSENT:
                yield key, value

    def finish(self) -> Changes:
        """End the transaction, and return what it changed."""
        cache, keys = self._cache, self._written
        self.end()
        plain = None if self._lent else self._values.encode_plain([*map(cache.get, keys)])
        if plain is None:
            changes = self._encode_each(cache)
        else:
            changes = dict(zip(map(encode_key, keys), plain, strict=True))
        if len(cache) > CACHE_KEYS_MAX:
            cache.clear()
        return changes

    def _encode_each(self, cache: dict[Any, Any]) -> dict[bytes, bytes | None]:
        lent, encode = self._lent, self._values.encode
        changes: dict[bytes, bytes | None] = {}
        for key in self._written.union(lent):
            value = cache[key]
            if value is _ABSENT:
                changes[encode_key(key)] = None
                continue
            encoded, cache[key] = encode(key, value)
            if encoded != lent.get(key):
                changes[encode_key(key)] = encoded
            if type(value) not in _IMMUTABLE or len(encoded) > CACHE_VALUE_BYTES_MAX:
                del cache[key]
        return changes

    def end(self) -> None:
        ended: Any = _Ended("this transaction has ended: use the txn given to each call of consume")
        self._view = self._cache = ended
