"""What a user's consumer is written against. It imports nothing heavy."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, MutableMapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, ClassVar, Final, Generic, Protocol, TypeVar
from uuid import UUID

from .store import StateStore

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])
Key = (
    str | bytes | float | Decimal | date | time | timedelta | UUID | Enum | tuple["Key", ...] | None
)
Done = Awaitable[None] | None  # Each of a consumer's methods but its queries may be async.

QUERY_MARK: Final = "__tidings_query__"


class State(Mapping[Any, Any]):
    """A shard's keys and values, iterated in key order. A query gets this read-only form."""

    def scan(
        self, start: Key = None, stop: Key = None, *, prefix: Key = None
    ) -> Iterator[tuple[Any, Any]]:
        """The items with `start <= key < stop` whose key begins with `prefix`. None is no bound."""
        raise NotImplementedError


class QueryState(State):
    @property
    def db(self) -> Any:
        """The store itself, for reading."""
        raise NotImplementedError


class MutableState(State, MutableMapping[Any, Any]):
    """The state inside a transaction. Changes are held back until it commits."""


class Transaction(Protocol):
    """Whatever is done through a transaction takes effect once, or not at all."""

    @property
    def shard(self) -> str:
        """The id of the shard that runs it."""

    @property
    def source(self) -> str:
        """In `consume`, the journal that the messages came from."""

    @property
    def state(self) -> MutableState: ...

    @property
    def db(self) -> Any:
        """The store itself, such as a SQL connection inside this transaction."""

    @property
    def batch(self) -> Any:
        """With RocksDB, the WriteBatch that commits with this transaction."""

    def publish(
        self,
        selector: str,
        messages: Iterable[Any],
        *,
        key: str | Callable[[Any], Any] | None = None,
    ) -> None:
        """Send messages to the selected journals. Readers see them once this has committed."""


class Consumer(Generic[T]):
    """Subclass `Consumer[Message]` and define `consume`. Each shard makes one instance."""

    store: StateStore | None = None
    """Where state is kept. None is RocksDB. `__init__` may set it."""

    state_type: ClassVar[Any] = Any
    """The type that the state's values are checked against. It makes records smaller and faster."""

    arrow_schema: ClassVar[Any] = None
    """With a pyarrow schema here, `consume` gets a RecordBatch in place of a list."""

    messages_max: ClassVar[int | None] = None
    """The most that one call of `consume` gets. By default it gets all that was read at once."""

    tick_s: float = 1.0
    """How often `on_tick` runs."""

    def consume(self, txn: Transaction, messages: list[T], /) -> Done:
        """Handle a batch. It may run again after a failure; effects through `txn` happen once."""
        raise NotImplementedError

    def on_open(self, txn: Transaction, /) -> Done:
        """Runs in a transaction of its own, before this instance gets any message or query."""
        return None

    def on_tick(self, txn: Transaction, /) -> Done:
        """Runs every `tick_s`, whether or not there is input."""
        return None

    def before_commit(self, txn: Transaction, /) -> Done:
        """Runs last in each transaction. After a failed one, a new instance is made."""
        return None

    def on_close(self) -> Done:
        """Runs when this instance is dropped, unless its process is killed."""
        return None


def query(method: Method) -> Method:
    """Make `method(self, state, ...)` callable on a shard's handle. It sees committed state."""
    setattr(method, QUERY_MARK, True)
    return method
