"""Appends on their way in through gRPC or HTTP. Each is received whole before it is passed on."""

import asyncio
import contextlib
import hashlib
from collections.abc import Iterator
from typing import Final

from ..protocol.errors import InvalidError, UnavailableError
from ..protocol.frames import APPEND_BYTES_MAX

RECEIVE_S_MAX: Final = 120.0
HELD_BYTES_MAX: Final = 4 * APPEND_BYTES_MAX  # For all of a broker's callers together.
HASH_INLINE_BYTES_MAX: Final = 256 << 10


class TooLargeError(InvalidError):
    pass


def check_size(size: int) -> None:
    if size > APPEND_BYTES_MAX:
        raise TooLargeError(
            f"an append is at most {APPEND_BYTES_MAX >> 20} MiB, and nothing was written: "
            "send it as several"
        )


class Intake:
    def __init__(self) -> None:
        self.held_bytes = 0

    @contextlib.contextmanager
    def holding(self) -> Iterator["Body"]:
        body = Body(self)
        try:
            yield body
        finally:
            self.held_bytes -= len(body.content)


class Body:
    def __init__(self, intake: Intake) -> None:
        self.content = bytearray()
        self._intake = intake

    def add(self, chunk: bytes) -> None:
        check_size(len(self.content) + len(chunk))
        if self._intake.held_bytes + len(chunk) > HELD_BYTES_MAX:
            raise UnavailableError(
                "this broker is receiving too many large appends, and nothing was written: "
                "try again"
            )
        self._intake.held_bytes += len(chunk)
        self.content += chunk


async def sha1(content: bytearray) -> bytes:
    if len(content) <= HASH_INLINE_BYTES_MAX:
        return hashlib.sha1(content).digest()
    return (await asyncio.to_thread(hashlib.sha1, content)).digest()
