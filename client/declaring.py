"""What a writer that knows its types does before it writes: declare them, or follow the journals'.

Each change expects the revision that was listed, so of two writers that race, one declares and the
other then widens or follows. `AsyncClient.change` refuses a schema that stored records contradict.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Final, TypeVar

import pyarrow as pa

from ..message.arrow.inference import Shape, arrow_type, infer_shape, merge_shapes
from ..message.arrow.target import Target
from ..message.arrow.widening import given_columns, is_bare, plan_specs, widen
from ..protocol.column_types import arrow_schema, from_arrow
from ..protocol.errors import (
    ConflictError,
    GapError,
    InvalidError,
    NotAllowedError,
    NotFoundError,
    RightsError,
)
from ..protocol.framing import framing_for, uuid_field
from ..protocol.labels import SELECTOR_TERMS_MAX, Selector, Term
from ..protocol.routes import Change, Journal
from ..protocol.specs import JSON_LINES, JournalSpec, declared_columns
from ..protocol.type_text import Columns, Type
from .backwards import last_offset_of
from .committed import Position, read_committed
from .core import AsyncClient

T = TypeVar("T")

ATTEMPTS_MAX: Final = 16
JOURNALS_AT_ONCE: Final = 16
SAMPLE_BYTES: Final = 4 << 20  # From the ends of all the journals together.
SAMPLE_BYTES_MIN: Final = 64 << 10
SAMPLE_BYTES_MAX: Final = 256 << 20  # If all that is nearer the end is uncommitted.
FOLLOWED_KEPT_S: Final = 30.0
FOLLOWED_MAX: Final = 64


class Declarer:
    """Keep one for a series of tables, as it remembers what it has found."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._followed: dict[tuple[object, ...], tuple[float, Target]] = {}

    async def known(self, specs: Sequence[JournalSpec]) -> pa.Schema:
        """The declared columns, then the kinds that recent committed JSON has in other fields."""
        columns: Columns = ()
        for declared in dict.fromkeys(map(declared_columns, specs)):
            columns = widen(columns, declared, dict(declared))
        taken = {name.lower() for name, _ in columns}
        kinds = (kind for kind in await self._kinds(specs) if kind[0].lower() not in taken)
        return arrow_schema((*columns, *kinds))

    async def declare(
        self, specs: Sequence[JournalSpec], given: pa.Schema | pa.Table, *, dry_run: bool = False
    ) -> Target:
        """Raises InvalidError if `given` cannot be written. With rows, only they have to fit."""
        table = given.empty_table() if isinstance(given, pa.Schema) else given
        for spec in specs:
            framing_for(spec)
        asked = tuple(specs), table.schema
        expiry, target = self._followed.get(asked, (0.0, None))
        if target is None or expiry < time.monotonic():
            target = Target(tuple(specs))
            if plan_specs(specs, table, bare_are_empty=True) != list(specs):
                target = await self._settle(specs, table, dry_run)
            if not dry_run and (target.obstacle or any(map(is_bare, target.specs))):
                if len(self._followed) >= FOLLOWED_MAX:
                    self._followed.clear()
                self._followed[asked] = time.monotonic() + FOLLOWED_KEPT_S, target
        await asyncio.to_thread(target.check, table)
        return target

    async def _settle(self, specs: Sequence[JournalSpec], table: pa.Table, dry_run: bool) -> Target:
        for _ in range(ATTEMPTS_MAX):
            # Before the listing, or the records of a writer that has just declared would pass for
            # those of a journal with no schema.
            empty = await _each(self._is_empty, list(filter(is_bare, specs)))
            written = {spec.name for spec, is_empty in empty if not is_empty}
            journals = await self._list(specs)
            specs = [journal.spec for journal in journals]
            bare = {spec.name for spec in specs if is_bare(spec)}
            planned = Target(tuple(plan_specs(specs, table, written.isdisjoint(bare))))
            changes = [
                Change(journal.mod_revision, spec)
                for journal, spec in zip(journals, planned.specs, strict=True)
                if spec != journal.spec
            ]
            planned = await self._following(planned.specs, table)
            if dry_run or not changes:
                return planned
            await asyncio.to_thread(planned.check, table)  # A refused table changes no schema.
            try:
                await self._client.change(changes)
            except ConflictError:
                continue
            except (InvalidError, NotAllowedError, RightsError) as error:
                return await self._following(specs, table, str(error))
            return planned
        raise ConflictError(f"others keep changing the spec of {specs[0].name}: try again")

    async def _following(
        self, specs: Sequence[JournalSpec], table: pa.Table, obstacle: str = ""
    ) -> Target:
        def lacks_some(spec: JournalSpec) -> bool:
            declared = declared_columns(spec)
            return widen(declared, given_columns(spec, table.schema), ()) != declared

        kinds = await self._kinds(list(filter(lacks_some, specs)))
        return Target(tuple(specs), kinds, obstacle)

    async def _list(self, specs: Sequence[JournalSpec]) -> list[Journal]:
        names = tuple(Term("name", spec.name) for spec in specs)
        listed = await self._client.list(
            Selector(names if len(names) <= SELECTOR_TERMS_MAX else ())
        )
        found = {journal.name: journal for journal in listed}
        if gone := [spec.name for spec in specs if spec.name not in found]:
            raise NotFoundError(f"journal {gone[0]} has just been deleted: create it again")
        return [found[spec.name] for spec in specs]

    async def _is_empty(self, spec: JournalSpec) -> bool:
        try:
            return await self._client.head(spec.name) == 0
        except (NotAllowedError, RightsError):
            return False

    async def _kinds(self, specs: Sequence[JournalSpec]) -> Columns:
        specs = [spec for spec in specs if spec.content_type == JSON_LINES]
        share = max(SAMPLE_BYTES // max(len(specs), 1), SAMPLE_BYTES_MIN)
        shape: Shape = {}
        for _, found in await _each(lambda spec: self._recent_shape(spec, share), specs):
            shape = merge_shapes(shape, found)
        hidden = set(map(uuid_field, specs))
        return tuple(kind for kind in _kind_of(shape).fields if kind[0] not in hidden)

    async def _recent_shape(self, spec: JournalSpec, reach: int) -> Shape:
        try:
            head = await self._client.head(spec.name)
            while True:
                before = max(head - reach, 0)
                begin = await last_offset_of(self._client, spec.name, b"\n", before) + 1
                shape = await self._shape_between(spec, begin, head)
                if shape or not begin or reach >= SAMPLE_BYTES_MAX:
                    return shape
                reach *= 8
        except (NotAllowedError, RightsError):  # A writer that may not read has nothing to follow.
            return {}

    async def _shape_between(self, spec: JournalSpec, begin: int, end: int) -> Shape:
        shape: Shape = {}
        while begin < end:
            try:
                read = read_committed(self._client, spec, Position(begin), end=end)
                async with aclosing(read) as batches:
                    async for batch in batches:
                        if batch.count:
                            shape = merge_shapes(shape, await asyncio.to_thread(infer_shape, batch))
                break
            except GapError as gap:
                begin = max(gap.resume, begin + 1)
        return shape


def _kind_of(shape: Shape) -> Type:
    """Unlike a declared struct, it may have names that differ only in case."""
    if isinstance(shape, dict) and shape:
        return Type("struct", tuple((name, _kind_of(each)) for name, each in shape.items()))
    if isinstance(shape, list):
        return Type("array", (("item", _kind_of(shape[0])),))
    return from_arrow(arrow_type(shape, pa.null()))


async def _each(
    ask: Callable[[JournalSpec], Awaitable[T]], specs: Sequence[JournalSpec]
) -> list[tuple[JournalSpec, T]]:
    answers: list[T] = []
    for begin in range(0, len(specs), JOURNALS_AT_ONCE):
        asked = map(ask, specs[begin : begin + JOURNALS_AT_ONCE])
        for answer in await asyncio.gather(*asked, return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer
            answers.append(answer)
    return list(zip(specs, answers, strict=True))
