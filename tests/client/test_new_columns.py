import uuid
from datetime import date
from decimal import Decimal

import tidings
from tests.consumer.test_runtime import WAIT_S, Shard
from tidings.allocator.etcd import Etcd
from tidings.consumer import reading
from tidings.consumer.sources import log_spec
from tidings.protocol.spec_fields import make_spec


async def test_a_running_consumer_gets_new_columns_typed(
    client, etcd_endpoints, tmp_path, monkeypatch
):
    monkeypatch.setattr(reading, "COLUMNS_FRESH_S", 0)
    monkeypatch.setattr(reading, "COLUMNS_WAIT_S", WAIT_S)
    etcd, seen = Etcd(etcd_endpoints), []
    shard = Shard(client, etcd, f"t{uuid.uuid4().hex}", tmp_path)
    source = make_spec(shard.source.name, schema="price decimal(12,2)")
    await client.apply(source, log_spec(shard.app, source))

    class Watch(tidings.Consumer):
        def consume(self, txn, rows):
            seen.extend(rows)

    replica = shard.start(Watch)
    try:
        rows = await shard.publish([{"price": Decimal("9.50")}])
        assert await replica.reach(shard.written, WAIT_S), replica.health
        await client.apply(make_spec(source.name, schema="day date"))
        rows += await shard.publish([{"price": Decimal("0.10"), "day": date(2030, 1, 2)}])
        assert await replica.reach(shard.written, WAIT_S), replica.health
        assert repr(seen) == repr(rows)
    finally:
        await shard.kill(replica)
        await etcd.close()
