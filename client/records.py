"""Reads a journal's whole records."""

import logging
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing

import numpy as np

from ..protocol.errors import GapError
from ..protocol.framing import framing_for
from ..protocol.records import Records, Splitter
from ..protocol.specs import JournalSpec
from ..protocol.uuids import Stamps
from .core import AsyncClient

log = logging.getLogger(__name__)


async def read_records(
    client: AsyncClient,
    spec: JournalSpec,
    begin: int,
    end: int | None,
    *,
    block: bool = False,
    gaps: Collection[int] = (),
) -> AsyncGenerator[Records, None]:
    """Committed or not. It goes across each gap whose end is in `gaps`."""
    while end is None or begin < end:
        try:
            async with aclosing(_read_records(client, spec, begin, end, block)) as read:
                async for records in read:
                    yield records
            return
        except GapError as gap:
            if gap.resume not in gaps or gap.resume <= begin:
                raise
            begin = gap.resume
        yield _no_records(begin)


def _no_records(end: int) -> Records:
    none = np.empty(0, np.uint64)
    bounds = np.zeros(1, np.int64)
    return Records(b"", bounds, bounds[:0], Stamps(none, none, none.astype(np.uint16)), end)


async def _read_records(
    client: AsyncClient, spec: JournalSpec, begin: int, end: int | None, block: bool
) -> AsyncGenerator[Records, None]:
    splitter = Splitter(framing_for(spec), spec.name, begin)
    async with aclosing(client.read(spec.name, begin, end=end, block=block)) as chunks:
        async for chunk in chunks:
            for records in splitter.feed(chunk.content):
                yield records
    for records in splitter.finish():
        yield records
    if splitter.unfinished_bytes and end is None:
        log.warning(
            "journal %s ends in an unfinished record at offset %d, which was not read",
            spec.name,
            splitter.offset,
        )
