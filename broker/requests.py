"""What a journal's primary answers besides appends: its head, its files, and upkeep."""

from functools import partial
from typing import Final

from msgspec.structs import replace

from ..protocol.epochs import Closed
from ..protocol.errors import HeadLostError, NotPrimaryError, TidingsError, UnavailableError
from ..protocol.fragments import Cut, Fragment, Inventory
from ..protocol.frames import POLL_S, Again, Done, Frame, Offset, Stored
from ..runtime.link import Link
from ..storage import pruning, staging
from ..storage.bucket import sign
from . import ledger as ledgers
from .change import (
    OvertakenError,
    StrandedError,
    ask,
    check_past,
    fence,
    swap,
    swap_for,
    write_markers,
)
from .holdings import Holdings
from .leader import Leader
from .ledger import Ledger
from .ownership import Ownership, check_not_set_aside
from .remains import trace
from .salvage import find_pieces, salvage
from .titles import Need

IDLE_S: Final = 86_400  # Before a journal with no flush interval counts as idle.


async def head(held: Holdings, leader: Leader) -> int:
    """An offset at or past every append acknowledged before the call."""
    context = held.context
    deadline = context.loop.time() + POLL_S
    while context.loop.time() < deadline:
        leader.require_lead()
        if leader.primary:
            try:
                return await leader.primary.head()
            except NotPrimaryError:
                continue
        await context.catalog.mirror.sync()
        await leader.rebuilder.settle()
        ledger, revision = context.catalog.ledger(held.name)
        if ledger.follows_store or isinstance(leader.trouble, HeadLostError):
            inventory = await held.refresh()
            if context.catalog.ledger(held.name)[1] == revision:
                ends = [c.end for c in ledger.closed] + [f.end for f in inventory.fragments[-1:]]
                ends += (marker.end for marker in inventory.markers if marker.kind == "pruned")
                return max(ends, default=0)
        elif ledger.open is None:
            if not held.trusted:
                try:
                    await check_past(held, ledger, revision, ledgers.resting(ledger))
                except (HeadLostError, OvertakenError):
                    continue
                held.trusted = not ledger.ceded
            return ledger.head
        elif not leader.primary:
            await held.changed.wait(deadline - context.loop.time())
    raise UnavailableError(str(leader.trouble or f"the replicas of {held.name} are changing"))


async def survey(held: Holdings, leader: Leader, sign_s: float) -> Stored:
    """The files up to the first byte that is still on its way to the store, and the head."""
    leader.require_lead()
    ledger, floor = held.ledger, held.floor()
    inventory = await held.refresh()
    files, markers = _leading_files(ledger, floor, inventory), tuple(inventory.markers)
    urls = await held.ask_store(sign, files, sign_s) if sign_s else ()
    return Stored(files, urls, markers, await head(held, leader))


def _leading_files(ledger: Ledger, floor: int, inventory: Inventory) -> tuple[Fragment, ...]:
    """Ledger and floor date from before the listing, so a hole that they do not explain is real."""
    files, end = inventory.fragments, 0
    for count, file in enumerate(files):
        if not ledger.follows_store and not inventory.is_pruned(end, file.begin):
            awaited = any(c.begin < file.begin and c.end > end for c in ledger.closed)
            if awaited or file.begin > floor:
                return tuple(files[:count])
        end = file.end
    return tuple(files)


async def flush(held: Holdings, leader: Leader, through: int) -> Frame:
    context = held.context
    deadline = context.loop.time() + POLL_S
    while True:
        leader.require_lead()
        ledger, primary = held.ledger, leader.primary
        check_not_set_aside(ledger)
        if primary:
            primary.roll_below(through)
        unstored = [closed.begin for closed in ledger.closed]
        if ledger.open and not ledger.lost and not isinstance(leader.trouble, HeadLostError):
            unstored.append(primary.spool.oldest if primary else ledger.head)
        stored = min(unstored, default=through)
        if stored >= through:
            return Done()
        if context.loop.time() >= deadline:
            return Again(stored, held.throttle.cause or str(leader.trouble or ""))
        await held.changed.wait(deadline - context.loop.time())


async def prune(held: Holdings, leader: Leader, cut: Cut, dry_run: bool) -> Stored:
    stores = leader.require_lead().fragment.stores
    await Ownership.of(held.context, held.name, stores).require(Need.PRUNE)
    work = partial(pruning.prune, stores, held.name, cut, dry_run=dry_run)
    files = await held.ask_store(work)
    await held.refresh()
    return Stored(tuple(files))


async def suspend(held: Holdings, leader: Leader, link: Link, force: bool) -> Frame:
    """Let all replicas but one go. Those that hold spools still upload them."""
    idle_s = leader.require_lead().fragment.flush_interval or IDLE_S
    if not force and not held.ledger.suspended:
        files, primary = (await held.refresh()).fragments, leader.primary
        unstored = primary.spool.end > primary.spool.oldest if primary else held.ledger.open
        recent = files and held.context.machine.wall_clock() - files[-1].mod_time < idle_s
        if unstored or held.ledger.closed or recent:
            return Again()
    async with leader.at_rest():
        ledger, revision = held.context.catalog.ledger(held.name)
        await swap_for(link, held, revision, replace(ledger, suspended=True))
    return Done()


async def reset_head(held: Holdings, leader: Leader) -> int:
    """Give up on whatever no replica can produce. A healthy journal is left as it is."""
    catalog = held.context.catalog
    stores = leader.require_lead().fragment.stores
    await catalog.mirror.sync()
    await Ownership.of(held.context, held.name, stores).adopt()
    if leader.primary and any(segment.damaged for segment in leader.primary.spool.segments):
        leader.step_down()  # Only a closed epoch's bytes can be given up.
        await leader.serving()
    if not leader.primary:
        await held.copies.keep()  # This finds out if the store has a later copy.
        await leader.rebuilder.settle()
    ledger, revision = catalog.ledger(held.name)
    forgotten, stranded = bool(ledger.lost) or catalog.went_back(held.name), False
    report = None if ledger.open else ledgers.resting(ledger)
    if ledger.open and not forgotten and not leader.primary:
        try:
            report, _ = await fence(held, ledger.open, lambda seat, error: None)
        except (HeadLostError, StrandedError):
            stranded = True
    if report and not forgotten:
        forgotten = bool(ledgers.contradiction(ledger, report, await held.refresh()))
    if forgotten or stranded:
        await swap(held, revision, await _give_up_head(held, ledger, is_current=not forgotten))
        leader.trouble = None
    elif (kept := await _recoverable(held, ledger)) != list(ledger.closed):
        await swap(held, revision, await _give_up_closed(held, ledger, kept))
    if held.ledger.markers:
        await held.copies.keep()
    await write_markers(held, held.ledger)
    if staged := [closed.end for closed in held.ledger.closed if closed.staged]:
        await flush(held, leader, max(staged))  # Briefly, for those who read the store alone.
    return await head(held, leader)


async def _give_up_head(held: Holdings, ledger: Ledger, *, is_current: bool) -> Ledger:
    findings, copy = await trace(held), await held.copies.read()
    latest = findings.latest(copy if copy and copy.rank > ledger.rank else ledger)
    pieces = list(find_pieces(findings, latest, is_current and latest is ledger))
    inventory, kept = await salvage(held, pieces, await _recoverable(held, latest))
    return ledgers.reset(replace(latest, head=max(latest.head, ledger.head)), inventory, kept)


async def _give_up_closed(held: Holdings, ledger: Ledger, kept: list[Closed]) -> Ledger:
    inventory, dropped = await held.refresh(), [c for c in ledger.closed if c not in kept]
    if spooled := {c.epoch for c in dropped if c.seats and not inventory.covers(c.begin, c.end)}:
        pieces = [p for p in find_pieces(await trace(held), ledger, True) if p.epoch in spooled]
        inventory, kept = await salvage(held, pieces, kept)
    gaps = (gap for c in dropped for gap in ledgers.gaps(inventory, kept, c.begin, c.end))
    return replace(ledger, closed=tuple(kept), markers=(*ledger.markers, *gaps))


async def take_over(held: Holdings, leader: Leader, force: bool) -> Frame:
    """Answers `Again` while the owner is awaited. A journal that is ours is left as it is."""
    ownership = Ownership.of(held.context, held.name, leader.require_lead().fragment.stores)
    await held.context.catalog.mirror.sync()
    if await ownership.is_ours(Need.PRUNE):
        return Offset(await head(held, leader))
    if not await ownership.take_over(force=force):
        return Again()
    return Offset(await reset_head(held, leader))


async def _recoverable(held: Holdings, ledger: Ledger) -> list[Closed]:
    return [closed for closed in ledger.closed if await _is_recoverable(held, closed)]


async def _is_recoverable(held: Holdings, closed: Closed) -> bool:
    if closed.staged:
        return await held.ask_store(staging.is_staged, closed.staged)
    uploading = False
    for seat in closed.seats:
        try:
            report, _ = await ask(held, seat, closed.epoch)
        except TidingsError:
            continue
        if report.sound and report.end >= closed.end:
            return True
        uploading |= report.uploading
    if uploading:
        raise UnavailableError(f"the undamaged files of {held.name} are still being uploaded")
    return False
