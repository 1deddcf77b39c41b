import gzip
import io
import random

import cramjam
import lz4.frame
import pyarrow as pa
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from tidings.protocol.errors import DamagedError
from tidings.protocol.specs import Codec
from tidings.storage.codecs import BLOCK_BYTES, compress, decompress, in_blocks

each_codec = pytest.mark.parametrize("codec", Codec, ids=lambda codec: codec.name)
TEXT = b"".join(b'{"n": %d}\n' % n for n in range(200_000))
FOREIGN = {
    Codec.GZIP: gzip.compress,
    Codec.ZSTANDARD: zstandard.compress,
    Codec.LZ4: lz4.frame.compress,
    Codec.SNAPPY: lambda content: bytes(cramjam.snappy.compress(content)),
}


def pack(codec, *chunks):
    return b"".join(compress(codec, in_blocks(chunks)))


class Trickle(io.BytesIO):
    def read(self, size=-1):
        return super().read(1)


@each_codec
def test_round_trip_of_mixed_chunks(codec):
    noise = random.Random(0).randbytes(BLOCK_BYTES + 7)
    chunks = [b"a", memoryview(TEXT), b"", b"b" * 999, noise, b"c"]
    assert b"".join(decompress(codec, io.BytesIO(pack(codec, *chunks)))) == b"".join(chunks)


@pytest.mark.parametrize(
    ("codec", "name"), [(Codec.GZIP, "gzip"), (Codec.ZSTANDARD, "zstd"), (Codec.LZ4, "lz4")]
)
def test_another_implementation_reads_ours(codec, name):
    packed = pack(codec, TEXT)
    assert len(packed) < len(TEXT) / 2
    assert pa.CompressedInputStream(pa.BufferReader(packed), name).read() == TEXT


def test_snappy_is_one_framed_stream():
    packed = pack(Codec.SNAPPY, TEXT)
    assert packed.startswith(b"\xff\x06\x00\x00sNaPpY")
    assert packed.count(b"sNaPpY") == 1
    assert bytes(cramjam.snappy.decompress(packed)) == TEXT


@pytest.mark.parametrize("codec", FOREIGN, ids=lambda codec: codec.name)
@pytest.mark.parametrize("source", [io.BytesIO, Trickle])
def test_several_members_are_read_whole(codec, source):
    packed = b"".join(map(FOREIGN[codec], [b"one ", b"", b"two ", b"three"]))
    assert b"".join(decompress(codec, source(packed))) == b"one two three"


@each_codec
def test_input_that_expands_greatly_comes_a_block_at_a_time(codec):
    sizes = [len(b) for b in decompress(codec, io.BytesIO(pack(codec, bytes(9 * BLOCK_BYTES))))]
    assert max(sizes) <= BLOCK_BYTES
    assert sum(sizes) == 9 * BLOCK_BYTES


def test_small_chunks_are_gathered():
    sizes = [len(block) for block in in_blocks([b"x" * 1024] * 2049)]
    assert sizes == [BLOCK_BYTES, BLOCK_BYTES, 1024]


@each_codec
@settings(deadline=None, max_examples=60)
@given(cut=st.integers(0, 200), junk=st.binary(max_size=40))
def test_malformed_input_raises_only_our_error(codec, cut, junk):
    damaged = pack(codec, TEXT[:400])[:cut] + junk
    try:
        blocks = list(decompress(codec, io.BytesIO(damaged)))
    except DamagedError:
        return
    assert all(0 < len(block) <= BLOCK_BYTES for block in blocks)
