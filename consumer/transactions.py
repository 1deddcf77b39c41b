"""A primary's loop: read committed batches, give them to the consumer, commit, and retry."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any, Final, NoReturn

from ..client.committed import Batch, Position, read_committed
from ..client.core import AsyncClient
from ..protocol.errors import GapError, InvalidError, TidingsError
from ..protocol.framing import RecordError, framing_for
from ..protocol.specs import JournalSpec
from .api import Consumer
from .committer import Committer
from .shape import Shape, bounded, describe_error
from .specs import Health, ShardSpec
from .state import BufferedState
from .store import Changes
from .txn import OpenTransaction, Partitions

TXN_S_MAX: Final = 0.5  # Sooner if no input is ready. A call of consume is never cut short.
BATCHES_AHEAD_MAX: Final = 4
RETRY_S_MIN: Final = 0.1
RETRY_S_MAX: Final = 30.0
FAILURES_UNTIL_STUCK: Final = 6  # About three seconds of retries.

_Item = tuple[JournalSpec, Batch] | TidingsError | None  # None: the read has reached its end.


def back_off_s(failures: int) -> float:
    return min(RETRY_S_MIN * 2.0 ** min(failures - 1, 20), RETRY_S_MAX)


class _RetryError(Exception):
    """The open transaction failed before its commit began, so the store is untouched."""


class _UndecodableError(Exception):
    def __init__(self, journal: str, offset: int, cause: str) -> None:
        super().__init__(
            f"the record at offset {offset} of journal {journal} cannot be decoded: {cause}. "
            "The shard has stopped before it. If it is well formed, submit a consumer whose "
            "message type accepts it; if not, copy the other records to a new journal"
        )
        self.journal, self.offset = journal, offset


class Transactions:
    def __init__(
        self,
        spec: ShardSpec,
        shape: Shape,
        consumer: Consumer[Any],
        client: AsyncClient,
        committer: Committer,
        tell: Callable[[Health], None],
    ) -> None:
        self._spec, self._shape, self._consumer = spec, shape, consumer
        self._client, self._committer, self._tell = client, committer, tell
        self._partitions = Partitions(client)
        self._failures = 0

    async def run(self) -> NoReturn:
        """Consume until cancelled. Raises only if a commit fails."""
        await self._committer.start()
        self._tell(Health("primary"))
        bad: _UndecodableError | None = None
        while True:
            try:
                # After a bad record, take in what precedes it, so that the stop is at one place.
                ends = {bad.journal: bad.offset} if bad else dict.fromkeys(self._spec.sources)
                await self._consume(ends)
                if bad:
                    await self._stop(str(bad))
            except _UndecodableError as error:
                bad = error
            except GapError as error:
                await self._stop(f"{error} The shard has stopped, since it never skips input")
            except _RetryError as error:
                self._failures += 1
                await self._committer.settle()
                stuck = self._failures >= FAILURES_UNTIL_STUCK
                self._tell(Health("primary", bounded(str(error)), stuck))
                await asyncio.sleep(back_off_s(self._failures))

    async def _stop(self, cause: str) -> NoReturn:
        """Queries go on, over the last commit. New code comes in a new process."""
        await self._committer.settle()
        self._tell(Health("primary", bounded(cause), stuck=True))
        await asyncio.Event().wait()
        raise AssertionError("unreachable")

    async def _consume(self, ends: Mapping[str, int | None]) -> None:
        cache: dict[Any, Any] = {}
        async with self._reading(ends) as queue:
            item = await queue.get()
            while item is not None:
                if isinstance(item, GapError):
                    raise item
                if isinstance(item, TidingsError):
                    raise _RetryError(str(item))
                held = await self._transact(item, queue, cache)
                item = held[0] if held else await queue.get()

    async def _transact(
        self, first: tuple[JournalSpec, Batch], queue: asyncio.Queue[_Item], cache: dict[Any, Any]
    ) -> list[_Item]:
        """Run one transaction. Returns the item that it took and could not use, if any."""
        committer = self._committer
        state = BufferedState(committer.store, self._shape.values, cache)
        txn = OpenTransaction(self._spec.id, state, self._partitions)
        # A retry takes one batch, so that those before a failing one are committed.
        deadline = 0.0 if self._failures else time.monotonic() + TXN_S_MAX
        last: dict[str, Batch] = {}
        held: list[_Item] = []
        try:
            item: _Item = first
            while isinstance(item, tuple):
                source, batch = item
                if batch.count:
                    await committer.call(self._handle, txn, source, batch)
                last[source.name] = batch
                if queue.empty():
                    await committer.settle()  # This cannot commit sooner, and input may come.
                if queue.empty() or time.monotonic() > deadline or txn.is_full():
                    break
                item = queue.get_nowait()
            else:
                held.append(item)
            changes = await committer.call(self._finish, state)
        finally:
            txn.end()
        positions = {name: batch.position for name, batch in last.items()}
        await committer.commit(changes, txn.outputs, positions)
        self._recovered()
        return held

    def _handle(self, txn: OpenTransaction, source: JournalSpec, batch: Batch) -> None:
        try:
            try:
                messages = framing_for(source).decode(batch.content, self._shape.message_type)
            except RecordError as error:
                offset = batch.offset_of(error.index)
                raise _UndecodableError(source.name, offset, str(error)) from error
            self._consumer.consume(txn, messages)
        except _UndecodableError:
            raise
        except BaseException as error:  # Even sys.exit() must only fail the transaction.
            raise _RetryError(
                f"consume raised on the batch from offset {batch.offset_of(0)} of journal "
                f"{source.name}, which is being retried:\n{describe_error(error)}"
            ) from error

    def _finish(self, state: BufferedState) -> Changes:
        try:
            return state.finish()
        except InvalidError as error:
            raise _RetryError(f"the transaction cannot commit: {error}") from error

    def _recovered(self) -> None:
        self._failures = 0
        self._tell(Health("primary"))

    @asynccontextmanager
    async def _reading(self, ends: Mapping[str, int | None]) -> AsyncIterator[asyncio.Queue[_Item]]:
        queue: asyncio.Queue[_Item] = asyncio.Queue(BATCHES_AHEAD_MAX)
        readers = [
            asyncio.create_task(self._read(journal, end, queue), name=f"read {journal}")
            for journal, end in ends.items()
        ]
        try:
            yield queue
        finally:
            for reader in readers:
                reader.cancel()
            await asyncio.wait(readers)

    async def _read(self, journal: str, end: int | None, queue: asyncio.Queue[_Item]) -> None:
        position = self._committer.checkpoint.sources.get(journal, Position())
        try:
            source = (await self._client.journal(journal)).spec
            head = await self._client.head(journal)
            if head < position.read_through:
                raise InvalidError(
                    f"journal {journal} ends at offset {head}, but the shard has read through "
                    f"{position.read_through}: restore the journal, or submit under a new name"
                )
            if head == position.read_through:
                self._recovered()  # There is nothing left to fail on.
            if end is None or end > position.read_through:
                batches = read_committed(self._client, source, position, end=end, block=True)
                async with aclosing(batches):
                    async for batch in batches:
                        await queue.put((source, batch))
        except TidingsError as error:
            await queue.put(error)
        except Exception as error:  # Left unreported, it would leave the shard alive but stuck.
            await queue.put(TidingsError(f"reading {journal} failed:\n{describe_error(error)}"))
        else:
            await queue.put(None)
