"""A file's text, by blocks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Final

from ...protocol.errors import InvalidError
from ...protocol.text import NotTextError, decode_blocks

BLOCK_BYTES: Final = 1 << 18


def open_text(path: Path, encoding: str | None, size: int | None = None) -> Iterator[str]:
    """Of the first `size` bytes, or of all."""
    try:
        yield from decode_blocks(_blocks(path, size), encoding or "utf-8")
    except NotTextError as error:
        example = "utf-16-le" if error.binary else "cp1252"
        raise InvalidError(f"{error}, or name its encoding, as in --encoding {example}") from None


def _blocks(path: Path, size: int | None) -> Iterator[bytes]:
    end = path.stat().st_size if size is None else size
    with path.open("rb") as file:
        while block := file.read(min(BLOCK_BYTES, end - file.tell())):
            yield block
