"""The short calls on journals, shared by `Cluster` and its async form."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from itertools import chain
from typing import Any, Final

from ..client.committed import Batch, decode_batch, read_committed
from ..client.core import AsyncClient
from ..protocol.labels import Selector
from ..protocol.routes import Journal
from ..protocol.specs import JournalSpec

FLUSHES_AT_ONCE_MAX: Final = 16
DECODED_AT_ONCE_MAX: Final = 500  # Few enough to stay in the CPU's cache.


async def read_batches(
    client: AsyncClient, journals: Sequence[Journal], type: Any
) -> AsyncGenerator[Iterator[Any], None]:
    """Each is decoded as it is taken, and so on the thread that will use and free its messages."""
    for journal in journals:
        async with aclosing(read_committed(client, journal.spec)) as batches:
            async for batch in batches:
                yield _decoded(journal.spec, batch, type)


def _decoded(spec: JournalSpec, batch: Batch, type: Any) -> Iterator[Any]:
    parts = batch.divide(DECODED_AT_ONCE_MAX)
    return chain.from_iterable(decode_batch(spec, part, type) for part in parts)


async def flush(client: AsyncClient, selector: Selector | str) -> dict[str, int]:
    room = asyncio.Semaphore(FLUSHES_AT_ONCE_MAX)

    async def one(name: str) -> int:
        async with room:
            return await client.flush(name)

    journals = await client.select(selector)
    try:
        async with asyncio.TaskGroup() as tasks:
            ends = {journal.name: tasks.create_task(one(journal.name)) for journal in journals}
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return {name: end.result() for name, end in ends.items()}
