"""Decides whether a file is text, and in which encoding."""

import codecs
import io
import re
import tokenize
from typing import BinaryIO, Final, NamedTuple

import charset_normalizer

BLOCK_BYTES: Final = 1 << 20
SAMPLE_BYTES: Final = 64 << 10
CONTROL_SHARE_MAX: Final = 0.05

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS: Final = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CONTROL: Final = re.compile("[\x01-\x06\x0e-\x19\x7f]")


class Decoding(NamedTuple):
    encoding: str
    doubt: str = ""  # What the user should be told, if the text may not be as its author meant.


def choose_decoding(file: BinaryIO, legacy: str | None = None) -> Decoding | None:
    """How to read `file`, or None if it is binary. `legacy` is for text that is not Unicode."""
    head = file.read(SAMPLE_BYTES)
    marked = next((encoding for mark, encoding in _MARKS if head.startswith(mark)), None)
    encoding = marked or _unmarked_unicode(head)
    survey = _survey(file, encoding)
    if survey is None:
        return None
    if not survey.invalid:
        return Decoding(encoding)
    if marked or (encoding == "utf-8" and survey.wide > survey.invalid and not legacy):
        return Decoding(encoding, f"bytes that are not {encoding} were read as U+FFFD")
    if encoding != "utf-8":
        return None

    known = _declared(head) or legacy
    guess = known or _guess_legacy(survey.sample)
    if guess is None or (survey := _survey(file, guess)) is None:
        return None
    if survey.invalid:
        return Decoding(guess, f"bytes that are not {guess} were read as U+FFFD")
    return Decoding(guess, "" if known else f"read as {guess}, a guess; --encoding names another")


def _declared(head: bytes) -> str | None:
    """The legacy encoding in a `coding:` comment, as Python and editors read it."""
    try:
        name, _ = tokenize.detect_encoding(io.BytesIO(head).readline)
        b"\xff".decode(name, "replace")
    except (SyntaxError, LookupError, ValueError):
        return None
    return None if name == "utf-8" else name


def _unmarked_unicode(head: bytes) -> str:
    """In UTF-16, each space, digit and line end has a zero byte, always on the same side."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if odd > 4 * even and (b" \0" in head or b"\n\0" in head):
        return "utf-16-le"
    if even > 4 * odd and (b"\0 " in head or b"\0\n" in head):
        return "utf-16-be"
    return "utf-8"


class _Survey(NamedTuple):
    invalid: int  # Sequences that do not decode.
    wide: int  # Characters beyond ASCII that do.
    sample: bytes  # From the first block with an invalid sequence.


def _survey(file: BinaryIO, encoding: str) -> _Survey | None:
    """Decode all of `file`, since one odd byte may come last. None if the result is not text."""
    file.seek(0)
    marking, dropping = (codecs.getincrementaldecoder(encoding)(e) for e in ("replace", "ignore"))
    invalid = wide = controls = length = 0
    sample = b""
    while True:
        block = file.read(BLOCK_BYTES)
        try:
            text, valid = marking.decode(block, not block), dropping.decode(block, not block)
            text.encode()  # A few encodings can give lone surrogates.
        except UnicodeError:
            return None
        if "\0" in text:
            return None
        invalid += len(text) - len(valid)
        wide += len(valid) - len(valid.encode("ascii", "ignore"))
        controls += len(_CONTROL.findall(text, 0, SAMPLE_BYTES))
        length += min(len(text), SAMPLE_BYTES)
        if invalid and not sample:
            lines = block.splitlines(keepends=True)
            sample = b"".join(line for line in lines if not line.isascii())
        if not block:
            return (
                _Survey(invalid, wide, sample) if controls <= CONTROL_SHARE_MAX * length else None
            )


def _guess_legacy(sample: bytes) -> str | None:
    # Accents stand among ASCII letters. A detector cannot tell the Latin code pages apart in a
    # short text, so those get the commonest. Other scripts come in runs, which it can tell.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample[:SAMPLE_BYTES])]
    if 4 * sum(run for run in runs if run > 2) <= sum(runs):
        return "cp1252"
    best = charset_normalizer.from_bytes(sample).best()
    return best.encoding if best else None
