"""Reads a journal's records before its columns change, since brokers never parse any."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from ..protocol.column_changes import may_misread
from ..protocol.errors import GapError, InvalidError
from ..protocol.labels import SELECTOR_TERMS_MAX, Selector, Term
from ..protocol.records import RecordError
from ..protocol.routes import Change
from ..protocol.schema_changes import carry_schema
from ..protocol.specs import JournalSpec, declared_columns, validate_spec
from ..protocol.typed.retyping import Retyping
from .committed import Batch, Position, read_committed
from .core import AsyncClient


async def check_retyped(client: AsyncClient, changes: Sequence[Change]) -> None:
    """Raise InvalidError if a change would misread a committed record, unless it is forced."""
    typed = {}
    for change in changes:
        if (spec := change.upsert) and spec.schema and not change.force:
            validate_spec(spec)
            if declared_columns(spec):
                typed[spec.name] = spec
    if not typed:
        return
    named = tuple(Term("name", name) for name in typed)
    for journal in await client.list(Selector(named if len(named) <= SELECTOR_TERMS_MAX else ())):
        if journal.name in typed:
            after = carry_schema(journal.spec, typed[journal.name])
            if may_misread(journal.spec, after):
                await _check_records(client, journal.spec, after)


async def _check_records(client: AsyncClient, before: JournalSpec, after: JournalSpec) -> None:
    retyping, gaps = Retyping(before, after), set[int]()
    reached: Batch | None = None
    while True:
        position = reached.position if reached else Position()
        try:
            async with aclosing(read_committed(client, after, position, gaps=gaps)) as batches:
                async for reached in batches:
                    if reached.count:
                        await asyncio.to_thread(_check_batch, retyping, reached)
            return
        except GapError as gap:  # What was pruned cannot be misread.
            if gap.resume in gaps:
                raise
            gaps.add(gap.resume)


def _check_batch(retyping: Retyping, batch: Batch) -> None:
    try:
        retyping.check(batch.content, batch.bounds.tolist())
    except RecordError as error:
        raise InvalidError(
            f"journal {batch.journal}: the new schema would misread the record at offset "
            f"{batch.offset_of(error.index)}, so nothing was changed: {error}. Choose a type that "
            "fits what is stored, or give the column a new name, or use another journal"
        ) from None
