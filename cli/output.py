"""What commands print: tables, warnings and confirmations."""

import os
import sys
from collections.abc import Sequence


def warn(message: str) -> None:
    sys.stdout.flush()  # So that it stands beneath what it is about.
    print(f"warning: {message}", file=sys.stderr)


def tell(message: str) -> None:
    """Confirm success to a person. A script hears nothing."""
    if sys.stderr.isatty():
        print(message, file=sys.stderr)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Plain columns that are never cut or wrapped, so that `grep` and `awk` can use them."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, (cell or "-" for cell in row), widths)) for row in rows)
    return "".join(f"{line.rstrip()}\n" for line in lines)


def discard_output() -> None:
    """Once a pipe is closed. Python flushes again at exit, and would complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
