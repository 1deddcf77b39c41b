"""A primary's loop: take committed batches, give them to the consumer, commit, and retry."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from typing import Final, NoReturn

from ..client.committed import Batch
from ..client.core import AsyncClient
from ..protocol.errors import TidingsError
from .committer import Committer
from .reading import Input, StoppedAtGapError
from .runner import ConsumerError, Runner, UndecodableError
from .shape import bounded
from .specs import Health, ShardSpec, Skip

RETRY_S_MIN: Final = 0.1
RETRY_S_MAX: Final = 30.0
FAILURES_UNTIL_STUCK: Final = 6  # About three seconds of retries.


def back_off_s(failures: int) -> float:
    return min(RETRY_S_MIN * 2.0 ** min(failures - 1, 20), RETRY_S_MAX)


class _UnreadableError(Exception):
    """Input could not be read, and no transaction is open."""


class Transactions:
    def __init__(
        self,
        spec: ShardSpec,
        runner: Runner,
        client: AsyncClient,
        committer: Committer,
        tell: Callable[[Health], None],
        serve: Callable[[], None],
    ) -> None:
        self._spec, self._runner, self._serve = spec, runner, serve
        self._client, self._committer, self._tell = client, committer, tell
        self._failures = 0
        self._tick_at = math.inf

    async def run(self) -> NoReturn:
        """Consume until cancelled. Raises only if the store or a commit fails."""
        bad: UndecodableError | None = None
        while True:
            try:
                if not self._runner.is_open:
                    await self._open()
                # After a bad record, take in what precedes it, so that the stop is at one place.
                ends = {bad.bad.journal: bad.bad.offset} if bad else None
                await self._consume(ends or dict.fromkeys(self._spec.sources))
                assert bad is not None
                stop = Skip(bad.bad.journal, bad.bad.offset)
                await self._stop(f"{bad}. Submit a consumer whose message type accepts it", stop)
            except UndecodableError as error:
                await self._committer.call(self._runner.roll_back)
                bad = error
            except StoppedAtGapError as error:
                await self._stop(f"{error}. Restore the files", error.skip)
            except (ConsumerError, _UnreadableError) as error:
                await self._committer.call(self._runner.roll_back)
                await self._committer.settle()
                self._failures += 1
                stuck = self._failures >= FAILURES_UNTIL_STUCK
                self._tell(Health("primary", bounded(str(error)), stuck))
                await asyncio.sleep(back_off_s(self._failures))

    async def _open(self) -> None:
        """Queries wait for this, since it may make the tables that they read."""
        await self._committer.call(self._runner.run_open)
        await self._commit({})
        await self._committer.settle()
        self._serve()
        if tick_s := self._runner.tick_s:
            self._tick_at = min(self._tick_at, time.monotonic() + tick_s)
        if not self._failures:
            self._recovered()

    async def _stop(self, cause: str, stop: Skip) -> NoReturn:
        """Queries go on, over the last commit. New code, or a skip, comes in a new process."""
        await self._committer.settle()
        self._tell(Health("primary", bounded(cause), stuck=True, stop=stop))
        await asyncio.Event().wait()
        raise AssertionError("unreachable")

    async def _consume(self, ends: Mapping[str, int | None]) -> None:
        """Returns once every read has reached its end."""
        positions = self._committer.checkpoint.sources
        async with Input(self._client, self._spec, positions, ends) as source:
            if self._failures and not self._tick_is_due() and await source.is_caught_up():
                self._recovered()  # There is nothing left to fail on.
            while True:
                if await source.wait(self._tick_at):
                    if source.ended:
                        return
                    if isinstance(error := source.error, TidingsError):
                        raise _UnreadableError(str(error))
                    if error:
                        raise error
                if self._tick_is_due():
                    await self._tick(source)
                await self._transact(source)

    async def _tick(self, source: Input) -> None:
        """It has a transaction to itself, so that its success hides no failure of input."""
        await self._committer.call(self._runner.run_tick)
        await self._commit({})
        self._tick_at = time.monotonic() + (self._runner.tick_s or math.inf)
        if self._failures and await source.is_caught_up():
            self._recovered()

    async def _transact(self, source: Input) -> None:
        committer, runner, options = self._committer, self._runner, self._spec.options
        began = time.monotonic()
        # A retry takes one batch, so that those before a failing one are committed.
        deadline = began + (0 if self._failures else options.max_txn_s)
        last: dict[str, Batch] = {}
        while item := source.take():
            journal, batch = item
            if batch.count:
                skipped = {s.offset for s in self._spec.skips if s == Skip(journal.name, s.offset)}
                await committer.call(runner.consume, journal, batch, skipped, options.dead_letters)
            last[journal.name] = batch
            if time.monotonic() > deadline or runner.is_full:
                break
            if not source.ready:
                await committer.settle()  # This cannot commit sooner, and input may come.
                await source.wait(began + options.min_txn_s)
        if last:
            await self._commit(last)
            self._recovered()

    async def _commit(self, last: Mapping[str, Batch]) -> None:
        effects = await self._committer.call(self._runner.finish)
        if effects or last:
            positions = {name: batch.position for name, batch in last.items()}
            await self._committer.commit(effects.changes, effects.outputs, positions)
        else:
            await self._committer.call(self._runner.abandon)

    def _tick_is_due(self) -> bool:
        return time.monotonic() >= self._tick_at

    def _recovered(self) -> None:
        self._failures = 0
        self._tell(Health("primary"))
