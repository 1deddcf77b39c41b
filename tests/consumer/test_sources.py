"""Shards' specs in a real etcd, as applications and operators change them. No process runs."""

import asyncio

import pytest
from msgspec.structs import replace

from tests.consumer.planning import Plan
from tidings.consumer.sources import edit_shard
from tidings.consumer.specs import Edits, Options, Skip
from tidings.protocol.errors import ConflictError, NotFoundError


@pytest.fixture
async def plan(etcd, name):
    return Plan(etcd, name)


async def test_what_operators_set_outlasts_changes_to_the_application(plan):
    await plan.create("in/a")
    await plan.store()
    mine = {
        "edits": Edits(hot_standbys=0, max_txn_s=9),
        "skips": (Skip("in/a", 7),),
        "min_offsets": {"in/a": 5},
    }
    await edit_shard(plan.etcd, plan.app, plan.id("in/a"), lambda spec: replace(spec, **mine))
    await plan.store(hot_standbys=2, options=Options(min_txn_s=0.1))
    spec = (await plan.shards())["in/a"]
    assert spec == replace(spec, hot_standbys=0, options=Options({}, 0.1, 9), **mine)

    await edit_shard(plan.etcd, plan.app, spec.id, lambda spec: replace(spec, edits=Edits()))
    spec = (await plan.shards())["in/a"]
    assert (spec.hot_standbys, spec.options) == (2, Options(min_txn_s=0.1))


async def test_no_concurrent_edit_is_lost(plan):
    await plan.create("in/a")
    await plan.store()

    def skip(offset, expect_revision=None, source="in/a"):
        def add(spec):
            return replace(spec, skips=(*spec.skips, Skip("in/a", offset)))

        return edit_shard(plan.etcd, plan.app, plan.id(source), add, expect_revision)

    async def resubmit():
        for turn in range(5):
            await plan.store(hot_standbys=turn)

    await asyncio.gather(resubmit(), *map(skip, range(6)))
    spec = (await plan.shards())["in/a"]
    assert (sorted(each.offset for each in spec.skips), spec.hot_standbys) == ([*range(6)], 4)

    revision = await skip(6)
    await skip(7, revision)
    with pytest.raises(ConflictError, match=f"not {revision}"):
        await skip(8, revision)
    with pytest.raises(NotFoundError, match="there is no shard"):
        await skip(8, source="in/b")
