"""The store of a consumer that only publishes. Its recovery log holds just the checkpoint."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Final

from .logged import BaseFile, FileWrite, LoggedSession, is_new
from .store import Changes, Place, StateStore, StateView, no_state

BASE_AFTER_BYTES: Final = 4 << 20

_FILE: Final = "checkpoint"
_LENGTH_BYTES: Final = 4  # Of a prefix, since a longer checkpoint leaves its end in the file.


class Stateless(StateStore):
    """No `txn.state` and no `txn.db`. What the consumer publishes is still exactly once."""

    def open(self, place: Place) -> "StatelessSession":
        return StatelessSession(place.folder)


class StatelessSession(LoggedSession):
    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE
        self._content = b"" if is_new(folder, _FILE) else self._path.read_bytes()

    def checkpoint(self) -> bytes | None:
        length = int.from_bytes(self._content[:_LENGTH_BYTES])
        return self._content[_LENGTH_BYTES : _LENGTH_BYTES + length] or None

    def commit(self, changes: Changes, checkpoint: bytes) -> None:
        if changes:
            raise no_state()
        self._content = len(checkpoint).to_bytes(_LENGTH_BYTES) + checkpoint

    def read(self) -> AbstractContextManager[StateView]:
        return nullcontext(StateView())

    def backlog(self, written: int) -> float:
        return written / BASE_AFTER_BYTES

    def take_writes(self) -> list[FileWrite]:
        return [FileWrite(_FILE, 0, self._content)]

    def reveal(self) -> None:
        return None

    def take_base(self, folder: Path) -> list[BaseFile]:
        folder.mkdir()
        (folder / _FILE).write_bytes(self._content)
        return [BaseFile(_FILE, immutable=False)]

    def close(self) -> None:
        return None
