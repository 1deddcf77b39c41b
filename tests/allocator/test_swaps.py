import asyncio

import pytest

from tidings.allocator.etcd import Etcd
from tidings.allocator.swaps import Swaps
from tidings.protocol.errors import UnavailableError


async def swap_all(etcd, wanted):
    swaps = Swaps(etcd)
    running = asyncio.create_task(swaps.run())
    try:
        return await asyncio.gather(*(swaps.swap(*each) for each in wanted), return_exceptions=True)
    finally:
        running.cancel()


async def test_swaps_share_transactions_and_each_has_its_own_outcome(site):
    keys = [f"{site.prefix}{number}" for number in range(300)]
    wanted = [(keys[0], 0, b"first"), (keys[0], 0, b"rival"), (keys[1], 99, b"stale")]
    outcomes = await swap_all(site.etcd, wanted + [(key, 0, b"new") for key in keys[2:]])

    assert [outcome.succeeded for outcome in outcomes] == [True, False, False] + [True] * 298
    assert len({outcome.revision for outcome in outcomes if outcome.succeeded}) == 3
    stored = {entry.key: entry.value for entry in (await site.etcd.range(site.prefix))[0]}
    assert stored == {keys[0]: b"first"} | dict.fromkeys(keys[2:], b"new")


@pytest.mark.timeout(30)
async def test_an_outage_fails_all_that_wait_and_not_one_batch_after_another(server):
    server.stop()
    async with Etcd(server.endpoints, timeout_s=1) as etcd:
        outcomes = await swap_all(etcd, [(f"key{number}", 0, b"") for number in range(10_000)])
    assert {type(outcome) for outcome in outcomes} == {UnavailableError}
