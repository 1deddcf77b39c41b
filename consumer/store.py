"""Where a shard keeps its state and its checkpoint. Subclass `StateStore` for a new kind."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from ..protocol.errors import InvalidError

Changes = Mapping[bytes, bytes | None]  # Those of `txn.state`. None deletes the key.


class Place(NamedTuple):
    shard: str  # Its id.
    identity: str  # Unlike the id, never used again once the application is removed or reset.
    folder: Path  # Local, and this session's alone.


class View:
    """What `state` reads. A store without `state` leaves these as they are."""

    def get(self, key: bytes) -> bytes | None:
        raise InvalidError("this consumer's store has no keys and values: use `db` instead")

    def scan(self, start: bytes, stop: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The items with `start <= key < stop`, in order."""
        raise InvalidError("this consumer's store has no keys and values: use `db` instead")


class Snapshot(View):
    """What queries see after one commit. They use it from several threads at once."""

    def reading(self) -> AbstractContextManager[Any]:
        """One query's `state.db`."""
        return nullcontext()

    def interrupt(self, db: Any) -> None:
        """From another thread: end what an overdue query is doing with its `db`, if that can be."""


class StoreSession(View, ABC):
    """One primary's use of a store. Calls block, and all come from one thread.

    After any of them raises, only `close` is called.
    """

    @abstractmethod
    def checkpoint(self) -> bytes | None:
        """What the last commit stored. None in a new store."""

    @abstractmethod
    def begin(self) -> Any:
        """Start a transaction, and return its `txn.db`."""

    @abstractmethod
    def commit(self, changes: Changes, checkpoint: bytes) -> None:
        """Store the transaction and the checkpoint, durably and atomically.

        Raise NotPrimaryError, and store neither, if the shard has been opened again since.
        """

    @abstractmethod
    def rollback(self) -> None: ...

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """Called between transactions. It must never show one that has not committed."""

    @abstractmethod
    def close(self) -> None: ...

    def has_written(self) -> bool:
        """Whether the open transaction may have changed something through `db`."""
        return True


class StateStore(ABC):
    """The value of a consumer's `store`."""

    @abstractmethod
    def open(self, place: Place) -> StoreSession:
        """Open the shard's state, so that no earlier session of it can commit again."""


class FileWrite(NamedTuple):
    name: str
    offset: int
    content: bytes


class BaseFile(NamedTuple):
    name: str
    immutable: bool  # Its name always means the same bytes, so later bases need not ship it.


class LoggedSession(StoreSession):
    """A database in the place's folder, which the recovery log makes durable and fences.

    The files of a base, with the writes of every later commit applied in order, must open as a
    copy of it. A snapshot shows exactly one commit, and outlives later ones and `close`.
    """

    @property
    @abstractmethod
    def backlog(self) -> float:
        """How much was written since the last base, where 1 calls for the next."""

    @property
    def batch(self) -> Any:
        raise InvalidError("only RocksDB has `txn.batch`: use `txn.db` or `txn.state`")

    @abstractmethod
    def take_writes(self) -> Sequence[FileWrite]:
        """What the commit just made did to the files."""

    @abstractmethod
    def take_base(self, folder: Path) -> list[BaseFile]:
        """Create `folder`, holding a copy as of the last commit. A transaction may be open."""
