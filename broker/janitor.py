"""A broker's chores in the store, for the journals that it leads: specs' copies, and retention."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Final

from ..protocol.errors import TidingsError
from ..protocol.fragments import Cut
from ..protocol.specs import JournalSpec
from ..runtime.tasks import Signal
from ..storage.pruning import prune
from ..storage.spec_copies import write_copy
from .catalog import Catalog

log = logging.getLogger(__name__)

CHORES_AT_ONCE_MAX: Final = 4
PASSES_PER_RETENTION: Final = 10
PASS_S_MIN: Final = 1.0
PASS_S_MAX: Final = 3600.0  # This also mends a copy that a deposed broker wrote late.
RETRY_S: Final = 30.0


class Janitor:
    def __init__(self, catalog: Catalog, broker: str) -> None:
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
        pause_s = min(max((retention_s or math.inf) / PASSES_PER_RETENTION, PASS_S_MIN), PASS_S_MAX)
        try:
            await loop.run_in_executor(threads, write_copy, spec)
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

    def _on_catalog(self, touched: Iterable[str], _members_changed: bool) -> None:
        for name in touched:
            spec, assignments = self._catalog.spec(name), self._catalog.placement.assignments(name)
            if spec is None or not any(a.primary and a.member == self._broker for a in assignments):
                self._led.pop(name, None)
                self._due.pop(name, None)
                self._uncopied.discard(name)
            elif self._led.get(name) != spec:
                self._led[name], self._due[name] = spec, 0.0
                self._uncopied.add(name)
                self._changed.fire()


def _expire(spec: JournalSpec) -> None:
    cut = Cut(stored_before=int(time.time() - spec.fragment.retention))
    if files := prune(spec.fragment.stores, spec.name, cut, dry_run=False):
        log.info("retention pruned %s up to offset %d", spec.name, files[-1].end)
