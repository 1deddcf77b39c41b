"""A primary's commits: outputs first, then the store, then its log, then acknowledgements.

The last two steps run while the next transaction consumes. If any step fails, the local store may
be ahead of the log, so it is thrown away and rebuilt.
"""

import asyncio
import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Final, NamedTuple, TypeVar

import msgspec

from ..client.committed import Position
from ..client.publisher import Publisher
from ..client.publisher_encoder import Encoded
from ..protocol.errors import DamagedError, UnavailableError
from .hints import Hints
from .recorder import Recorder
from .store import BaseFile, Changes, StateStore, View
from .versioned import decode_versioned, encode_versioned

log = logging.getLogger(__name__)

T = TypeVar("T")

BACKLOG_MAX: Final = 4.0  # With this many bases' worth unshipped, commits wait for the last one.


class Checkpoint(msgspec.Struct, frozen=True):
    number: int = 0
    sources: dict[str, Position] = {}
    ack_intents: dict[str, bytes] = {}


class Durable(NamedTuple):
    """The last commit that the log holds. Nothing later is shown to anyone."""

    view: View
    read_through: dict[str, int]


def read_checkpoint(store: StateStore, number: int) -> Checkpoint:
    """The store's checkpoint, which must be that of commit `number`."""
    stored = store.checkpoint()
    found = decode_versioned(stored, Checkpoint, "the checkpoint") if stored else Checkpoint()
    if found.number != number:
        raise DamagedError(
            f"the rebuilt store is at commit {found.number}, but its recovery log is at {number}"
        )
    return found


class Committer:
    """Every call on the store goes through `thread`, which has one thread, so none overlap."""

    def __init__(
        self,
        store: StateStore,
        checkpoint: Checkpoint,
        recorder: Recorder,
        hints: Hints,
        publisher: Publisher,
        *,
        folder: Path,
        thread: Executor,
        tasks: asyncio.TaskGroup,
        show: Callable[[Durable], None],
    ) -> None:
        self.store = store
        self.checkpoint = checkpoint  # Of the local store, so at most one ahead of the log.
        self._recorder, self._hints, self._publisher = recorder, hints, publisher
        self._folder, self._thread, self._tasks, self._show = folder, thread, tasks, show
        self._finishing: asyncio.Task[None] | None = None
        self._shipping: asyncio.Task[None] | None = None

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def start(self) -> None:
        """Complete the predecessor's last commit, and log the store as it is now opened."""
        await self._publisher.acknowledge(await self._publisher.owed(self.checkpoint.ack_intents))
        self._show(self._durable())
        await self._take_base()
        if not self.checkpoint.number:
            await _finished(self._shipping)  # Commits mean nothing without a base beneath them.

    async def settle(self) -> None:
        """Wait until the last commit is durable and acknowledged."""
        await _finished(self._finishing)

    async def commit(
        self, changes: Changes, outputs: Sequence[Encoded], positions: Mapping[str, Position]
    ) -> None:
        """Returns once the next transaction can read the changes, before they are durable."""
        await self.settle()
        await self._publisher.send_encoded(outputs, pending=True)
        await self._publisher.flush()
        last = self.checkpoint
        self.checkpoint = Checkpoint(
            last.number + 1, {**last.sources, **positions}, self._publisher.ack_intents()
        )
        writes = await self.call(self.store.commit, changes, encode_versioned(self.checkpoint))
        checkpoint, durable = self.checkpoint, self._durable()

        async def finish() -> None:
            await self._recorder.commit(checkpoint.number, writes)
            await self._publisher.acknowledge(checkpoint.ack_intents)
            self._show(durable)
            idle = self._shipping is None or self._shipping.done()
            if self.store.backlog >= (1 if idle else BACKLOG_MAX):
                await self._take_base()

        self._finishing = self._tasks.create_task(finish(), name="finish commit")

    def _durable(self) -> Durable:
        offsets = {name: at.read_through for name, at in self.checkpoint.sources.items()}
        return Durable(self.store.snapshot(), offsets)

    async def _take_base(self) -> None:
        """Called only while the store and the log are at the same commit."""
        await _finished(self._shipping)
        files = await self.call(self.store.take_base, self._folder)
        shipping = self._ship(self.checkpoint.number, self._recorder.end, files)
        self._shipping = self._tasks.create_task(shipping, name="ship base")

    async def _ship(self, number: int, resume: int, files: list[BaseFile]) -> None:
        base = await self._recorder.ship_base(number, resume, self._folder, files)
        try:
            await self._hints.save(base)
        except UnavailableError as error:
            log.warning("until the next base, recovery will start from an older one: %s", error)
        await asyncio.to_thread(shutil.rmtree, self._folder)


async def _finished(task: asyncio.Task[None] | None) -> None:
    if task is not None:
        await task
