"""A broker's chores for the journals that it leads: specs' copies, retention and suspension."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Final

from msgspec.structs import replace

from ..protocol.errors import TidingsError
from ..protocol.fragments import Cut
from ..protocol.specs import JournalSpec
from ..runtime.tasks import Signal
from ..storage import staging
from ..storage.pruning import prune
from ..storage.spec_copies import write_copy
from .catalog import Catalog

log = logging.getLogger(__name__)

CHORES_AT_ONCE_MAX: Final = 4
PASSES_PER_SPAN: Final = 10  # Of a retention, or of the wait before suspension.
PASS_S_MIN: Final = 1.0
PASS_S_MAX: Final = 3600.0  # This also mends a copy that a deposed broker wrote late.
RETRY_S: Final = 30.0
ABANDONED_S: Final = 86_400  # A large append is committed within minutes of being staged, or never.


class Janitor:
    def __init__(self, catalog: Catalog, broker: str, suspend_after_s: float = 0) -> None:
        self._suspend_after_s = suspend_after_s
        self._resting: dict[str, tuple[int, float]] = {}  # A ledger's revision, and since when.
        self._catalog = catalog
        self._broker = broker
        self._led: dict[str, JournalSpec] = {}
        self._due: dict[str, float] = {}  # Only of those that no chore has taken.
        self._uncopied: set[str] = set()
        self._working: set[str] = set()
        self._changed = Signal()
        catalog.observe(self._on_catalog)
        self._on_catalog(list(catalog.placement.held_by(broker)), False)

    async def run(self) -> None:
        threads = ThreadPoolExecutor(CHORES_AT_ONCE_MAX, "tidings-janitor")
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    wait_s = self._start_due(
                        lambda spec: tasks.create_task(self._tend(threads, spec))
                    )
                    await self._changed.wait(wait_s)
        finally:
            threads.shutdown(wait=False)

    async def finish(self, timeout_s: float) -> None:
        """Wait, but no longer than that, until each spec has had its turn to be copied."""
        deadline = time.monotonic() + timeout_s
        while self._uncopied and time.monotonic() < deadline:
            await self._changed.wait(deadline - time.monotonic())

    def _start_due(self, start: Callable[[JournalSpec], object]) -> float:
        """Returns how long nothing more can be started, unless something changes."""
        now, taken = time.monotonic(), []
        soonest = now + PASS_S_MAX
        for name, due in self._due.items():
            if len(self._working) == CHORES_AT_ONCE_MAX:
                break
            if due > now:
                soonest = min(soonest, due)
            elif name not in self._working:
                self._working.add(name)
                taken.append(name)
        for name in taken:
            del self._due[name]
            start(self._led[name])
        return soonest - now

    async def _tend(self, threads: ThreadPoolExecutor, spec: JournalSpec) -> None:
        loop, retention_s = asyncio.get_running_loop(), spec.fragment.retention
        span_s = min(retention_s or math.inf, self._suspend_after_s or math.inf)
        pause_s = min(max(span_s / PASSES_PER_SPAN, PASS_S_MIN), PASS_S_MAX)
        try:
            await loop.run_in_executor(threads, write_copy, spec)
            await self._suspend_if_idle(spec.name)
            await self._clear_staging(threads, spec)
            if retention_s:
                await self._catalog.mirror.sync()  # A stale spec must delete nothing.
                if self._led.get(spec.name) == spec:
                    await loop.run_in_executor(threads, _expire, spec)
        except TidingsError as error:
            log.warning("cannot tend the store of %s: %s", spec.name, error)
            pause_s = min(pause_s, RETRY_S)
        self._working.remove(spec.name)
        if self._led.get(spec.name) == spec:
            self._due[spec.name] = time.monotonic() + pause_s
            self._uncopied.discard(spec.name)
        self._changed.fire()

    async def _suspend_if_idle(self, name: str) -> None:
        """Any append opens an epoch, so a ledger that stands still shows that there was none."""
        if not self._suspend_after_s:
            return
        ledger, revision = self._catalog.ledger(name)
        if ledger.open or ledger.closed or ledger.lost or ledger.suspended:
            return
        if self._resting.get(name, (-1, 0))[0] != revision:
            self._resting[name] = revision, time.monotonic()
        elif time.monotonic() - self._resting[name][1] >= self._suspend_after_s:
            await self._catalog.swap_ledger(name, revision, replace(ledger, suspended=True))

    async def _clear_staging(self, threads: ThreadPoolExecutor, spec: JournalSpec) -> None:
        """Set aside large appends whose broker died before it could commit them."""
        run, store = asyncio.get_running_loop().run_in_executor, spec.fragment.stores[0]
        if old := await run(
            threads, staging.abandoned, store, spec.name, time.time() - ABANDONED_S
        ):
            await self._catalog.mirror.sync()
            ledger, _ = self._catalog.ledger(spec.name)
            committed = {closed.staged.key for closed in ledger.closed if closed.staged}
            for key in sorted(set(old) - committed):
                kept = await run(threads, staging.set_aside, store, key)
                log.warning("a large append that etcd has no record of is kept as %s", kept)

    def _on_catalog(self, touched: Iterable[str], _members_changed: bool) -> None:
        for name in touched:
            spec, assignments = self._catalog.spec(name), self._catalog.placement.assignments(name)
            if spec is None or not any(a.primary and a.member == self._broker for a in assignments):
                self._led.pop(name, None)
                self._due.pop(name, None)
                self._resting.pop(name, None)
                self._uncopied.discard(name)
            elif self._led.get(name) != spec:
                self._led[name], self._due[name] = spec, 0.0
                self._uncopied.add(name)
                self._changed.fire()


def _expire(spec: JournalSpec) -> None:
    cut = Cut(stored_before=int(time.time() - spec.fragment.retention))
    if files := prune(spec.fragment.stores, spec.name, cut, dry_run=False):
        log.info("retention pruned %s up to offset %d", spec.name, files[-1].end)
