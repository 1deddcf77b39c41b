"""Races in rebuilding a ledger that are too narrow to meet with real brokers."""

import asyncio
from types import SimpleNamespace
from unittest import mock

from tidings.broker import rebuild
from tidings.broker.ledger import Ledger


async def test_a_journal_with_no_copy_is_not_called_lost_when_etcd_is_wiped_again(monkeypatch):
    async def wipe():
        held.ledger, catalog.mirror.resets = Ledger(), 1

    catalog = SimpleNamespace(
        mirror=SimpleNamespace(sync=wipe, resets=0),
        ledger=lambda _: (held.ledger, 0),
        seats=list,
        swap_ledger=mock.AsyncMock(),
    )
    held = SimpleNamespace(
        name="new",
        ledger=Ledger(lost="a replica holds bytes that etcd has no record of"),
        context=SimpleNamespace(catalog=catalog, loop=asyncio.get_running_loop()),
        copies=SimpleNamespace(rank=mock.AsyncMock(return_value=0)),
        stores=tuple,
    )
    monkeypatch.setattr(rebuild.Ownership, "of", lambda *_: mock.AsyncMock())
    await rebuild.Rebuilder(held).settle()
    held.copies.rank.assert_awaited_once()
    catalog.swap_ledger.assert_not_awaited()
