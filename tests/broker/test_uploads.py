"""Spools with several files waiting for the store."""

import os
import time

import pytest

from tests.broker.support import create
from tests.broker.test_faults import in_bucket
from tests.broker.test_limits import held_up
from tests.brokers import run_brokers
from tidings.broker import uploader
from tidings.broker.keeper import PACKED_AHEAD_MAX
from tidings.broker.replica_service import UPLOADS_MAX
from tidings.client.core import AsyncClient
from tidings.protocol.specs import Codec
from tidings.storage.bucket import Packed


@pytest.fixture
def brokers(tmp_path):
    with run_brokers(tmp_path, ["broker-a"]) as started:
        yield started


@pytest.fixture
async def client(brokers):
    async with AsyncClient.connect(brokers.address) as connected:
        yield connected


async def write_six_files(client, codec=Codec.ZSTANDARD):
    name = await create(client, 1, {"length": 1024, "compression_codec": codec})
    content = os.urandom(6 * 1024)
    for at in range(0, len(content), 1024):
        await client.append(name, content[at : at + 1024])
    return name, content


@pytest.fixture
def packs(monkeypatch):
    done, real = [], uploader.pack_fragment

    def pack(*arguments):
        done.append(packed := real(*arguments))
        return packed

    monkeypatch.setattr(uploader, "pack_fragment", pack)
    return done


@pytest.mark.parametrize("codec", [Codec.NONE, Codec.ZSTANDARD])
async def test_files_are_packed_ahead_once_each_and_stored_in_order(
    brokers, client, monkeypatch, packs, codec
):
    puts, put = [], Packed.put

    def put_slowly(packed, prefix):
        deadline = time.monotonic() + 30
        while packed.fragment.begin == 1024 and time.monotonic() < deadline:
            time.sleep(0.1)  # Later files would overtake the second, if they could.
            if len(packs) >= 2 + PACKED_AHEAD_MAX:
                break
        puts.append((packed.fragment.begin, len(packs)))
        return put(packed, prefix)

    monkeypatch.setattr(Packed, "put", put_slowly)
    with held_up(monkeypatch, uploader, "pack_fragment"):
        name, content = await write_six_files(client, codec)
    await client.flush(name)
    assert [begin for begin, _ in puts] == [*range(0, len(content), 1024)]
    assert max(packed - number - 1 for number, (_, packed) in enumerate(puts)) == PACKED_AHEAD_MAX
    assert len(packs) == len(puts)
    assert all(packed.content.closed for packed in packs)
    assert in_bucket(brokers, name) == content


async def test_packed_files_do_not_pile_up_with_the_journals(brokers, client, monkeypatch, packs):
    waiting, put = [], Packed.put

    def count_then_put(*arguments):
        waiting.append(sum(not packed.content.closed for packed in packs))
        return put(*arguments)

    monkeypatch.setattr(Packed, "put", count_then_put)
    with held_up(monkeypatch, uploader, "pack_fragment"):
        written = [await write_six_files(client) for _ in range(30)]
    for name, content in written:
        await client.flush(name)
        assert in_bucket(brokers, name) == content
    assert max(waiting) <= UPLOADS_MAX + uploader.PACKERS_MAX * (1 + PACKED_AHEAD_MAX)
