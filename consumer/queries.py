"""Running a consumer's queries beside its transactions, each on a snapshot and with a deadline."""

import asyncio
import datetime
import decimal
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

import msgspec

from ..protocol.errors import NotPrimaryError, QueryError
from .api import Consumer
from .shape import describe_error
from .state import CommittedState, Values
from .store import View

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


class Queries:
    def __init__(self, consumer: Consumer[Any], values: Values) -> None:
        self._consumer, self._values = consumer, values
        self._threads = ThreadPoolExecutor(QUERY_THREADS, "query")

    async def run(
        self, view: View, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        state = CommittedState(view, self._values)
        try:
            answer = self._threads.submit(self._call, method, state, args, kwargs)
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
            state.end()  # A thread cannot be stopped, but an overdue query fails at its next read.

    def _call(
        self, method: str, state: CommittedState, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # The caller may not have the consumer's classes, so neither results nor errors use them.
        try:
            result = getattr(self._consumer, method)(state, *args, **kwargs)
            return msgspec.to_builtins(result, builtin_types=_KEPT_TYPES, enc_hook=_plain)
        except BaseException as error:
            raise QueryError(f"query {method} raised:\n{describe_error(error)}") from None

    def close(self) -> None:
        self._threads.shutdown(wait=False)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value.items())
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
        return value.tolist()
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"a query must return plain data or structs, not a {type(value).__name__}")
