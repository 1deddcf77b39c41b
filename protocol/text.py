"""People's files as text. A byte order mark names UTF-8 or UTF-16, and nothing is guessed."""

import codecs
from collections.abc import Iterable, Iterator

import webencodings

from .errors import InvalidError


class NotTextError(InvalidError):
    """The bytes are not in the encoding, or they are `binary`."""

    def __init__(self, message: str, binary: bool = False) -> None:
        super().__init__(message)
        self.binary = binary


def decode_blocks(
    blocks: Iterable[bytes], encoding: str = "utf-8", errors: str = "strict"
) -> Iterator[str]:
    """`encoding` is for input with no mark, under any name that Python knows."""
    unmarked, line = webencodings.Encoding(encoding, codecs.lookup(encoding)), 1
    try:
        for text in webencodings.iter_decode(blocks, unmarked, errors)[0]:
            # Input that is not strictly text may hold zeros, but to begin so is a sign of UTF-16.
            if (at := text.find("\0", 0, None if errors == "strict" else 2 * (line == 1))) >= 0:
                line += text.count("\n", 0, at)
                raise NotTextError(
                    f"line {line}: this has a zero byte, as UTF-32, UTF-16 with no byte order "
                    "mark, and binary files do: save the file as UTF-8",
                    binary=True,
                )
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        name = error.encoding if error.encoding.startswith("utf") else encoding
        raise NotTextError(
            f"line {line}: this is not {name.upper()} text: save the file as UTF-8",
            binary=b"\0" in error.object and not name.startswith("utf-16"),
        ) from None
    except UnicodeError as error:  # As from `utf-16`, which leaves the byte order open.
        raise NotTextError(f"{error}: save the file as UTF-8", binary=True) from None


def decode_text(content: bytes) -> str:
    return "".join(decode_blocks([content]))


def as_utf8(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Marked text as UTF-8 without the mark. Other bytes stay as they are."""
    for text in decode_blocks(blocks, errors="surrogateescape"):
        yield text.encode(errors="surrogateescape")
