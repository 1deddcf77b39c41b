"""What a shard needs of a local store. The recovery log copies its files and knows no more."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

Changes = Mapping[bytes, bytes | None]  # None deletes the key.


class View(Protocol):
    def get(self, key: bytes) -> bytes | None: ...

    def scan(self, start: bytes, stop: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The items with `start <= key < stop`, in order."""


class FileWrite(NamedTuple):
    name: str
    offset: int
    content: bytes


class BaseFile(NamedTuple):
    name: str
    immutable: bool  # Its name always means the same bytes, so later bases need not ship it.


class StateStore(View, Protocol):
    """A database in one folder. The files of a base, with the writes of every later commit
    applied in order, must open as a copy of it.

    Calls block. `commit` and `take_base` never overlap; reads may overlap either.
    """

    @property
    def backlog(self) -> float:
        """How much was written since the last base, where 1 calls for the next."""

    def checkpoint(self) -> bytes | None:
        """What the last commit stored. None in a new store."""

    def commit(self, changes: Changes, checkpoint: bytes) -> list[FileWrite]:
        """Store both atomically, and return what that did to the files."""

    def snapshot(self) -> View:
        """The state as it is now, for any thread, unaffected by later commits or by `close`."""

    def take_base(self, folder: Path) -> list[BaseFile]:
        """Create `folder`, holding a copy of the store that later commits leave alone."""

    def close(self) -> None: ...


class OpenStore(Protocol):
    def __call__(self, folder: Path, /) -> StateStore:
        """Open the files in `folder`, or start a store if it is empty."""
