"""Names that are too short for Gazette's clients."""

import grpc

from tests.broker.support import read_all
from tidings.protocol.proto import journal_pb2 as pb
from tidings.protocol.proto.journal_pb2_grpc import JournalStub
from tidings.protocol.specs import JournalSpec


async def test_they_work_and_stay_out_of_the_message_that_gazette_checks(brokers, client):
    names = ["able", "b", "log", "longer"]
    await client.apply(*map(JournalSpec, names))
    for name in names:
        await client.append(name, name.encode())
        await client.flush(name)
    assert [(await read_all(client, name)).decode() for name in names] == names
    assert [journal.name for journal in await client.list("name=b")] == ["b"]
    async with grpc.aio.insecure_channel(brokers.address.split(",")[0]) as channel:
        replies = JournalStub(channel).List(pb.ListRequest())
        listed = [[entry.spec.name for entry in reply.journals] async for reply in replies]
    assert listed == [["able"], ["b", "log", "longer"]]
