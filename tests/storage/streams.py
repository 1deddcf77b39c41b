"""A stream as awkward as a socket."""

import random
import zlib

BLOCK = random.Random(1).randbytes(300_007)


class Stream:
    """Gives `size` bytes in short reads, and then ends or raises `error`. It cannot seek."""

    def __init__(self, size, error=None):
        self.left, self.error = size, error
        self.sum = 0

    def read(self, size):
        if self.error and not self.left:
            raise self.error
        block = BLOCK[: min(size, self.left)]
        self.left -= len(block)
        self.sum = zlib.crc32(block, self.sum)
        return block
