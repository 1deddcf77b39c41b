"""The short calls on journals, shared by `Cluster` and its async form."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from itertools import chain
from typing import Any, Final

from msgspec.structs import replace

from ..client.committed import Batch, decode_batch, read_committed
from ..client.core import AsyncClient
from ..protocol.errors import ConflictError, InvalidError
from ..protocol.labels import Selector, label_value, make_labels
from ..protocol.names import quote
from ..protocol.routes import Journal
from ..protocol.spec_fields import make_spec, to_boolean
from ..protocol.specs import JournalSpec, within

PARTITIONS_MAX: Final = 1000  # Keys map to partitions in order of name, and names have 3 digits.
FLUSHES_AT_ONCE_MAX: Final = 16
DECODED_AT_ONCE_MAX: Final = 500  # Few enough to stay in the CPU's cache.


async def create(
    client: AsyncClient, name: str, partitions: int | None, fields: dict[str, object]
) -> str:
    with within("force"):
        force = to_boolean(fields.pop("force", False))
    if partitions is None:
        await client.apply(make_spec(name, **fields), force=force)
        return f"name={name}"
    if type(partitions) is not int or not 1 <= partitions <= PARTITIONS_MAX:
        raise InvalidError(f"partitions: {quote(partitions)} is not from 1 to {PARTITIONS_MAX}")
    spec = make_spec(f"{name}/part-000", **fields)
    if label_value(spec.labels, "topic", name) != name:
        raise InvalidError(f"labels: partitions get the label topic={name}, so leave `topic` out")
    labels = make_labels([*spec.labels, ("topic", name)])
    specs = [replace(spec, name=f"{name}/part-{n:03}", labels=labels) for n in range(partitions)]
    selector = f"topic={name}"
    names = {each.name for each in specs}
    if others := [each.name for each in await client.list(selector) if each.name not in names]:
        raise ConflictError(
            f"{selector} also selects {others[0]}, so it would have over {partitions} partitions. "
            "Ask for as many as it has, or use another name."
        )
    await client.apply(*specs, force=force)
    return selector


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
