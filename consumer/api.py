"""What a user's consumer is written against. It imports nothing heavy."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, ClassVar, Final, Generic, Protocol, TypeVar

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

Key = str | bytes | int | tuple["Key", ...] | None
QUERY_MARK: Final = "__tidings_query__"


class State(Mapping[Any, Any]):
    """A shard's keys and values, iterated in key order. A query gets this read-only form."""

    def scan(
        self, start: Key = None, stop: Key = None, *, prefix: Key = None
    ) -> Iterator[tuple[Any, Any]]:
        """The items with `start <= key < stop` whose key begins with `prefix`. None is no bound."""
        raise NotImplementedError


class MutableState(State, MutableMapping[Any, Any]):
    """The state inside a transaction. Changes are held back until it commits."""


class Transaction(Protocol):
    """Whatever is done through a transaction takes effect once, or not at all."""

    @property
    def shard(self) -> str:
        """The id of the shard that runs it."""

    @property
    def state(self) -> MutableState: ...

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

    state_type: ClassVar[Any] = Any
    """The type of the state's values, needed if they are more than numbers, text, lists, dicts."""

    def consume(self, txn: Transaction, messages: list[T], /) -> None:
        """Handle a batch. It may run again after a failure; effects through `txn` happen once."""
        raise NotImplementedError


def query(method: Method) -> Method:
    """Make `method(self, state, ...)` callable on a shard's handle. It sees committed state."""
    setattr(method, QUERY_MARK, True)
    return method
