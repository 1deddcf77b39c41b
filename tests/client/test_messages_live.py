"""Publishing and reading through real brokers."""

import asyncio
import uuid
from contextlib import aclosing

from tidings.client.committed import decode_batch, read_committed
from tidings.client.publisher import Publisher
from tidings.pipeline.plan import make_plan, read_task
from tidings.pipeline.sources import list_sources
from tidings.protocol.spec_fields import make_spec


async def create(client, **fields):
    spec = make_spec(f"messages/{uuid.uuid4().hex}", **fields)
    await client.apply(spec)
    return spec


async def test_a_tailing_reader_sees_what_parallel_tasks_publish_once(client):
    spec = await create(client, length=100_000)
    publisher, seen = Publisher(client), []

    async def tail():
        async with aclosing(read_committed(client, spec, block=True)) as batches:
            async for batch in batches:
                seen.extend(message["n"] for message in decode_batch(spec, batch))
                if seen[-1:] == [-1]:
                    return

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(tail())
        await publisher.send(spec.name, [{"n": -1}], pending=True)
        shares = [({"n": n} for n in range(at, at + 2000)) for at in range(0, 20_000, 2000)]
        await asyncio.gather(*(publisher.publish(f"name={spec.name}", share) for share in shares))
        ends = await publisher.acknowledge({"messages/deleted": b"{}\n"} | publisher.ack_intents())
    assert ends == {spec.name: await client.head(spec.name)}
    assert sorted(seen) == list(range(-1, 20_000))


async def test_a_plan_reads_history_from_s3_and_the_tail_from_a_broker(brokers, client, s3_store):
    spec = await create(client, stores=[s3_store])
    publisher = Publisher(client)
    await publisher.send(spec.name, [{"n": 1}], pending=True)
    await publisher.flush()
    await client.flush(spec.name)
    await publisher.send(spec.name, [{"n": 2}], pending=True)
    await publisher.acknowledge(publisher.ack_intents())

    def read():
        sources = list_sources(brokers.address, f"name={spec.name}", tail=True, skip_gaps=False)
        assert [part.url.startswith("http") for part in sources[0].parts] == [True, False]
        assert "http" not in repr(sources[0].parts)
        tasks = make_plan(sources, infer=False).tasks
        return [[m for b in read_task(task) for m in decode_batch(spec, b)] for task in tasks]

    assert await asyncio.to_thread(read) == [[{"n": 1}], [{"n": 2}]]
