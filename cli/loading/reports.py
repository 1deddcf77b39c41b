"""What a load prints of each file, and what it adds to an error."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Final

from ...protocol.errors import TidingsError
from ..files.sources import STDIN
from ..output import discard_output

NOTES_MAX: Final = 20


def shown_name(path: str) -> str:
    return "standard input" if path == STDIN else path.encode(errors="replace").decode()


@contextmanager
def blaming(path: str) -> Iterator[None]:
    try:
        yield
    except TidingsError as error:
        raise type(error)(f"{shown_name(path)}: {error}") from error


@contextmanager
def ending_with(outcome: str) -> Iterator[None]:
    try:
        yield
    except TidingsError as error:
        raise type(error)(f"{error} ({outcome})") from error


def report(path: str, outcome: str, notes: Sequence[str]) -> None:
    name = shown_name(path)
    try:
        print(f"{name}: {outcome}", flush=True)
    except BrokenPipeError:  # Nobody reads the report, but the files are still wanted.
        discard_output()
    for text in notes[:NOTES_MAX]:
        note(f"{name}: {text}")
    if len(notes) > NOTES_MAX:
        note(f"{name}: there are {len(notes) - NOTES_MAX:,} more notes")


def note(text: str) -> None:
    with suppress(BrokenPipeError):
        print(f"note: {text}", file=sys.stderr)
