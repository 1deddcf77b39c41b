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
from ..protocol.errors import DamagedError, InvalidError, UnavailableError
from .hints import Hints
from .recorder import Recorder
from .records import Base
from .store import BaseFile, Changes, FileWrite, LoggedSession, Snapshot, StoreSession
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

    snapshot: Snapshot
    read_through: dict[str, int]
    published: dict[str, int]


class Committer:
    """Every call on the session goes through `thread`, which has one thread, so none overlap."""

    def __init__(
        self,
        session: StoreSession,
        recorder: Recorder,
        hints: Hints,
        publisher: Publisher,
        *,
        folder: Path,
        thread: Executor,
        tasks: asyncio.TaskGroup,
        show: Callable[[Durable], None],
    ) -> None:
        self.checkpoint = Checkpoint()  # Of the local store, so at most one ahead of the log.
        self._session = session
        self._logged = session if isinstance(session, LoggedSession) else None
        self._recorder, self._hints, self._publisher = recorder, hints, publisher
        self._folder, self._thread, self._tasks, self._show = folder, thread, tasks, show
        self._finishing: asyncio.Task[None] | None = None
        self._shipping: asyncio.Task[None] | None = None

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def start(self, number: int, base: Base | None) -> None:
        """Complete the predecessor's last commit. `number` and `base` are the log's last."""
        # A store that the log does not hold leaves a base with no files there.
        if base and bool(base.files) != bool(self._logged):
            raise InvalidError(
                "the shard's state is in another kind of store: go back to that one, or submit "
                "under a new name"
            )
        if stored := await self.call(self._session.checkpoint):
            self.checkpoint = decode_versioned(stored, Checkpoint, "the checkpoint")
        if self._logged and self.checkpoint.number != number:
            raise DamagedError(
                f"the rebuilt store is at commit {self.checkpoint.number}, but its recovery log "
                f"is at {number}"
            )
        await self._publisher.acknowledge(await self._publisher.owed(self.checkpoint.ack_intents))
        self._show(self._durable(await self.call(self._session.snapshot)))
        if self._logged:
            await self._take_base(self._logged)
            if not self.checkpoint.number:
                await _finished(self._shipping)  # Commits mean nothing without a base beneath.
        elif base is None:
            await self._recorder.ship_base(0, self._recorder.end, self._folder, [])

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
        checkpoint, logged = self.checkpoint, self._logged

        def store() -> tuple[Sequence[FileWrite], Snapshot]:
            self._session.commit(changes, encode_versioned(checkpoint))
            return logged.take_writes() if logged else (), self._session.snapshot()

        writes, snapshot = await self.call(store)
        durable = self._durable(snapshot)

        async def finish() -> None:
            if logged:
                await self._recorder.commit(checkpoint.number, writes)
            await self._publisher.acknowledge(checkpoint.ack_intents)
            self._show(durable)
            idle = self._shipping is None or self._shipping.done()
            if logged and logged.backlog >= (1 if idle else BACKLOG_MAX):
                await self._take_base(logged)

        self._finishing = self._tasks.create_task(finish(), name="finish commit")

    def _durable(self, snapshot: Snapshot) -> Durable:
        offsets = {name: at.read_through for name, at in self.checkpoint.sources.items()}
        return Durable(snapshot, offsets, {})

    async def _take_base(self, logged: LoggedSession) -> None:
        """Called only while the store and the log are at the same commit."""
        await _finished(self._shipping)
        files = await self.call(logged.take_base, self._folder)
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
