"""Running a consumer's queries beside its transactions, each on a snapshot and with a deadline."""

import asyncio
import datetime
import decimal
import threading
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Final

import msgspec

from ..protocol.errors import NotPrimaryError, QueryError
from .api import Consumer
from .shape import describe_error
from .state import CommittedState, Values
from .store import Snapshot

QUERY_THREADS: Final = 4
QUERY_S_MAX: Final = 30.0

_KEPT_TYPES: Final = (
    bytes,
    bytearray,
    datetime.datetime,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    uuid.UUID,
)


class Query:
    """One call of a query on a snapshot."""

    def __init__(self, consumer: Consumer[Any], snapshot: Snapshot, values: Values) -> None:
        self._consumer, self._snapshot = consumer, snapshot
        self._resources = ExitStack()
        self._db: Any = None
        self._lock = threading.Lock()  # So that no `db` is interrupted after it has gone back.
        self._state = CommittedState(snapshot, values, self._open_db)

    def call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The caller may not have the consumer's classes, so neither results nor errors use them.
        try:
            with self._resources:
                try:
                    result = getattr(self._consumer, method)(self._state, *args, **kwargs)
                    return msgspec.to_builtins(result, builtin_types=_KEPT_TYPES, enc_hook=_plain)
                finally:
                    self._state.end()
                    with self._lock:
                        self._db = None
        except BaseException as error:
            raise QueryError(f"query {method} raised:\n{describe_error(error)}") from None

    def end(self) -> None:
        """A thread cannot be stopped, but an overdue query fails at its next read."""
        self._state.end()
        with self._lock:
            if self._db is not None:
                self._snapshot.interrupt(self._db)

    def _open_db(self) -> Any:
        if self._db is None:
            self._db = self._resources.enter_context(self._snapshot.reading())
        return self._db


class Queries:
    def __init__(self, values: Values) -> None:
        self.consumer: Consumer[Any] | None = None  # Once it is open.
        self._values = values
        self._threads = ThreadPoolExecutor(QUERY_THREADS, "query")

    async def run(
        self, snapshot: Snapshot, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        assert self.consumer is not None
        query = Query(self.consumer, snapshot, self._values)
        try:
            answer = self._threads.submit(query.call, method, args, kwargs)
        except RuntimeError:
            raise NotPrimaryError("the shard has just moved: get its handle again") from None
        try:
            async with asyncio.timeout(QUERY_S_MAX):
                return await asyncio.wrap_future(answer)
        except TimeoutError:
            raise QueryError(
                f"query {method} did not end within {QUERY_S_MAX:g} s: make it read less state"
            ) from None
        finally:
            query.end()

    def close(self) -> None:
        self._threads.shutdown(wait=False)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value.items())
    if hasattr(value, "to_pylist"):  # Arrow's.
        return value.to_pylist()
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
        return value.tolist()
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"a query must return plain data or structs, not a {type(value).__name__}")
