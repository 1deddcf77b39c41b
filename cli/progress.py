"""A progress bar for long work on bytes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

SHOWN_BYTES_MIN: Final = 4 << 20  # Less than this is done before a bar could be read.


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts bytes done. Only a terminal's standard error shows them.

    The bar is erased at the end, and standard output is left alone.
    """
    if not sys.stderr.isatty() or (total is not None and total < SHOWN_BYTES_MIN):
        yield lambda _: None
        return

    from rich import progress as bars  # Slow to import, and scripts never need it.
    from rich.console import Console

    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(binary_units=True),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = display.add_task(label, total=total)
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        display.advance(task, count)
        if total is not None or done >= SHOWN_BYTES_MIN:
            display.start()

    try:
        yield advance
    finally:
        if display.live.is_started:
            display.stop()
