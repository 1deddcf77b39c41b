"""Uploading a spool's files. Several are packed at once, but the store gets them in order.

So a reader of the bucket alone sees no hole that is only a slower upload.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Final, TypeVar

from ..protocol.fragments import Fragment
from ..storage.bucket import Packed, pack_fragment
from ..storage.spool_segment import Segment
from .context import Context

# A packed file waits in memory, so only so many of a process's spools pack ahead.
PACKERS_MAX: Final = 2

T = TypeVar("T")
Sealed = tuple[Segment, int]  # A file, and where its fragment ends.


class Uploader:
    """Its caller makes one upload at a time, and closes it when there is no next."""

    def __init__(self, context: Context, journal: str) -> None:
        self._context = context
        self._journal = journal
        self._ahead: dict[Sealed, asyncio.Future[Packed]] = {}

    async def upload(self, file: Sealed, then: Sequence[Sealed] = (), prefix: str = "") -> Fragment:
        """`then` are the files that will probably follow."""
        packers = self._context.packers
        if then and len(packers) < PACKERS_MAX:
            packers.add(self)
        if self not in packers:
            return await self._start(lambda: self._pack(*file).put(prefix))
        self._keep_packing((file, *then))
        try:
            # Cancelling it would leave its thread's result unclosed.
            await asyncio.wait([self._ahead[file]])
            fragment = await self._start(self._ahead.pop(file).result().put, prefix)
        except BaseException:
            self.close()
            raise
        if not then:
            self.close()
        return fragment

    def close(self) -> None:
        self._keep_packing(())
        self._context.packers.discard(self)

    def _keep_packing(self, files: Sequence[Sealed]) -> None:
        for unwanted in self._ahead.keys() - files:
            self._ahead.pop(unwanted).add_done_callback(_discard)
        for file in files:
            if file not in self._ahead:
                self._ahead[file] = self._start(self._pack, *file)

    def _start(self, work: Callable[..., T], *args: object) -> asyncio.Future[T]:
        return self._context.loop.run_in_executor(self._context.machine.uploads, work, *args)

    def _pack(self, segment: Segment, end: int) -> Packed:
        assert segment.target is not None
        chunks, again = segment.stream(end), segment.stream(end)
        return pack_fragment(segment.target, self._journal, segment.begin, end, chunks, again)


def _discard(packing: asyncio.Future[Packed]) -> None:
    if not packing.cancelled() and not packing.exception():
        packing.result().content.close()
