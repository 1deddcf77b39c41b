import asyncio
import time
import uuid

from tidings.protocol.specs import FragmentSpec, JournalSpec


async def create(client, replication=2, fragment=None, **fields):
    name = f"test/{uuid.uuid4().hex}"
    # Intervals follow the wall clock, so any could end in the middle of a test.
    fragment = FragmentSpec(**{"flush_interval": 0, **(fragment or {})})
    await client.apply(JournalSpec(name, replication, (), fragment, **fields))
    return name


async def read_all(client, name, offset=0, **options):
    content = bytearray()
    async for chunk in client.read(name, offset, **options):
        assert chunk.offset == offset + len(content)
        content += chunk.content
    return bytes(content)


async def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while True:
        result = condition()
        if result := await result if asyncio.iscoroutine(result) else result:
            return result
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.02)


async def route_of(client, name):
    return (await client.list(f"name={name}"))[0].route
