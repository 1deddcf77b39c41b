"""Streaming compression in the standard container of each codec.

Work is done a block at a time, outside the GIL. Blocks are large because a thread may wait
milliseconds for the GIL each time it comes back.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, Final

import cramjam
import lz4.frame
import zstandard

from ..protocol.errors import DamagedError
from ..protocol.specs import Codec

BLOCK_BYTES: Final = 1 << 20
ZSTANDARD_LEVEL: Final = 1
GZIP_LEVEL: Final = 3

_GZIP_WINDOW: Final = 16 + zlib.MAX_WBITS
_SNAPPY_HEADER: Final = b"\xff\x06\x00\x00sNaPpY"
_SNAPPY_CHUNKS_PER_BLOCK: Final = BLOCK_BYTES >> 16  # A chunk decodes to 64 KiB at most.
_MALFORMED: Final = (
    RuntimeError,  # lz4's.
    zlib.error,
    zstandard.ZstdError,
    cramjam.DecompressionError,
)

Bytes = bytes | bytearray | memoryview


def content_encoding(codec: Codec) -> str:
    return "gzip" if codec == Codec.GZIP_OFFLOAD_DECOMPRESSION else ""


def in_blocks(chunks: Iterable[Bytes]) -> Iterator[Bytes]:
    """The same bytes in pieces of about a block. Use each before asking for the next."""
    gathered = bytearray()
    for chunk in chunks:
        if len(chunk) < BLOCK_BYTES // 2:
            gathered += chunk
            if len(gathered) >= BLOCK_BYTES:
                yield gathered
                gathered = bytearray()
            continue
        if gathered:
            yield gathered
            gathered = bytearray()
        view = memoryview(chunk)
        for at in range(0, len(view), BLOCK_BYTES):
            yield view[at : at + BLOCK_BYTES]
    if gathered:
        yield gathered


def compress(codec: Codec, blocks: Iterable[Bytes]) -> Iterator[Bytes]:
    match codec:
        case Codec.NONE:
            yield from blocks
        case Codec.GZIP | Codec.GZIP_OFFLOAD_DECOMPRESSION:
            # One member, since some stores that decompress for a reader stop after the first.
            deflater = zlib.compressobj(GZIP_LEVEL, wbits=_GZIP_WINDOW)
            yield from map(deflater.compress, blocks)
            yield deflater.flush()
        case Codec.ZSTANDARD:
            # The checksum is for engines that read the bucket without checking our SHA-1.
            compressor = zstandard.ZstdCompressor(ZSTANDARD_LEVEL, write_checksum=True)
            chunker = compressor.chunker(chunk_size=BLOCK_BYTES)
            for block in blocks:
                yield from chunker.compress(block)
            yield from chunker.finish()  # type: ignore[no-untyped-call]
        case Codec.SNAPPY:
            yield _SNAPPY_HEADER
            for block in blocks:
                yield memoryview(cramjam.snappy.compress(block))[len(_SNAPPY_HEADER) :]
        case Codec.LZ4:
            framer = lz4.frame.LZ4FrameCompressor(block_size=lz4.frame.BLOCKSIZE_MAX1MB)
            yield framer.begin()
            yield from map(framer.compress, blocks)
            yield framer.flush()


def decompress(codec: Codec, source: BinaryIO) -> Iterator[bytes]:
    """Yield at most a block at a time, however far the input expands.

    Malformed input is a DamagedError, but input that is cut short may just end early.
    """
    try:
        match codec:
            case Codec.NONE:
                yield from _read_blocks(source.read)
            case Codec.GZIP | Codec.GZIP_OFFLOAD_DECOMPRESSION:
                yield from _decompress_gzip(source)
            case Codec.ZSTANDARD:
                reader = zstandard.ZstdDecompressor().stream_reader(
                    source, read_size=BLOCK_BYTES, read_across_frames=True, closefd=False
                )
                yield from _read_blocks(reader.read)
            case Codec.SNAPPY:
                yield from _decompress_snappy(source)
            case Codec.LZ4:
                yield from _decompress_lz4(source)
    except _MALFORMED as error:
        raise DamagedError(f"it is not valid {codec.name.lower()} ({error})") from error


def _read_blocks(read: Callable[[int], bytes]) -> Iterator[bytes]:
    return iter(lambda: read(BLOCK_BYTES), b"")


# The file classes of gzip and lz4 come back for the GIL after every 8 KiB, so they are not used.


def _decompress_gzip(source: BinaryIO) -> Iterator[bytes]:
    inflater = zlib.decompressobj(_GZIP_WINDOW)
    for rest in _read_blocks(source.read):
        while True:
            content = inflater.decompress(rest, BLOCK_BYTES)
            rest = inflater.unconsumed_tail
            if inflater.eof:  # Another member may follow.
                rest, inflater = inflater.unused_data, zlib.decompressobj(_GZIP_WINDOW)
            if content:
                yield content
            elif not rest:
                break


def _decompress_lz4(source: BinaryIO) -> Iterator[bytes]:
    context = lz4.frame.create_decompression_context()
    for block in _read_blocks(source.read):
        rest = memoryview(block)
        while True:
            content, used, _ = lz4.frame.decompress_chunk(context, rest, max_length=BLOCK_BYTES)
            if not content and not used:
                break
            rest = rest[used:]
            if content:
                yield content


def _decompress_snappy(source: BinaryIO) -> Iterator[bytes]:
    """cramjam decodes only whole streams, so hand it a few chunks at a time as one."""
    chunks: list[bytes] = []
    while True:
        header = _read_exactly(source, 4)  # A type, and a 24-bit length.
        if header:
            chunks.append(header + _read_exactly(source, int.from_bytes(header[1:], "little")))
        if not header or len(chunks) == _SNAPPY_CHUNKS_PER_BLOCK:
            if content := bytes(cramjam.snappy.decompress(b"".join([_SNAPPY_HEADER, *chunks]))):
                yield content
            chunks.clear()
        if not header:
            return


def _read_exactly(source: BinaryIO, size: int) -> bytes:
    """Fewer than `size` bytes only at the end of the input."""
    content = source.read(size)
    while len(content) < size and (more := source.read(size - len(content))):
        content += more
    return content
